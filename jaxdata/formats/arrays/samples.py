"""Array files that each hold one sample, and how to tell them from parts that hold many rows."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images
from jaxdata.data import columns, stored
from jaxdata.data.columns import FieldSpec, is_number
from jaxdata.data.dense import Dense
from jaxdata.data.fields import plain_column
from jaxdata.data.ragged import Ragged
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.arrays import conversion
from jaxdata.formats.arrays.named import NamedArrays
from jaxdata.formats.arrays.parts import Request
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.folders import split_role
from jaxdata.formats.discovery.split_names import choose_split, refuse_split
from jaxdata.formats.shard_names import form_of
from jaxdata.formats.shards import Matched
from jaxdata.io import data_files
from jaxdata.io.progress import progress
from jaxdata.store import cache
from jaxdata.store.writer import Writer

Parse = Callable[[str, bytes], Mapping[str, np.ndarray]]
"""Gives the arrays in the bytes of one file, by key. The first argument is the file's name."""

Specs = Mapping[str, FieldSpec]
"""The shape and dtype of each whole array in a file."""

PART = re.compile(r"(?<![a-z])(part|shard|chunk|batch|rank|fold)s?(?![a-z])|\d[-_]of[-_]\d", re.I)
LABEL = re.compile(r"(?<![a-z])(labels?|y|cls|class(es)?|targets?)(?![a-z])|^arr_1$", re.I)
_MOST_PROBED = 16
_LONGEST_SAMPLE = 8192  # No embedding, caption or image has a longer first axis.
_MOST_CHANNELS = 16


def guess(
    names: Sequence[str], specs_of: Callable[[int], Specs], request: Request, in_folder: bool
) -> bool | None:
    """Whether files are single samples, going by their names and shapes. None if both may be so.

    `specs_of` describes the file at a place in `names`. A folder is read as samples more readily
    than a glob or a list, since those are the usual way to name parts.
    """
    if all(PART.search(name.rpartition("/")[2]) for name in names):
        return False
    if not (first := specs_of(_typical(names))):
        return False
    labels = [key for key in first if key == request.label_key or LABEL.search(key)]
    numbers = [key for key in first if is_number(first[key].dtype) and key not in labels]
    main = max(numbers or first, key=lambda key: np.prod(first[key].shape))
    main = next((key for key in first if key == request.image_key), main)
    shape, dtype = first[main]
    is_latent = in_folder and dtype.kind not in "iu" and _has_few_channels(shape)
    for count in (first[k].shape[:1] for k in labels if not is_mask_of(first[k].shape, shape)):
        if count and (count == shape[:1] or (count == shape[-1:] and len(shape) > 3)):
            return None if is_latent else False  # A one-hot label may be as long as the channels.
        if count in ((), (1,)):
            return True
    if not shape or len(shape) > 3 or not 1 < shape[0] <= _LONGEST_SAMPLE:
        return not shape
    if request.layout is not None:
        return len(shape) == 3 and "C" in conversion.axes_of(names[0], request.layout)
    is_image = request.image_key is not None and dtype.kind in "iu"
    if is_image and len(shape) < 3:
        is_flat = shape[1:] and shape[0] != shape[1] and conversion.may_be_flat(shape[1])
        return None if is_flat else len(shape) == 2
    if is_image and shape[2] in (1, 3, 4):
        return True
    if is_image and not _may_have_bands(shape, _MOST_CHANNELS if in_folder else 4):
        return False  # They are grey images, `[N, H, W]`.
    places = dict.fromkeys([*range(min(len(names), _MOST_PROBED)), len(names) - 1])
    *most, last = (specs_of(n).get(main, first[main]).shape for n in places)
    is_even = set(most) <= {shape}
    if is_even and last[1:] == shape[1:] and last < shape and (most[1:] or not in_folder):
        return False  # The last part is usually shorter.
    return True if is_latent and is_even and last == shape else None


def _typical(names: Sequence[str]) -> int:
    """The place of a file with the usual kind of name, and so not of one such as stats.npz."""
    forms = [form_of(name.rpartition("/")[2]) for name in names[:_MOST_PROBED]]
    return forms.index(max(forms, key=forms.count))


def _has_few_channels(shape: tuple[int, ...]) -> bool:
    """Whether a shape is that of one latent, such as `[4, 32, 32]` or `[32, 32, 4]`."""
    ordered = shape if shape[:1] <= shape[-1:] else shape[::-1]
    return len(shape) == 3 and ordered[0] <= _MOST_CHANNELS <= min(ordered[1:])


