"""Array files that each hold one sample, and how to tell them from parts that hold many rows."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data import columns
from jaxdata.data.columns import FieldSpec, Ragged, is_number
from jaxdata.data.fields import plain_column
from jaxdata.errors import DataError
from jaxdata.formats import further_fields, meaning
from jaxdata.formats.arrays import conversion, numpy_files
from jaxdata.formats.arrays.named import KEY, Copied, NamedArrays, bare_part
from jaxdata.formats.arrays.parts import ArrayOptions, Part
from jaxdata.formats.shard_names import form_of
from jaxdata.formats.split_names import choose_split, refuse_split, split_role
from jaxdata.io import disk
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node

PART = re.compile(r"(?<![a-z])(part|shard|chunk|batch|rank|fold)s?(?![a-z])|\d[-_]of[-_]\d", re.I)
LABEL = re.compile(r"(?<![a-z])(labels?|y|cls|class(es)?|targets?)(?![a-z])|^arr_1$", re.I)
_MOST_PROBED = 16
_LONGEST_SAMPLE = 8192  # No embedding, caption or image has a longer first axis.
_MOST_CHANNELS = 16
_SHAPES = "_shapes/"  # It starts the keys under which the shapes of the samples are kept.
_BARE = _SHAPES  # This key has no values, and marks samples whose one array has no name.


def opened(file: Node) -> NamedArrays | None:
    """Opens a file in one of the containers that samples, labels and masks come in."""
    if numpy_files.is_npy(file):
        return numpy_files.Npy(file)
    if numpy_files.is_npz(file):
        return numpy_files.Npz(file)
    return numpy_files.Safetensors(file) if numpy_files.is_safetensors(file) else None


def specs(file: Node) -> dict[str, FieldSpec]:
    """The shape and dtype of each array in such a file, by key."""
    return {key: arrays.describe(key) for key in arrays.keys} if (arrays := opened(file)) else {}


def main_shape(file: Node) -> tuple[int, ...]:
    """The shape of a file's largest array."""
    return max((spec.shape for spec in specs(file).values()), key=np.prod, default=())


def guess(files: Sequence[Node], request: ArrayOptions, in_folder: bool) -> bool | None:
    """Whether files are single samples, going by their names and shapes. None if both may be so.

    A folder is read as samples more readily than a glob or a list, which usually name parts.
    """
    if all(PART.search(file.name) for file in files) or not (first := specs(_typical(files))):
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
        return len(shape) == 3 and "C" in conversion.axes_of(files[0], request.layout)
    is_image = request.image_key is not None and dtype.kind in "iu"
    if is_image and len(shape) < 3:
        is_flat = shape[1:] and shape[0] != shape[1] and conversion.may_be_flat(shape[1])
        return None if is_flat else len(shape) == 2
    if is_image and shape[2] in (1, 3, 4):
        return True
    if is_image and not _may_have_bands(shape, _MOST_CHANNELS if in_folder else 4):
        return False  # They are grey images, `[N, H, W]`.
    probed = dict.fromkeys([*files[:_MOST_PROBED], files[-1]])
    *most, last = (specs(file).get(main, first[main]).shape for file in probed)
    is_even = set(most) <= {shape}
    if is_even and last[1:] == shape[1:] and last < shape and (most[1:] or not in_folder):
        return False  # The last part is usually shorter.
    return True if is_latent and is_even and last == shape else None


def settled(title: object, files: Sequence[Node], guessed: bool | None) -> bool:
    """Returns a guess that is certain, and otherwise names the option that settles it."""
    if guessed is None:
        shape = main_shape(file := _typical(files))
        raise DataError(
            f"{title}: {file.name} has an array of shape {shape}, which may be one sample, or "
            f"{shape[0]} rows of a larger array. Pass sample_per_file=True for one row for each "
            "file, or sample_per_file=False to join the files along their first axis."
        )
    return guessed


def _typical(files: Sequence[Node]) -> Node:
    """A file with the usual kind of name, and so not one such as stats.npz."""
    forms = [form_of(file.name) for file in files[:_MOST_PROBED]]
    return files[forms.index(max(forms, key=forms.count))]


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


def of_split(title: object, names: Sequence[str], split: Any) -> tuple[str | None, list[int]]:
    """The split and the places of its samples, if each name shows one, as `test_7.npy` does."""
    places = collections.defaultdict(list)
    for place, name in enumerate(names):
        places[split_role(name) or ""].append(place)
    if "" in places:
        refuse_split(title, split)
        return None, list(range(len(names)))
    split = choose_split(title, split, places)
    return split, places[split]


def unlike_names(files: Sequence[Node], request: ArrayOptions) -> str | None:
    """Says so if files that nothing else ties together differ in more than their numbers."""
    sets = {form_of(file.name): file.name for file in files}
    if len(sets) == 1 or request.sample_per_file or request.masks is False:
        return None
    return (
        f"The names of the files differ in more than their numbers, as in {[*sets.values()][:4]}, "
        "so they may be unrelated arrays. Load one kind with a glob that matches only those."
    )


