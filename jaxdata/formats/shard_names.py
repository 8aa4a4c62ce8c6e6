"""What the names of shards say: which belong together, which are missing, and how to name them.

Shards are alike if they lie in one folder and their names differ only in numbers and hashes, and no
two of them have the same number. Nothing here touches a file.
"""

import collections
import functools
import itertools
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxdata.io.tree import natural

_ENDING = re.compile(r"(\.(tar|tgz|[gxz]z|bz\d|zst|zlib|tfrec(ords?)?|records?|parquet|np[yz]))+$")
_TOTAL = re.compile(r"[-_]?of[-_]?(\d+)")
# Group 1 is a hash or a number. What comes before it has digits too, but names the data: a count of
# shards, a version, a size or a setting.
_FIELD = re.compile(
    r"(?<=\d)[-_]?of[-_]?\d+|(?<![a-z])v\d{1,2}(?!\d)|\d+(?:x\d+|px|\.\d+|[km](?![a-z\d]))"
    r"|([a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12}"
    r"|(?<![a-z\d])(?![a-f]{1,4}\d{1,5}(?![a-z\d]))[a-f\d]{6,}(?![a-z\d])|\d+)"
)
_FILLERS = frozenset({"shard", "part", "chunk", "batch"})
_MOST_ITEMS = 6
_DIGITS = str.maketrans("0123456789", "5" * 10)  # The 5 keeps endings such as .h5 and .md5.


class Name(NamedTuple):
    """A shard's path or URL in parts.

    Attributes:
      fields: The numbers and hashes in the file's name.
      rest: The text before, between and after the fields.
      form: The words of the file's name, with "#" for each field.
    """

    folder: str
    fields: tuple[str, ...]
    rest: tuple[str, ...]
    form: tuple[str, ...]

    @classmethod
    def of(cls, location: object) -> "Name":
        folder, slash, base = str(location).rpartition("/")
        pieces = _cutter(template(base))(base)
        return cls(folder + slash, pieces[1::2], pieces[::2], _form(pieces[::2]))

    def text(self, changed: dict[int, str]) -> str:
        """The file's name, with other text in place of some fields."""
        fields = (changed.get(n, field) for n, field in enumerate(self.fields))
        return self.rest[0] + "".join(map(operator.add, fields, self.rest[1:]))

    def __str__(self) -> str:
        return self.folder + self.text({})


def template(name: str) -> str:
    """A name with one digit in place of all. Thousands of shards share it, and the work on it."""
    return name.translate(_DIGITS)


def in_order(names: list[str]) -> list[str]:
    """Sorts names in numeric order, which for padded numbers is the much quicker plain order."""
    return sorted(names, key=None if len(set(map(template, names))) == 1 else natural)


def shared_folder(locations: Iterable[object]) -> str:
    """The deepest folder that holds them all. `os.path.commonpath` would mangle a URL."""
    shared = os.path.commonprefix(list(map(str, locations)))  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


@functools.lru_cache(maxsize=256)
def _cutter(name: str) -> Callable[[str], tuple[str, ...]]:
    """A function that cuts the names of one template before and after each field."""
    # A few letters get longer in lower case, which would shift the fields.
    stem = _ENDING.sub("", name.lower() if len(name.lower()) == len(name) else name)
    cuts = [at for found in _FIELD.finditer(stem) if found[1] for at in found.span()]
    pieces = map(slice, [0, *cuts], [*cuts, None])
    return operator.itemgetter(*pieces) if cuts else lambda whole: (whole,)  # type: ignore[return-value]


@functools.lru_cache(maxsize=256)
def _form(rest: tuple[str, ...]) -> tuple[str, ...]:
    words = words_of(_ENDING.sub("", "#".join(rest).lower()))
    return tuple(word for word in words if word not in _FILLERS)


def form_of(text: str) -> tuple[str, ...]:
    """The words of a name, with "#" for each number or hash. `train-part-7` is like `train_8`."""
    return Name.of(text.replace("/", " ")).form


def words_of(text: str) -> list[str]:
    """The runs of letters and of digits in a name, in lower case."""
    return re.findall(r"[^\W\d_]+|\d+|#", text.lower())


def like_sets(names: Iterable[Name]) -> list[list[Name]]:
    """Sorts shards into like sets, and keeps their order."""
    alike = collections.defaultdict(list)
    for name in names:
        alike[name.folder, name.form, len(name.fields)].append(name)
    return [export for some in alike.values() for export in _exports(some)]