def _may_have_bands(shape: tuple[int, ...], most_first: int) -> bool:
    """Whether three axes may be one image with any number of channels, first or last."""
    first, middle, last = shape
    return first <= most_first or (middle != last and (first == middle or last <= _MOST_CHANNELS))


def is_mask_of(shape: tuple[int, ...], image: tuple[int, ...]) -> bool:
    """Whether an array has one value for each pixel of a single image."""
    return len(shape) == 2 and shape in (image[:2], image[-2:])


def settled(
    title: object, guessed: bool | None, names: Sequence[str], specs_of: Callable[[int], Specs]
) -> bool:
    """Returns a guess that is certain, and otherwise names the option that settles it."""
    if guessed is not None:
        return guessed
    place = _typical(names)
    shape = max((spec.shape for spec in specs_of(place).values()), key=np.prod)
    raise DataError(
        f"{title}: {names[place]} has an array of shape {shape}, which may be one sample, or "
        f"{shape[0]} rows of a larger array. Pass sample_per_file=True for one row for each file, "
        "or sample_per_file=False to join the files along their first axis."
    )


def are_samples(paths: Sequence[Path], specs: Callable[[Path], Specs], request: Request) -> bool:
    """Whether the files of a glob or a list are single samples."""
    if request.sample_per_file is not None or len(paths) < 2:
        return bool(request.sample_per_file)

    def specs_of(place: int) -> Specs:
        return specs(paths[place])

    names = [path.name for path in paths]
    guessed = guess(names, specs_of, request, in_folder=False)
    return settled(sniff.title(paths), guessed, names, specs_of)


def of_split(
    title: object, names: Sequence[str], split: str | None
) -> tuple[str | None, list[int]]:
    """The split and the places of its samples, if each name shows one, as `test_7.npy` does."""
    places = collections.defaultdict(list)
    for place, name in enumerate(names):
        places[split_role(name) or ""].append(place)
    if "" in places:
        refuse_split(title, split)
        return None, list(range(len(names)))
    split = choose_split(title, split, places)
    return split, places[split]


class File(NamedTuple):
    """The file of one sample, on its own or within a zip."""

    name: str
    size: int
    read: Callable[[], bytes]

    def arrays(self, parse: Parse) -> Mapping[str, np.ndarray]:
        """Reads its arrays."""
        require_sample_size(self.name, self.size)
        return parse(self.name, self.read())


class Files(NamedTuple):
    """The files of some samples.

    Attributes:
      title: What messages call them all.
      version: A cache key that changes whenever one of them does.
      listed: Returns them in the order of the rows. It is not called if they are in the cache.
    """

    title: str
    version: object
    listed: Callable[[], Sequence[File]]

    @classmethod
    def at(cls, title: str, paths: Sequence[Path]) -> "Files":
        """Describes files that are not in an archive."""
        files = list(map(data_files.of, paths))

        def listed() -> list[File]:
            return [File(x.name, x.size, functools.partial(x.read, 0, x.size)) for x in files]

        return cls(title, [(x.name, x.size, x.version) for x in files], listed)


def chosen(paths: Sequence[Path], request: Request) -> tuple[str | None, Sequence[Path]]:
    """The split and the files that a glob or a list of samples gives."""
    title, is_glob = sniff.title(paths), isinstance(paths[0], Matched)
    if not is_glob and request.split is None:  # Files that are named one by one are a choice.
        return None, paths
    names = [path.name if split_role(path.name) else path.parent.name for path in paths]
    split, places = of_split(title, names, request.split)
    if request.split is None and len(places) < len(paths):
        raise DataError(f"{title}: the files are named for several splits. Pass split={split!r}.")
    paths = [paths[place] for place in places]
    if is_glob and (problem := unlike_names([path.name for path in paths], request)):
        raise DataError(f"{title}: {problem} If each is one sample, pass sample_per_file=True.")
    return split, paths


def unlike_names(names: Sequence[str], request: Request) -> str | None:
    """Says so if files that nothing else ties together differ in more than their numbers."""
    sets = {form_of(name.rpartition("/")[2]): name for name in names}
    if len(sets) == 1 or request.sample_per_file or request.masks is False:
        return None
    return (
        f"The names of the files differ in more than their numbers, as in {[*sets.values()][:4]}, "
        "so they may be unrelated arrays. Load one kind with a glob that matches only those."
    )


