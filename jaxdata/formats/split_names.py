"""The words that name splits, and the choice among the splits that some data has."""

import functools
import re
import unicodedata
from collections.abc import Collection

from jaxdata.errors import NoSuchSplitError, UnsplitError

_SYNONYMS = (("val", "validation", "valid"), ("train", "training"), ("test", "testing"))
# The usual names of splits in English and in other languages, by the role that each plays.
_ROLES = {
    "train": "train|training|trn|entrenamiento|treino|treinamento|entra[iî]nement|apprentissage"
    "|addestramento|trening|e[gğ]itim|latih|обучение|训练|訓練|学習|학습|훈련",
    "validation": "val|valid|validation|validate|dev|eval|evaluation|hold_?out|heldout"
    "|validaci[oó]n|valida[cç][aã]o|validazione|validierung|validatie|validasi|walidacja"
    "|do[gğ]rulama|валидация|验证|驗證|検証|검증",
    "test": "test|testing|tst|pruebas?|teste|essai|prova|uji|тест|测试|測試|テスト|테스트",
}
_SPLIT = "|".join(f"(?P<{role}>{names})" for role, names in _ROLES.items())
_PLAIN = re.compile(_SPLIT, re.IGNORECASE)
# Words that come with a split's name and say no more than "data".
_FILLER = "sets?|s?daten|dat(?:a|os)|dados|images?|imgs?|s?bilder|val|数据|集|用|データ"
WORD_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
# A split's name as a word of a longer name, such as seg_train, Test Data, valA, myTrain or testset.
_WORD = re.compile(rf"{WORD_START}(?i:(?:{_SPLIT})(?={_FILLER}|im|ann|mask|label|(?-i:[^a-z])|$))")


def choose_split(name: object, split: str | None, available: Collection[str]) -> str:
    """Finds the stored name of `split`. The default is the only split there is, or else "train"."""
    if split is None and len(available) == 1:
        return next(iter(available))
    wanted = "train" if split is None else split
    for alias in (wanted, *_names_of(wanted)):
        for stored in available:
            if stored.lower() == alias.lower():
                return stored
    raise NoSuchSplitError(f"{name} has no split {wanted!r}. Choose one of {sorted(available)}.")


def is_split(stored: str, split: str) -> bool:
    """Whether `stored` is a name of `split`."""
    return stored.lower() in _names_of(split)


def refuse_split(name: object, split: str | None) -> None:
    """Raises if a split is asked of data that has none."""
    if split is not None:
        raise UnsplitError(
            f"{name} has no splits, but split={split!r} was given. "
            "Leave it out, and cut the source with subset() if needed."
        )


def _names_of(split: str) -> tuple[str, ...]:
    return next((names for names in _SYNONYMS if split.lower() in names), (split.lower(),))


@functools.lru_cache(1 << 16)
def split_role(name: str) -> str | None:
    """Returns "train", "validation" or "test" if a word of `name` is such a split's name."""
    word = _WORD.search(unicodedata.normalize("NFC", name))
    return word.lastgroup if word else None


def is_plain(name: str) -> bool:
    """Returns whether `name` is one of the usual names of a split, with nothing added."""
    return bool(_PLAIN.fullmatch(unicodedata.normalize("NFC", name)))


def without_role(name: str) -> str:
    """Returns what is the same in the names of two splits of one data set, such as `*2017`."""
    return _WORD.sub("*", unicodedata.normalize("NFC", name), count=1).lower()


def subject(name: str) -> str:
    """Returns what a name says besides its split: nothing for test1 or train_images."""
    return re.sub(rf"v(?=\d)|[\W\d_]|{_FILLER}", "", without_role(name))
