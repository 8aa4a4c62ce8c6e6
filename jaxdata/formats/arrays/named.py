"""Arrays by name, as a container offers them, and the choice among them by a load's options.

A container, such as npz or HDF5, only finds arrays. One that can be read in place implements
`NamedArrays`, and any other hands its values to `Copied`. Which of them are the images and the
labels, and of which split, is decided here for all.
"""

import abc
import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data import storage
from jaxdata.data.columns import Column, Dense, FieldSpec, chunks, is_number
from jaxdata.errors import DataError, UnsplitError
from jaxdata.formats import further_fields, meaning, protocol
from jaxdata.formats.arrays.parts import ArrayOptions, Part, rows_in, shape_of
from jaxdata.formats.protocol import USUAL
from jaxdata.formats.split_names import choose_split, is_split, refuse_split
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter

KEY = "unnamed array"
"""The key of the one array of a file that does not name it."""
NO_ARRAY = FieldSpec((), np.dtype(object))
"""How a key is described whose value is no array."""


class Naming(NamedTuple):
    """A customary pair of names for images and labels, in which `{}` stands for the split.

    With `needs_label`, the images' name is too general to go by unless the labels' is there too.
    """

    image: str
    label: str
    needs_label: bool = False

    def split_of(self, key: str) -> str | None:
        """The split whose images `key` names: "" if this naming has no splits, or else None."""
        match = re.fullmatch(self.image.replace("{}", "(.+)"), key)
        return "".join(match.groups()) if match else None

    def splits(self, keys: Collection[str]) -> list[str]:
        """The splits that a file with these keys has images of."""
        found = [split for split in map(self.split_of, keys) if split is not None]
        return [s for s in found if not self.needs_label or self.label.format(s) in keys]


_PLAIN = Naming("image", "label")
FEDML = Naming("{}_img", "{}_labels")
# `np.savez(file, images, labels)` gives these names, and ADM writes its samples that way.
_UNNAMED = Naming("arr_0", "arr_1")
NAMINGS = (
    _PLAIN,
    Naming("x_{}", "y_{}"),  # Keras
    FEDML,
    Naming("{}_images", "{}_labels"),  # MedMNIST
    _UNNAMED,
    Naming("images", "labels", needs_label=True),
    Naming("data", "labels", needs_label=True),  # Downsampled ImageNet
    Naming("data", "extrapolated_targets", needs_label=True),  # Carmon et al.
)


