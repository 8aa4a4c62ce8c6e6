"""Chooses among the named arrays of one file, by the options of a load."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import is_number
from jaxdata.errors import DataError
from jaxdata.formats import meaning, protocol
from jaxdata.formats.arrays import keys as naming
from jaxdata.formats.arrays.conversion import arranged
from jaxdata.formats.arrays.parts import Part, Request
from jaxdata.formats.protocol import USUAL


class NamedArrays(abc.ABC):
    """An open file of arrays by name. A format implements `describe` and `read`.

    Attributes:
      path: The file, for messages.
      names: Its keys.
      noun: What messages call a key.
      namings: The customary names of images and labels, in the order in which they are tried.
      brings_numbers: Whether other numbers with one entry per row come along with the key "image".
    """

    noun = "key"
    namings: Sequence[naming.Naming] = naming.NAMINGS
    brings_numbers = True

    def __init__(self, path: object, names: Sequence[str]) -> None:
        self.path, self.names = path, list(names)

    @abc.abstractmethod
    def describe(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and dtype of an array, without reading it. Other values have the shape ()."""

    @abc.abstractmethod
    def read(self, key: str) -> Any:
        """An array, mapped if possible, or a column if its rows are text or vary in length."""

    def part(self, request: Request) -> Part:
        """Reads the arrays that the options choose."""
        masks = _checked_masks(self.path, request.masks, self.names)
        split, keys, latents = self._main_keys(request)
        for field, key in keys.items():
            protocol.require_key(self.path, field, key, self.names, self.noun)
        values = {field: self.read(key) for field, key in keys.items()}
        further, others = self._further(request, split, keys, values, latents)
        if latents in further and (latents == "image" or request.fields is None):
            # The field `image` is always pixels, so floats in its place get another name.
            further.remove(latents)
            keys["features"] = latents
        label_key, labels = keys.get("label"), values.pop("label", None)
        # Masks under the key `label`, as segmentation data has them, are not classes of rows.
        named = {"mask" if key == "label" else key: key for key in masks}
        further = [key for key in further if key not in masks]
        keys = protocol.with_further(self.path, keys | named, further)
        unread = (field for field in keys if field not in values)
        values |= {k: self.read(keys[k]) for k in unread if not (k == "label" and label_key)}
        notes = {
            "split": split,
            "labels": label_key and f"the {self.noun} {label_key!r}",
            "unread_fields": protocol.unread(others, keys, request.fields),
        }
        origin = meaning.Origin(self.path, label_key) if label_key else None
        return Part(
            str(self.path), values, request.layout, labels, origin, list(named), notes=notes
        )

    def has_splits(self) -> bool:
        """Whether the keys name splits, as `x_train` does."""
        return any(split for naming in self.namings for split in naming.splits(self.names))

    def holds_floats(self, key: str) -> bool:
        """Whether the file has an array of floats, which cannot be pixels, under this key."""
        dtype = self.describe(key)[1] if key in self.names else np.dtype(int)
        return is_number(dtype) and dtype.kind not in "iub"

    def _main_keys(self, request: Request) -> tuple[str | None, dict[str, str], str | None]:
        """The split, the keys of `image` and `label`, and any floats in the images' usual place."""
        split, image_key, label_key = request.split, request.image_key, request.label_key
        namings, masks = self.namings, request.masks or ()
        if image_key is None and split is None:
            # Without images to read, a key such as "x_mean" must not be taken for a split.
            strict = (n._replace(needs_label=True) if "{}" in n.image else n for n in namings)
            namings = list(strict)
        if not image_key:
            choice = naming.by_custom(self.path, self.names, split, namings)
        else:
            choice = naming.for_image_key(self.path, self.names, split, namings, image_key)
        label = label_key
        if label_key == USUAL:
            optional = protocol.label_is_optional(image_key, request.fields or masks, self.names)
            is_absent = choice.label not in self.names or choice.label in masks
            label = None if optional and is_absent else choice.label
        keys = {} if image_key is None else {"image": choice.image}
        latents = choice.image if image_key is None and self.holds_floats(choice.image) else None
        return choice.split, keys | ({"label": label} if label else {}), latents

    def _further(
        self,
        request: Request,
        split: str | None,
        keys: dict[str, str],
        values: dict[str, Any],
        latents: str | None,
    ) -> tuple[list[str], list[str]]:
        """The keys of the further fields, and all keys that have one entry for each row."""
        if request.fields is not None:
            named = protocol.checked_fields(self.path, request.fields, self.names)
            # The options image_key and label_key settle those two fields, whatever `fields` says.
            return [key for key in named if key not in keys], []
        # The arrays of other splits can have as many rows by chance.
        splits = [(n, s) for n in self.namings for s in n.splits(self.names) if s and split]
        taken = {*keys.values(), *(k.format(s) for n, s in splits for k in (n.image, n.label))}
        free = (k for k in sorted(self.names) if k[:1] != "_" and (k not in taken or k == latents))
        found = {key: self.describe(key) for key in free}
        if request.layout is not None and "image" in values:
            values = values | {"image": arranged(self.path, values["image"], request.layout)}
        shapes = [v.shape if isinstance(v, np.ndarray) else (len(v),) for v in values.values()]
        # With neither images nor labels, the largest array sets the number of rows.
        shapes = shapes or sorted((shape for shape, _ in found.values()), key=np.prod)[::-1]
        others = [key for key, (shape, _) in found.items() if shape and shape[:1] == shapes[0][:1]]
        if "image" in keys and not (keys["image"] == "image" and self.brings_numbers):
            return [], others
        numbers = (key for key in others if is_number(found[key][1]))
        return [key for key in numbers if key == latents or key not in ("image", "label")], others


def _checked_masks(name: object, masks: Any, keys: Sequence[str]) -> list[str]:
    masks = masks or []
    if not isinstance(masks, list | tuple) or not all(key in keys for key in masks):
        raise DataError(f"{name}: masks={masks!r} must be a list of its keys, which are {keys}.")
    return list(masks)
