"""What the names of shards say: which belong together, which are missing, and how to name them.

Shards are alike if they lie in one folder and their names differ only in numbers and hashes, and no
two of them have the same number. Nothing here touches a file.
"""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_ENDING = re.compile(r"(\.(tar|tgz|gz|bz2|xz|zst|zz|zlib|tfrec(ords?)?|records?|parquet|np[yz]))+$")
_TOTAL = re.compile(r"[-_]?of[-_]?(\d+)")
# Group 1 is a hash or a number. What comes before it has digits too, but names the data: a count of
# shards, a version, a size or a setting.
_FIELD = re.compile(
    r"(?<=\d)[-_]?of[-_]?\d+|(?<![a-z])v\d{1,2}(?!\d)|\d+(?:x\d+|px|\.\d+)"
    r"|([a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12}"
    r"|(?<![a-z\d])(?![a-f]{1,4}\d{1,5}(?![a-z\d]))[a-f\d]{6,}(?![a-z\d])|\d+)"
)
_FILLERS = frozenset({"shard", "part", "chunk", "batch"})
_MOST_ITEMS = 6


@dataclasses.dataclass(frozen=True, eq=False)
class Name:
    """A shard, and its path or URL in two parts. Messages and patterns use that text.

    Attributes:
      fields: The numbers and hashes in `base`.
      form: The words of `base`, with "#" for each field.
    """

    path: Path
    folder: str
    base: str
    fields: tuple[re.Match[str], ...]
    form: tuple[str, ...]

    @classmethod
    def of(cls, path: Path, location: str) -> "Name":
        """Parses the name of the file at `path`, which the user knows as `location`."""
        folder, slash, base = location.rpartition("/")
        # A few letters get longer in lower case, which would shift the fields.
        stem = _ENDING.sub("", base.lower() if len(base.lower()) == len(base) else base)
        fields = tuple(found for found in _FIELD.finditer(stem) if found[1])
        return cls(path, folder + slash, base, fields, form_of(stem))

    def around(self, field: int) -> tuple[str, str]:
        """What comes before a field in the file's name, and what comes after it."""
        return self.base[: self.fields[field].start()], self.base[self.fields[field].end() :]

    def __str__(self) -> str:
        return self.folder + self.base


def form_of(text: str) -> tuple[str, ...]:
    """The words of a name, with "#" for each number or hash. `train-part-7` is like `train_8`."""
    marked = _FIELD.sub(lambda found: "#" if found[1] else found[0], text.lower())
    return tuple(word for word in words_of(marked) if word not in _FILLERS)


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
    counters = _counters(names)
    numbers = {tuple(int(name.fields[n][0]) for n in counters) for name in names}
    if len(numbers) == len(names) or (names[0].fields and not counters):
        return [names]
    exports = collections.defaultdict(list)
    for name in names:
        rest = name.base
        for n in reversed(counters):
            rest = f"{rest[: name.fields[n].start()]}#{rest[name.fields[n].end() :]}"
        exports[rest].append(name)
    if len(exports) == 1:  # They differ only in how many digits they pad their numbers to.
        exports.clear()
        for name in names:
            exports[str([len(name.fields[n][0]) for n in counters])].append(name)
    return list(exports.values())


def _counters(names: Sequence[Name]) -> list[int]:
    """Which fields of like names number the shards. Others are hashes, seeds or counts of rows."""
    found = []
    for n, column in enumerate(zip(*(name.fields for name in names), strict=True)):
        if all(field[0].isdecimal() for field in column):
            numbers = {int(field[0]) for field in column}
            low, high = min(numbers), max(numbers)
            # A run that starts later counts too, but years and dates name exports.
            is_run = high - low < len(numbers) and (low < 1000 or column[0][0].startswith("0"))
            counts = low < high and (low <= 1 or is_run)
            if counts or not high or _TOTAL.match(names[0].around(n)[1]):
                found.append(n)
    return found


def missing(names: Sequence[Name]) -> Iterator[str]:
    """Yields the file names that a like set lacks, by a count such as `-of-01024` or by a gap."""
    if not names[0].fields:
        return
    counters = _counters(names)
    stated = [n for n in counters if _TOTAL.match(names[0].around(n)[1])]
    for n in stated or counters or [len(names[0].fields) - 1]:
        runs = collections.defaultdict(list)
        for name in names:
            runs[tuple(name.fields[k][0] for k in counters if k < n)].append(name)
        for run in runs.values():
            texts, (start, end) = [name.fields[n][0] for name in run], run[0].around(n)
            width = min(map(len, texts))
            yield from (f"{start}{number:0{width}}{end}" for number in _absent(texts, end))


def _absent(texts: Sequence[str], end: str) -> Iterable[int]:
    """The numbers that are not among `texts`. `end` is what follows them in a name."""
    if not all(text.isdecimal() for text in texts):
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

    def run_of(item: tuple[int, Name]) -> tuple[str, str, int, int]:
        place, name = item
        (start, end), digits = name.around(field), name.fields[field][0]
        for later in reversed(name.fields[field + 1 :] if any_end else ()):
            at = len(name.base) - len(name.around(field)[1])
            end = f"{end[: later.start() - at]}*{end[later.end() - at :]}"
        return name.folder + start, end, len(digits), int(digits) - place

    items = []
    for (start, end, _, _), run in itertools.groupby(enumerate(names), run_of):
        first, *more = (name.fields[field][0] for _, name in run)
        items.append(f"{start}{{{first}..{more[-1]}}}{end}" if more else start + first + end)
    return items