class NamedArrays(abc.ABC):
    """An open file of arrays. A container is a subclass that is made from a `Node`.

    Attributes:
      name: What messages call the file.
      specs: The shape and dtype of each whole array, by its key.
      noun: What messages call a key.
      namings: The customary names of images and labels, in the order in which they are tried.
      brings_numbers: Whether other numbers with one entry per row come along with the key "image".
      holds_samples: Whether a file of this kind may be one sample, or the labels of another file.
      is_bare: Whether such a file has only `KEY`, so that `masks=` names files and not keys.
    """

    name: str
    specs: Mapping[str, FieldSpec]
    noun = "key"
    namings: Sequence[Naming] = NAMINGS
    brings_numbers = True
    holds_samples = is_bare = False

    @staticmethod
    def files_in(folder: Node) -> list[Node]:
        """The files of a folder that the format has recognised."""
        return []

    @abc.abstractmethod
    def read(self, key: str) -> Any:
        """An array, in place if possible, or a column if its rows are text or vary in length."""

    def first(self) -> Any:
        """The array of a file that should have only one."""
        return self.read(next(iter(self.specs), KEY))

    @property
    def splits(self) -> list[str]:
        """The splits that the keys name, as `x_train` does."""
        return [split for naming in self.namings for split in naming.splits(self.specs) if split]

    def holds_floats(self, key: str) -> bool:
        """Whether the file has an array of floats, which cannot be pixels, under this key."""
        dtype = self.specs.get(key, NO_ARRAY).dtype
        return is_number(dtype) and dtype.kind not in "iub"

    def part(self, request: ArrayOptions) -> Part:
        """Reads the arrays that the options choose."""
        if list(self.specs) == [KEY]:
            return bare_part(self.name, self.read(KEY), request)
        masks = protocol.checked_fields(self.name, request.masks or [], self.specs, "masks")
        split, image, label = (self._beside if request.image_key else self._usual)(request)
        label_key = request.label_key or (None if label in (None, *masks) else request.label_key)
        asked = protocol.Keys(request.image_key, label_key, request.fields or masks)
        usual = {"image": [image], "label": [label or ""]}
        keys = protocol.main_keys(self.name, asked, usual, self.specs, self.noun)
        has_image, label = "image" in keys, keys.get("label")
        values = {field: self.read(key) for field, key in keys.items()}
        latents = image if not has_image and self.holds_floats(image) else None
        if request.fields is None:
            others = self._of_each_row(values, keys.values(), split, latents, request.layout)
            brings = not has_image or (image == "image" and self.brings_numbers)
            numbers = (key for key in others if brings and is_number(self.specs[key].dtype))
            further = [key for key in numbers if key == latents or key not in ("image", "label")]
        else:  # The options image_key and label_key settle their fields, whatever `fields` says.
            named = protocol.checked_fields(self.name, request.fields, self.specs)
            others, further = [], [key for key in named if key not in keys]
        if latents in further and (latents == "image" or request.fields is None):
            # The field `image` is always pixels, so floats in its place get another name.
            further.remove(image)
            keys["features"] = image
        # Masks under the key `label`, as segmentation data has them, are not classes of rows.
        mask_keys = {"mask" if key == "label" else key: key for key in masks}
        further = [key for key in further if key not in masks]
        keys = protocol.with_further(self.name, keys | mask_keys, further)
        values |= {field: self.read(key) for field, key in keys.items() if field not in values}
        unread = protocol.unread(others, keys, request.fields)
        part = Part(self.name, values, request.layout, masks=list(mask_keys))
        part.notes = {"split": split, "unread_fields": unread}
        if label:
            part.labels, part.origin = values.pop("label"), meaning.Origin(self.name, label)
            part.notes["labels"] = f"the {self.noun} {label!r}"
        return part

    def _usual(self, request: ArrayOptions) -> tuple[str | None, str, str | None]:
        """The split and the keys of its images and labels, by the first naming that fits."""
        split = request.split
        for naming in self.namings:
            if request.image_key is None and split is None and "{}" in naming.image:
                # Without images to read, a key such as "x_mean" must not be taken for a split.
                naming = naming._replace(needs_label=True)
            splits = naming.splits(self.specs)
            # With more than two unnamed arrays, nothing tells which are images and which labels.
            if not splits or (naming is _UNNAMED and "arr_2" in self.specs):
                continue
            if splits == [""]:
                refuse_split(self.name, split)
            else:
                split = choose_split(self.name, split, splits)
            is_unlabelled = naming is _UNNAMED and naming.label not in self.specs
            label = None if is_unlabelled else naming.label.format(split)
            return split, naming.image.format(split), label
        refuse_split(self.name, split)
        return None, _PLAIN.image, _PLAIN.label

    def _beside(self, request: ArrayOptions) -> tuple[str | None, str, str | None]:
        """Finds the split and the labels that go with images which the user has named."""
        key, split = str(request.image_key), request.split
        own = next(filter(None, (naming.split_of(key) for naming in self.namings)), None)
        if split is not None and not (own and is_split(own, split)):
            if not self.splits:
                refuse_split(self.name, split)
            raise UnsplitError(
                f"{self.name}: image_key={key!r} is not the images of split={split!r}; the "
                f"splits are {self.splits}. Give only one of the two."
            )
        for naming in self.namings:
            if (stem := naming.split_of(key)) is None and naming is FEDML:
                stem = key
            if (stem is not None or naming is _PLAIN) and naming.label.format(stem) in self.specs:
                return own, key, naming.label.format(stem)
        return own, key, None if key == _UNNAMED.image else _PLAIN.label

    def _of_each_row(
        self, main: dict[str, Any], taken: Iterable[str], split: Any, latents: Any, layout: Any
    ) -> list[str]:
        """The keys that are not taken, and have one entry for each row of the main arrays."""
        # The arrays of other splits can have as many rows by chance.
        splits = [(n, s) for n in self.namings for s in n.splits(self.specs) if s and split]
        taken = {*taken, *(key.format(s) for n, s in splits for key in (n.image, n.label))}
        free = (k for k in sorted(self.specs) if k[:1] != "_" and (k not in taken or k == latents))
        shapes = {key: self.specs[key].shape for key in free}
        # With neither images nor labels, the largest array sets the number of rows.
        first = [*map(shape_of, main.values()), max(shapes.values(), key=np.prod, default=())][0]
        rows = rows_in(self.name, first, layout if "image" in main else None)
        return [key for key, shape in shapes.items() if shape[:1] == (rows,)]


