"""Loose image files, which stay where they are: those of a folder, and those of `from_files`.

They get the same index as shards do, with each file's path in place of an offset. The index also
has a stamp of each file, so that a later load reads only those that are new or have changed.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.codecs import small_pngs
from jaxdata.codecs.images import MAX_FILE_BYTES, BadImageError
from jaxdata.codecs.records import SMALL_PIXELS, Record
from jaxdata.data.fields import LABELS, make_column
from jaxdata.data.load_calls import Columns, LoadCall
from jaxdata.data.source import Source, columns_of, make_source, pickling_as, replaced, table_of
from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats.checking import Checking
from jaxdata.formats.indexing import Example, ImageFile, Index, Reader, scanning
from jaxdata.formats.indexing.finding import RULES
from jaxdata.formats.indexing.writing import PIXELS, IndexWriter
from jaxdata.formats.loading import warn_of_omissions
from jaxdata.io import disk
from jaxdata.io.byte_stores import LooseFile
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter
from jaxdata.store.reader import Store, open_store

# Up to this many files, a load looks at every one. Beyond that, it looks at those in folders that
# have changed, and at those that a stream does not read itself and so would not notice a change in.
WATCHED_FILES = 100_000

PathList = Iterable[str | os.PathLike[str]]


def from_files(
    paths: PathList,
    *,
    images: Mapping[str, PathList] | None = None,
    masks: PathList | None = None,
    check: str = "full",
    skip_damaged: bool = False,
    bits: int | None = None,
    background: int | Sequence[int] | None = 255,
    **fields: Any,
) -> Source:
    """Makes a source of image files, which stay where they are.

    The first call checks every file, and keeps what it found in the cache. Later calls with the
    same list only make sure that no file has changed.

    Args:
      paths: N local image files, in the order of the rows. They become the field `image`.
      images: Further image fields, such as `{"target": paths}`, with N files each. Grey files of
        16 bits or of floats, and .npy files, keep their values. Any other file is read as RGB.
      masks: N images or .npy files of class ids, each of the size of its image. They become the
        field `mask`, `[H, W]`, as uint8, or as uint16 if a file needs 16 bits.
      check: "full" decodes every image now. "headers" checks each one when it is first used,
        as docs/formats.md describes. Masks and maps are always decoded now.
      skip_damaged: Whether to leave out the row of a file that is found damaged now, and to mask
        one that a stream finds damaged.
      bits: How many bits of 16-bit images are in use, such as 12. The high 8 of them are kept.
      background: The grey value or the RGB colour under transparent pixels. None drops alpha.
      **fields: Further fields, such as `label`, as `Source.with_fields` takes them.

    Returns:
      A source of N rows, less any that are left out.

    Raises:
      DataError: If a file is missing or damaged, or a list has another length.

    >>> import tempfile
    >>> from PIL import Image
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = [f"{folder}/{width}.jpg" for width in (300, 400)]
    ...     for path, width in zip(paths, (300, 400)):
    ...         Image.new("RGB", (width, 200)).save(path)
    ...     from_files(paths, label=[0, 1], caption=["a cat", "a dog"]).sizes.tolist()
    [[200, 300], [200, 400]]
    """
    checking = Checking.of(check, skip_damaged, bits, background)
    lists = {"image": _existing("paths", paths)}
    lists |= {} if masks is None else {"mask": _existing("masks", masks)}
    if not isinstance(images, Mapping | None):
        raise TypeError(
            f"from_files: images must be a dict such as {{'target': paths}}, found {images!r:.60}."
        )
    for field, own in (images or {}).items():
        if not isinstance(field, str) or field[:1] in "_" or field in (*lists, *LABELS):
            raise DataError(f"from_files: images= cannot name a field {field!r}. Rename it.")
        lists[field] = _existing(f"images[{field!r}]", own)
    count = len(lists["image"])
    if twice := lists.keys() & fields.keys():
        raise DataError(f"from_files: the field {min(twice)!r} comes from the files. Rename yours.")
    # These are checked first, since examining the files can take minutes.
    columns = {field: make_column("from_files", field, x, count) for field, x in fields.items()}
    for field, values in (lists | columns).items():
        if len(values) != count:
            raise DataError(
                f"from_files: field {field!r} has {len(values)} entries for {count} paths. "
                "Give one for each path."
            )
    names = Names.of([x for own in lists.values() for x in own])
    source, kept = _of_list(names, count, checking, tuple(images or ()))
    warn_of_omissions(source)
    if len(kept) == count or not columns:
        return source.with_fields(**columns)
    further = table_of(make_source("from_files", columns).subset(kept)).views
    return replaced(source, views={**table_of(source).views, **further})


def images(
    root: Node,
    names: Sequence[str],
    checking: Checking,
    masks: Sequence[Node] | None = None,
    part: object = None,
    field: str | None = None,
) -> tuple[Source, np.ndarray]:
    """Returns the sound ones of the images `names` below `root`, and their places in `names`.

    `part` says which of the folder's images these are. The cache has one entry for each. With
    `field`, the files in `masks` are not masks, but the further images of that name.
    """
    start, count = os.path.join(root.local(names).resolve(), ""), len(names)
    title = str(root.resolve())
    if masks:
        names = [*names, *map(os.path.abspath, root.tree.local_paths(masks))]
    further = (field,) if field else ()
    files = _Files(start, Names.of(names), count, checking, [start, part, bool(masks)], further)
    files.shown = lambda n: str(masks[n - count]) if masks and n >= count else f"{title}/{names[n]}"
    return files.loaded(title)[:2]


def _existing(argument: str, paths: Any) -> list[str]:
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        raise TypeError(
            f"from_files: {argument} must be a list of files, found {paths!r}. "
            "For a folder or a glob, use jd.load or sorted(glob.glob(...))."
        )
    found = []
    for row, path in enumerate(paths):
        is_path = isinstance(path, str | bytes | os.PathLike)
        if not is_path or not os.path.isfile(whole := os.path.abspath(os.path.expanduser(path))):
            raise MissingFileError(
                f"from_files: {argument}[{row}] is {os.fspath(path) if is_path else path!r}, and "
                "there is no such file. Correct the path, or leave that row out of every list."
            )
        found.append(os.fsdecode(whole))
    if not found:
        raise DataError(f"from_files: {argument} is empty. Give at least one file.")
    return found


def _of_list(
    paths: "Names", count: int, checking: Checking, further: tuple[str, ...]
) -> tuple[Source, np.ndarray]:
    """Opens `count` images by their whole paths, which those of other fields follow."""
    title = paths[0] + f" and {count - 1} more" * (count > 1)
    key = [count, disk.digest(os.fsdecode(paths.joined.tobytes()))]
    source, kept, entry = _Files("", paths, count, checking, key, further).loaded(title)
    call = LoadCall(title, _open_again, (entry, count, checking, further))
    return pickling_as(source, call), kept


def _open_again(entry: Path, count: int, checking: Checking, further: Any = ()) -> Columns:
    """Unpickles. The paths are read from the cache, since they would make the pickle large."""
    try:
        arrays = open_store(entry).arrays
    except OSError:
        raise DataError(f"the list of its files in {entry} is gone") from None
    paths = Names(arrays["_paths"], len(arrays["_stamps"]))
    return columns_of(_of_list(paths, count, checking, further)[0])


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

    def __iter__(self) -> Iterator[str]:
        return iter(self._list)


def stamp_of(path: str | bytes) -> tuple[int, int, int, int]:
    """The size, mtime, ctime and inode of a file or folder. Copying tools restore only mtime."""
    try:
        stat = os.stat(path)
    except FileNotFoundError:  # A broken link, or a file that has gone.
        return -1, -1, -1, -1
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino % 2**63


class _Files(Reader):
    """Reads `count` images. `names` goes on with any masks, and then each of the `further` fields.

    A name counts from the folder `start`, unless it is a whole path. `shown` gives what messages
    call a file by its number, which for a downloaded one is its URL.
    """

    finds_grey = False

    def __init__(
        self, start: str, names: Names, count: int, checking: Checking, part: object, further: Any
    ) -> None:
        self.masks = ["mask"] * (len(names) > count * (1 + len(further)))
        self._others, self._further = [*self.masks, *further], further
        self._start, self._names, self._count = start, names, count
        self._checking, self._part = checking, part
        self.shown: Callable[[int], str] = names.__getitem__
        self._known: dict[int, tuple[Any, int, int]] = {}

    @property
    def key(self) -> object:
        return ["files", RULES, self._part, self._checking.key, *self._further]

    def loaded(self, title: str) -> tuple[Source, np.ndarray, Path]:
        """The source, each row's place among the names, and the index's folder in the cache."""
        build = functools.partial(self._build, title)
        store = cache.cached("index", self.key, build, self._is_fresh)
        return Index(title, store, (), self).source(), _places(store), store.path.local()

    def examples(self, shard: Node) -> range:
        return range(self._count)

    def completed(self, some: list[int]) -> Iterator[Example]:
        # For small PNGs, reading in Python would take longer than decoding.
        new = (number for number in some if number not in self._known)
        pngs = [number for number in new if self._names[number][-4:].lower() == ".png"]
        paths = [os.fsencode(self._path(self._names[number])) for number in pngs]
        read = dict(zip(pngs, small_pngs.read(paths) if pngs else (), strict=True))
        for number in some:
            try:
                row = {"image": self._file(number, *read.get(number, ((), b"")))}
                others = enumerate(self._others, 1)
                yield row | {field: self._file(n * self._count + number) for n, field in others}
            except BadImageError as error:
                yield error

    def _file(self, number: int, stamp: Sequence[int] = (), data: bytes = b"") -> Any:
        """One file as an `ImageFile`, or as an earlier index has it. `data` may be at hand."""
        path = self._path(self._names[number])
        if number in self._known:
            column, row, peak = self._known[number]
            pixels, name = column.pixels and column.pixels.values[row], column.unchecked and path
            return scanning.Checked._make((*column.entry(row), pixels, peak, name, None))
        self._stamps[number] = stamp = stamp if data else stamp_of(path)
        if not data:
            if not os.path.isfile(path) or stamp[0] > MAX_FILE_BYTES:
                raise BadImageError(
                    f"{path} is a broken link, or over the limit of {MAX_FILE_BYTES >> 20} MiB"
                )
            with open(path, "rb", buffering=0) as file:
                data = file.read()
        return ImageFile(self.shown(number), data, LooseFile(path, stamp[0], stamp[1]))

    def _path(self, name: str) -> str:
        return name if name[:1] == "/" else self._start + name

    def _stamps_of(self, names: Iterable[str]) -> np.ndarray:
        return np.array([stamp_of(self._path(name)) for name in names], np.int64).reshape(-1, 4)

    def _build(self, title: str, out: ArrayWriter) -> None:
        self._stamps, peaks = np.zeros((len(self._names), 4), np.int64), []
        with contextlib.suppress(OSError, DataError):
            self._recall(open_store(out.path))
        if self._start and not self._others and self._count > WATCHED_FILES:
            folders: dict[str, int] = {}
            places = [folders.setdefault(x.rpartition("/")[0], len(folders)) for x in self._names]
            out.meta["folders"] = list(folders)
            out.append("_folder", np.array(places, np.int32))
            out.append("_folder_stamps", self._stamps_of(folders))

        def rows() -> Iterator[scanning.Scanned]:
            for row in scanning.rows_of(self, self._checking, [(0, Node.of(self._start))]):
                peaks.append(0 if isinstance(row, str) else row["image"].seen)
                yield row

        IndexWriter(out, title, self, ()).write(rows(), self._checking.skip_damaged, self._count)
        out.append("_paths", self._names.joined)
        out.append("_stamps", self._stamps)
        out.append("_peaks", np.array(peaks, np.uint16))

    def _recall(self, store: Store) -> None:
        """Notes what an outdated index has of the images that are still the same."""
        arrays, places = store.arrays, _places(store).tolist()
        column: Any = Index("", store, (), self).columns()["image"]
        listed = Names(arrays["_paths"], len(arrays["_stamps"]))
        numbers = {name: number for number, name in enumerate(self._names[: self._count])}
        rows = [row for row, place in enumerate(places) if listed[place] in numbers]
        now = self._stamps_of(listed[places[row]] for row in rows)
        same = _unchanged(now, arrays["_stamps"][places][rows])
        rows, now = np.array(rows, int)[same], now[same]
        sizes = np.unique(column.index.values[rows, 2:4], axis=0)
        # If those are small and alike, their pixels may be needed now, where they were not before.
        lacks_pixels = column.pixels is None and not column.unchecked
        if lacks_pixels and len(sizes) == 1 and sizes.prod() <= SMALL_PIXELS:
            return
        for row, stamp in zip(rows.tolist(), now, strict=True):
            number = numbers[listed[places[row]]]
            self._known[number] = column, row, int(arrays["_peaks"][places[row]])
            self._stamps[number] = stamp

    def _is_fresh(self, store: Store) -> bool:
        """Whether an index has these files as they are now."""
        arrays, names = store.arrays, self._names
        if not np.array_equal(arrays["_paths"], names.joined):
            return False
        watched = np.ones(len(names), bool)
        try:
            if "_folder" in arrays and PIXELS + "image" not in arrays:
                watched[_places(store)] = Record(*arrays["image"].T).file_size == 0
                folders = self._stamps_of(store.meta["folders"])
                watched |= (folders != arrays["_folder_stamps"])[:, :3].any(1)[arrays["_folder"]]
            now = self._stamps_of(names[n] for n in np.flatnonzero(watched).tolist())
        except OSError:
            return False
        return bool(_unchanged(now, arrays["_stamps"][watched]).all())


def _places(store: Store) -> np.ndarray:
    """The place of each row of an index among the listed images, of which some may be skipped."""
    return np.delete(np.arange(len(store.arrays["_peaks"])), store.meta["skipped_rows"])


def _unchanged(now: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Compares the stamps `[N, 4]` of some paths with their earlier ones, and returns `[N]`.

    A mounted bucket numbers its files anew each time, so a new inode alone is no change. It counts
    only where two files that are otherwise alike have changed places.
    """
    same = (now[:, :3] == seen[:, :3]).all(axis=1)
    if len(moved := np.flatnonzero(same & (now[:, 3] != seen[:, 3]))):
        before, after = (list(map(tuple, x[moved].tolist())) for x in (seen, now))
        if set(before) == set(after) or len(moved) < len(now):
            others = set(before)
            same[moved] = [stamp not in others for stamp in after]
    return same
