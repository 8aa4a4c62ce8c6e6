"""Checks the image files of a folder, and keeps the result in the cache."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data import stored
from jaxdata.data.source import Source, make_source
from jaxdata.errors import DataError
from jaxdata.formats.checking import Checked, Checking
from jaxdata.formats.readers import examples
from jaxdata.formats.readers.loose_files import (
    Stamp,
    examine_file,
    examine_small_files,
    stamp_of,
    unchanged,
)
from jaxdata.store import cache
from jaxdata.store.reader import Store, open_store
from jaxdata.store.writer import Writer

# Up to this many files, a load looks at every one. Beyond that, it looks at those in folders that
# have changed, and at those that a stream does not read itself and so would not notice a change in.
WATCHED_FILES = 100_000


class Names(Sequence[str]):
    """Paths in the form in which the cache keeps them. They are decoded only if one is needed."""

    def __init__(self, joined: np.ndarray, count: int) -> None:
        self.joined, self._count = joined, count

    @classmethod
    def of(cls, names: Sequence[str]) -> "Names":
        if isinstance(names, Names):
            return names
        return cls(np.frombuffer(os.fsencode("\0".join(names)), np.uint8), len(names))

    @functools.cached_property
    def _list(self) -> list[str]:
        return os.fsdecode(self.joined.tobytes()).split("\0")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: Any) -> Any:
        return self._list[place]


class Listing(NamedTuple):
    """The checked images of a folder.

    Attributes:
      source: The images, as the field `image`, and any masks, as `mask`.
      root: The folder.
      names: The paths of all the images within it, with those that were skipped as damaged.
      listed_of_row: Each row's index into `names`.
      other_types: How many files are not images, by their extension in lower case.
    """

    source: Source
    root: Path
    names: Sequence[str]
    listed_of_row: np.ndarray
    other_types: Mapping[str, int]

    def listed(self) -> list[str]:
        """Returns the whole path of each of `names`."""
        start = os.path.join(self.root, "")
        return [start + name for name in self.names]


def checked(
    root: Path, names: Sequence[str], checking: Checking, part: object
) -> tuple[Source, np.ndarray]:
    """Returns the sound ones of the images `names` below `root`, and their places in `names`.

    `part` says which of the folder's images these are. The cache has one entry for each.
    """
    files = _Files(root, names, checking)
    store = cache.cached("listing", [str(root), part, checking.key], files.build, files.is_fresh)
    image = stored.read_column(store, str(root), "image")
    source = make_source(str(root), {"image": image}, skipped=tuple(store.meta["skipped"]))
    return examples.finish(source), store.arrays["file"]


class _Files:
    """Builds the cache entry of some files, and tells whether an entry still fits them."""

    def __init__(self, root: Path, names: Sequence[str], checking: Checking) -> None:
        self.root, self.names, self.checking = root, names, checking
        self.joined = Names.of(names).joined
        self._start = os.path.join(root, "")

    def path(self, name: str) -> bytes:
        return os.fsencode(self._start + name)

    def stamps(self, names: Sequence[str]) -> np.ndarray:
        found = [stamp_of(self.path(name)) for name in names]
        return np.array(found, np.int64).reshape(-1, len(Stamp._fields))

    def is_fresh(self, store: Store) -> bool:
        arrays = store.arrays
        if not np.array_equal(arrays["names"], self.joined):
            return False
        watched = ~arrays["in_place"] | (len(self.names) <= WATCHED_FILES)
        try:
            if not watched.all():
                folders = self.stamps(store.meta["folders"])
                watched |= (folders != arrays["folders_seen"])[:, :3].any(1)[arrays["folder"]]
            places = np.flatnonzero(watched)
            now = self.stamps([self.names[n] for n in places.tolist()])
        except OSError:
            return False
        return bool(unchanged(now, arrays["seen"][places]).all())

    def build(self, out: Writer) -> None:
        names, checking = self.names, self.checking
        folders: dict[str, int] = {}
        places = [folders.setdefault(name.rpartition("/")[0], len(folders)) for name in names]
        folders_seen = self.stamps(list(folders))
        seen = np.zeros((len(names), len(Stamp._fields)), np.int64)
        # The height, width and size in place of each image. Skipped ones keep their zeros.
        sizes = np.zeros((len(names), 3), np.int64)
        known = _Known(out.path, self)

        def examine_small(numbers: list[int]) -> Any:
            new = (names[number] for number in numbers if names[number] not in known.rows)
            return examine_small_files(list(map(self.path, new)), checking)

        def check(number: int, small: Any) -> Mapping[str, Any]:
            if (path := self.path(names[number])) in small:
                seen[number], image = small[path]
            elif names[number] in known.rows:
                seen[number], image = known.get(names[number])
            else:
                seen[number] = stamp = stamp_of(path)
                image = examine_file(path, stamp, checking)
            record = image.image.record
            sizes[number] = record.height, record.width, record.file_size
            return {"image": image, "file": number, "peak": image.seen}

        numbers, skip = range(len(names)), checking.skip_damaged
        examples.write_checked(out, str(self.root), examine_small, check, numbers, len(names), skip)
        if not out.length("image"):
            raise DataError(f"{self.root} has no sound image. The first: {out.meta['skipped'][0]}")
        is_alike = examples.is_small_and_alike(*sizes[sizes[:, 0] > 0, :2].T)
        out.meta["folders"] = list(folders)
        out.append("in_place", (sizes[:, 2] > 0) & (checking.headers_only or not is_alike))
        out.append("names", self.joined)
        out.append("seen", seen)
        out.append("folder", np.array(places, np.int32))
        out.append("folders_seen", folders_seen)


class _Known:
    """What an outdated listing found, so that only new and changed files are read again.

    Attributes:
      rows: The old row of each file that is still the same, by its name.
    """

    def __init__(self, path: Path, files: _Files) -> None:
        self._checking = files.checking
        self.rows: dict[str, int] = {}
        with contextlib.suppress(OSError, DataError):
            self._arrays = arrays = (store := open_store(path)).arrays
            self._images: Any = stored.read_column(store, "", "image")
            listed = Names(arrays["names"], len(arrays["seen"]))
            names = [listed[number] for number in arrays["file"].tolist()]
            self._now = files.stamps(names)
            same = unchanged(self._now, arrays["seen"][arrays["file"]])
            self.rows = {names[row]: row for row in np.flatnonzero(same).tolist()}

    def get(self, name: str) -> tuple[np.ndarray, Checked]:
        """Returns the stamp of one of `rows`, and what checking it gave."""
        row, column = self.rows[name], self._images
        pixels, peak = column.pixels and column.pixels.values[row], int(self._arrays["peak"][row])
        return self._now[row], self._checking.kept(column.entry(row), pixels, seen=peak)