def bare_part(name: object, array: Any, request: ArrayOptions) -> Part:
    """Gives an array without a name its field: the image, or else the one that `fields` names."""
    fields = [] if request.fields is None else protocol.checked_fields(name, request.fields, None)
    is_named = request.label_key or request.image_key not in (USUAL, "image", None)
    if is_named or len(fields) > (request.image_key is None):
        raise DataError(
            f"{name} holds one array without a name. Load it as the image, or under another name "
            "with image_key=None and fields=['latent']. Name its labels with labels=, and add "
            "other files with source.with_fields."
        )
    field = next(iter(fields), "features") if request.image_key is None else "image"
    return Part(str(name), {field: array}, request.layout)


class Copied(NamedArrays):
    """Arrays that cannot be read in place. They are copied once into the cache, and mapped there.

    Args:
      kind: The kind of cache entry.
      name: What messages call the data.
      version: A cache key that changes whenever the data does.
      find: Yields each key with some of its rows, as often as memory needs: an array, a column, or
        a list of all its values. With a `DataError` in their place the key cannot be read, but it
        does not keep the others from loading.
      inputs: The files that `jaxdata cache` shows the entry to come from.
    """

    def __init__(
        self,
        kind: str,
        name: object,
        version: object,
        find: Callable[[], Iterable[tuple[str, Any]]],
        inputs: Sequence[Node] = (),
    ) -> None:
        def build(out: ArrayWriter) -> None:
            slots, faults = dict[str, str](), dict[str, str]()
            for key, values in find():
                slot = slots.setdefault(key, f"array{len(slots)}")
                if fault := _copy(out, slot, meaning.Origin(name, key.lstrip("_")), values):
                    faults.setdefault(key, str(fault))
            out.meta.update(slots=list(slots.items()), faults=faults)

        self._store = cache.cached(kind, [version, 4], build, inputs=inputs)
        self.name, self._slots = str(name), dict(self._store.meta["slots"])

    @functools.cached_property
    def specs(self) -> dict[str, FieldSpec]:  # type: ignore[override]
        found = dict.fromkeys(self._slots, NO_ARRAY)
        for key in found:
            with contextlib.suppress(DataError):
                values = self.read(key)
                found[key] = FieldSpec(shape_of(values), getattr(values, "dtype", NO_ARRAY.dtype))
        return found

    def read(self, key: str) -> Any:
        if fault := self._store.meta["faults"].get(key):
            raise DataError(fault)
        if self._slots.get(key) not in self._store.arrays:
            raise DataError(
                f"{self.name}: {key!r} is empty, or is not an array of rows. It needs numbers or "
                "text, with one entry for each row."
            )
        column = storage.read_column(self._store, self.name, self._slots[key])
        return column.values if isinstance(column, Dense) else column


def _copy(out: ArrayWriter, slot: str, origin: meaning.Origin, values: Any) -> DataError | None:
    """Appends rows to one array of a store. Returns the error that stands in their way, if any."""
    if isinstance(values, list) and values:
        try:
            values = further_fields.column(origin, values)
        except DataError as error:
            return error
    if isinstance(values, Column):
        storage.append_column(out, slot, values)
    elif isinstance(values, np.ndarray) and is_number(values.dtype) and values.ndim:
        for rows in chunks(len(values), values[:1].nbytes):
            out.append(slot, np.ascontiguousarray(values[rows], values.dtype.newbyteorder("=")))
    return values if isinstance(values, DataError) else None