def require_sample_size(name: str, size: int) -> None:
    """Refuses to read more into memory than a sample can be."""
    if size > images.MAX_FILE_BYTES:
        raise DataError(
            f"{name} has {size:,} bytes, and the limit for one sample is "
            f"{images.MAX_FILE_BYTES:,}. If it holds many rows, pass sample_per_file=False."
        )


class Stacked(NamedArrays):
    """The arrays of all samples, stacked by key. They are copied once into the cache."""

    def __init__(self, files: Files, parse: Parse) -> None:
        self._files, self._parse = files, parse
        self._store = cache.cached("samples", [files.version, 2], self._build)
        self._slots = self._store.meta["slots"]
        super().__init__(files.title, list(self._slots))

    def describe(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        with contextlib.suppress(DataError):  # A key that is no field must not stop the others.
            value = self.read(key)
            if isinstance(value, np.ndarray):
                return value.shape, value.dtype
        return (self._store.meta["count"],), np.dtype(object)

    def read(self, key: str) -> Any:
        slot, title = self._slots[key], self._files.title
        if fault := self._store.meta["faults"].get(key):
            raise DataError(fault)
        if f"{slot} shapes" not in self._store.arrays:
            column = stored.read_column(self._store, title, slot)
            return column.values if isinstance(column, Dense) else column
        shapes, values = self._store.arrays[f"{slot} shapes"], self._store.arrays[slot]
        if (shapes == shapes[0]).all():
            return values.reshape(len(shapes), *shapes[0].tolist())
        if (odd := (shapes[:, 1:] != shapes[0, 1:]).any(axis=1)).any():
            files, place = self._files.listed(), int(odd.argmax())
            raise DataError(
                f"{files[place].name}: {key!r} has shape {tuple(shapes[place].tolist())}, but "
                f"{tuple(shapes[0].tolist())} in {files[0].name}. Only the first axis may vary. "
                "Give the samples one size, or save images of any size as image files."
            )
        items: Any = plain_column(title, key, values.reshape(-1, *shapes[0, 1:].tolist()))
        return Ragged.of_lengths(title, "list", shapes[:, 0], items)

    def _build(self, out: Writer) -> None:
        """Writes every key that can be stacked, and for each of the others the reason why not."""
        title, files = self._files.title, self._files.listed()
        cache.require_room(title, sum(file.size for file in files))
        first = files[0].arrays(self._parse)
        slots = {key: f"array{number}" for number, key in enumerate(first)}
        scalars: dict[str, list[Any]] = {k: [] for k, x in first.items() if not _form(x)}
        faults: dict[str, str] = {}
        with progress(f"Stacking {title}", len(files), " files") as bar:
            for run in columns.chunks(len(files), 4 * max(file.size for file in files)):
                rows = [file.arrays(self._parse) for file in files[run]]
                for file, row in zip(files[run], rows, strict=True):
                    for key in (k for k in first if k not in faults):
                        if key not in row or _form(row[key]) != _form(first[key]):
                            faults[key] = (
                                f"{file.name} has {_shown(row.get(key))} as {key!r}, but "
                                f"{files[0].name} has {_shown(first[key])}. Save the samples "
                                "alike, and move other arrays elsewhere."
                            )
                for key in (k for k in first if k not in faults):
                    arrays, dtype = [row[key] for row in rows], first[key].dtype
                    if key in scalars:
                        scalars[key] += (
                            x[()] if is_number(x.dtype) else x.tolist() for x in arrays
                        )
                    else:
                        values = np.concatenate(arrays, axis=None, dtype=dtype.newbyteorder("="))
                        out.append(f"{slots[key]} shapes", np.array([x.shape for x in arrays]))
                        out.append(slots[key], values)
                bar.update(len(rows))
        for key in scalars.keys() - faults.keys():
            try:
                origin = meaning.Origin(title, key, lambda row: files[row].name)
                stored.append_column(out, slots[key], meaning.column(origin, scalars[key]))
            except DataError as error:
                faults[key] = str(error)
        out.meta.update(slots=slots, faults=faults, count=len(files))


def _form(array: np.ndarray) -> tuple[int, str] | None:
    """What arrays of numbers must share to be stacked. None for one number, or for text."""
    return (array.ndim, array.dtype.name) if array.ndim and is_number(array.dtype) else None


def _shown(array: np.ndarray | None) -> str:
    return "nothing" if array is None else str(FieldSpec(array.shape, array.dtype))