def version_of(files: Sequence[Node]) -> str:
    """A cache key for samples, which are too many to read for it."""
    return disk.digest([(str(file.absolute()), file.size, file.version) for file in files])


class Stacked(Copied):
    """The arrays of all samples, stacked by key.

    `listed` returns their files in the order of the rows. It is not called if the cache has them.
    """

    def __init__(self, title: object, version: str, listed: Callable[[], Sequence[Node]]) -> None:
        super().__init__("samples", title, version, lambda: _stack(title, listed()))
        self.keys, self._listed = [k for k in self.keys if not k.startswith(_SHAPES)], listed

    @classmethod
    def of(cls, title: object, files: Sequence[Node]) -> "Stacked":
        """Stacks files that have been listed."""
        return cls(title, version_of(files), lambda: files)

    def read(self, key: str) -> Any:
        values = super().read(key)
        if _SHAPES + key not in self._slots:
            return values
        shapes = super().read(_SHAPES + key)
        if (shapes == shapes[0]).all():
            return values.reshape(len(shapes), *shapes[0].tolist())
        if (odd := (shapes[:, 1:] != shapes[0, 1:]).any(axis=1)).any():
            files, place = self._listed(), int(odd.argmax())
            raise DataError(
                f"{files[place]}: {key!r} has shape {tuple(shapes[place].tolist())}, but "
                f"{tuple(shapes[0].tolist())} in {files[0]}. Only the first axis may vary. "
                "Give the samples one size, or save images of any size as image files."
            )
        items: Any = plain_column(self.name, key, values.reshape(-1, *shapes[0, 1:].tolist()))
        return Ragged.of_lengths(self.name, "list", shapes[:, 0], items)

    def part(self, request: ArrayOptions) -> Part:
        if _BARE in self._slots:
            return bare_part(self.name, self.read(KEY), request)
        return super().part(request.but(split=None))


def _stack(title: object, files: Sequence[Node]) -> Iterator[tuple[str, Any]]:
    """Yields the flattened values and the shapes of each key, or the reason why it has none."""
    tree, sizes = files[0].tree, [file.size for file in files]
    tree.require_room(title, sum(sizes))
    tree.will_read(files)
    parse = _parser(files[0])

    def arrays_in(file: Node) -> Mapping[str, np.ndarray]:
        numpy_files.require_sample_size(file, file.size)
        found = parse(file, file.read_bytes())
        return {KEY: found} if isinstance(found, np.ndarray) else found

    sound = dict(arrays_in(files[0]))  # The first sample's keys that all others so far have too.
    scalars: dict[str, list[Any]] = {key: [] for key, array in sound.items() if not _form(array)}
    yield from ((key, None) for key in [*sound, *[_BARE] * (parse is numpy_files.parse_npy)])
    with progress(f"Stacking {title}", len(files), " files") as bar:
        for run in columns.chunks(len(files), 4 * max(sizes)):
            rows = tree.each(arrays_in, files[run])
            for key, first in list(sound.items()):
                arrays: list[Any] = [row.get(key) for row in rows]
                if odd := [n for n, x in enumerate(arrays) if _form(x) != _form(first)]:
                    problem = f"{files[run][odd[0]]} has {_shown(arrays[odd[0]])} as {key!r}, but "
                    fix = "Save the samples alike, and move other arrays elsewhere."
                    yield key, DataError(f"{problem}{files[0]} has {_shown(sound.pop(key))}. {fix}")
                elif key in scalars:
                    scalars[key] += (x[()] if is_number(x.dtype) else x.tolist() for x in arrays)
                else:
                    yield key, np.concatenate(arrays, axis=None, dtype=first.dtype)
                    yield _SHAPES + key, np.array([array.shape for array in arrays])
            bar.update(len(rows))
    for key in (key for key in sound if key in scalars):
        try:
            origin = meaning.Origin(title, key, lambda row: str(files[row]))
            yield key, further_fields.column(origin, scalars[key])
        except DataError as error:
            yield key, error


def _parser(file: Node) -> Callable[[object, bytes], Any]:
    if numpy_files.is_npz(file):
        return numpy_files.parse_npz
    is_safetensors = numpy_files.is_safetensors(file)
    return numpy_files.parse_safetensors if is_safetensors else numpy_files.parse_npy


def _form(array: np.ndarray | None) -> object:
    """What arrays of numbers must share to be stacked. It is empty for one number, or for text."""
    if array is None:
        return None
    return (array.ndim, array.dtype.name) if array.ndim and is_number(array.dtype) else ()


def _shown(array: np.ndarray | None) -> str:
    return "nothing" if array is None else str(FieldSpec(array.shape, array.dtype))