def _exports(names: list[Name]) -> list[list[Name]]:
    """If a shard's number occurs twice, the rest of the names tells the exports apart."""
    if names[0].fields == ("02",) and str(names[0]).endswith("-r02.tfrecords"):
        return [[name] for name in names]  # StyleGAN writes all images at each resolution.
    counters = _counters(names)
    if not counters:
        are_apart = not names[0].fields or _are_editions(names)
        return [[name] for name in names] if are_apart else [names]
    numbers = (map(int, _column(names, n)) for n in counters)
    if len(set(zip(*numbers, strict=True))) == len(names):
        return [names]
    # They may also differ only in how many digits they pad their numbers to.
    for mask in (lambda _: "#", template):
        exports = collections.defaultdict(list)
        for name in names:
            exports[name.text({n: mask(name.fields[n]) for n in counters})].append(name)
        if len(exports) > 1:
            break
    return list(exports.values())


def _are_editions(names: Sequence[Name]) -> bool:
    """Whether a few files differ in a year or a size, as cifar10 and cifar100 do, but no seed."""
    if not 1 < len(names) <= _MOST_ITEMS or re.search(r"seed|(shard|part)s?.?$", names[0].rest[0]):
        return False
    for n in range(len(names[0].fields)):
        texts = set(_column(names, n))
        if len(texts) == len(names) and all(re.fullmatch(r"[1-9]\d{1,3}", x) for x in texts):
            low, high = min(map(int, texts)), max(map(int, texts))
            return 1900 < low < 2100 or high - low >= 2 * len(names)
    return False


def _column(names: Sequence[Name], field: int) -> list[str]:
    return [name.fields[field] for name in names]


def _counters(names: Sequence[Name]) -> list[int]:
    """Which fields of like names number the shards. Others are hashes, seeds or counts of rows."""
    found = []
    for n, first in enumerate(names[0].fields):
        if "".join(texts := _column(names, n)).isdecimal():
            numbers = set(map(int, texts))
            low, high = min(numbers), max(numbers)
            # A run that starts later counts too, but years and dates name exports.
            is_run = high - low < len(numbers) and (low < 1000 or first.startswith("0"))
            counts = low < high and (low <= 1 or is_run)
            if counts or not high or _TOTAL.match(names[0].rest[n + 1]):
                found.append(n)
    return found


def missing(names: Sequence[Name]) -> Iterator[str]:
    """Yields the file names that a like set lacks, by a count such as `-of-01024` or by a gap."""
    if not names[0].fields:
        return
    counters = _counters(names)
    stated = [n for n in counters if _TOTAL.match(names[0].rest[n + 1])]
    for n in stated or counters or [len(names[0].fields) - 1]:
        runs, outer = collections.defaultdict(list), [k for k in counters if k < n]
        for name in names:
            runs[tuple(map(name.fields.__getitem__, outer))].append(name)
        for run in runs.values():
            width = min(map(len, texts := _column(run, n)))
            for number in _absent(texts, run[0].rest[n + 1]):
                yield run[0].text({n: f"{number:0{width}}"})


def _absent(texts: Sequence[str], end: str) -> Iterable[int]:
    """The numbers that are not among `texts`. `end` is what follows them in a name."""
    if not "".join(texts).isdecimal():
        return ()
    numbers = set(map(int, texts))
    low, high = min(numbers), max(numbers)
    if total := _TOTAL.match(end):
        first = int(low > 0 and high >= int(total[1]))
        expected = range(first, first + int(total[1]))
    else:
        # Numbers that are far apart are seeds, times or offsets, unless zeros pad them.
        step = math.gcd(*numbers) if math.gcd(*numbers) >= 10 else 1
        expected = range(low, high + 1, step)
        is_padded = low <= 1 and any(len(text) > 1 and text[0] == "0" for text in texts)
        if not is_padded and (high - low) // step >= 2 * len(numbers):
            return ()
    return (number for number in expected if number not in numbers)


def spec_of(names: Sequence[Name]) -> list[str]:
    """A short list of paths and ranges, which names just these shards of a like set one by one."""
    if not (counters := _counters(names)):
        return list(map(str, names))
    items = _ranges(names, counters[-1], any_end=False)
    return items if len(items) <= _MOST_ITEMS else _ranges(names, counters[-1], any_end=True)


def _ranges(names: Sequence[Name], field: int, any_end: bool) -> list[str]:
    """With `any_end`, a star stands for the hashes and counts that follow the shard's number."""
    stars = dict.fromkeys(range(field + 1, len(names[0].fields)) if any_end else (), "*")

    def run_of(item: tuple[int, Name]) -> tuple[str, int]:
        place, name = item
        digits = name.fields[field]
        return name.text(stars | {field: template(digits)}), int(digits) - place

    items = []
    for _, pairs in itertools.groupby(enumerate(names), run_of):
        run = [name for _, name in pairs]
        first, *more = _column(run, field)
        numbers = f"{{{first}..{more[-1]}}}" if more else first
        items.append(run[0].folder + run[0].text(stars | {field: numbers}))
    return items
