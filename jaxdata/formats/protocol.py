"""What a format is, and the checks of options that formats share."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jaxdata.data.source import Source
from jaxdata.errors import DataError, NoSuchSplitError

USUAL: Any = ""
"""The default of `image_key` and `label_key` in a format that looks under several usual names."""
_EXAMPLES = {"fields": "caption", "masks": "mask", "boxes": "bbox"}
_HELD_OUT = re.compile(r"(?<![a-z])(test|testing|val|valid|validation|dev|eval)(?![a-z])", re.I)


@dataclasses.dataclass(frozen=True)
class Format:
    """One kind of file or folder. A module of this package adds one by defining `FORMAT`.

    Attributes:
      name: A short name for messages.
      recognises: Tells from a node whether it is in this format, reading as little as it can.
      load: `load(node, split, *, option=...)` returns a source. `jd.load` itself takes care of
        `fields=`, `image_key=None` and an array for `labels=` if this has no such option.
      rank: Formats are tried by rising rank, so one that accepts almost anything has a high one.
      joins_paths: Whether `load` takes the list of all adjacent nodes in this format at once.
      has_index: Whether the files are shards with one index, so that a load need not read each.
    """

    name: str
    recognises: Callable[[Any], bool]
    load: Callable[..., Source]
    rank: int = 50
    joins_paths: bool = False
    has_index: bool = False


Choices = dict[str, dict[str, Any]]
"""For each thing that a load may mean, the arguments of `jd.load` to change. None removes one."""


class ChoiceError(DataError):
    """Data that can be read in several ways, of which the likeliest is first in `choices`.

    `jd.load` knows the user's other arguments, and so adds a whole call for each to the message.
    """

    def __init__(self, problem: str, choices: Choices | None = None) -> None:
        super().__init__(problem)
        self.choices = choices or {}


class SplitChoiceError(ChoiceError, NoSuchSplitError):
    """A split that the data does not have, with the choice among those that it has."""


class Keys(NamedTuple):
    """The options of a load that say which keys of a row become which fields.

    A format gets them by declaring the parameter `keys: Keys`. Masks and boxes count as `fields`.
    """

    image_key: str | None = USUAL
    label_key: str | None = USUAL
    fields: list[str] | None = None
    masks: list[str] | None = None
    boxes: list[str] | None = None

    @classmethod
    def of(cls, name: object, **options: Any) -> Self:
        """Checks the user's values."""
        for option in ("fields", "masks", "boxes"):
            if options.get(option) is not None:
                options[option] = checked_fields(name, options[option], None, option)
        keys = cls(**options)
        if keys.masks is None and not keys.boxes:
            return keys
        every = [*(keys.fields or ()), *(keys.masks or ()), *(keys.boxes or ())]
        return keys._replace(fields=list(dict.fromkeys(every)))


def checked_fields(
    name: object, fields: Any, available: Collection[str] | None, option: str = "fields"
) -> list[str]:
    """Checks the option `fields` against the names that the data has, if those are known."""
    if not isinstance(fields, list | tuple) or not all(isinstance(key, str) for key in fields):
        found = [fields] if isinstance(fields, str) else [_EXAMPLES[option]]
        raise DataError(f"{name}: {option}={fields!r} must be a list of its keys, such as {found}.")
    for key in fields:
        if available is not None and key not in available:
            raise DataError(
                f"{name} has no field {key!r}. fields= must be a list of its keys, "
                f"{list(available)}."
            )
    return list(dict.fromkeys(fields))


def label_is_optional(image_key: str | None, fields: Any, keys: Collection[str] = ()) -> bool:
    """Whether data without the usual label may load, as latents and captions often have none.

    Its `keys` show that too, if none may be a label and they have a caption or img2dataset's marks.
    """
    if image_key is None or fields:
        return True
    names = {key.lower() for key in keys}
    is_for_text = names & {"txt", "text", "caption", "captions"} or names >= {"url", "status"}
    return bool(is_for_text) and not any(re.search("label|class|cls|categ", n) for n in names)


def training_twin(path: str) -> list[str]:
    """Where the training data may be: `train*.tar` for `val-0.tar`, `train/` for `val/`."""
    *folders, name = path.rstrip("/").split("/")
    stem, suffix = os.path.splitext(name)
    if word := _HELD_OUT.search(stem):
        rests = ["*"] if stem[word.end() :] else ["", "*"] if suffix else [""]
        return ["/".join([*folders, f"{stem[: word.start()]}train{x}{suffix}"]) for x in rests]
    if folders and _HELD_OUT.fullmatch(folders[-1]):
        return ["/".join([*folders[:-1], "train", f"*{suffix}"])]
    return []


def main_keys(
    name: object, asked: Keys, usual: Mapping[str, Sequence[str]], found: Collection[str], noun: str
) -> dict[str, str]:
    """The keys of the image and the label, among those `found`. `usual` has their defaults."""
    keys = {}
    for field, key in {"image": asked.image_key, "label": asked.label_key}.items():
        if key == USUAL:
            key = next((x for x in usual[field] if x in found), usual[field][0])
            may_lack = field == "label" and label_is_optional(asked.image_key, asked.fields, found)
            key = None if may_lack and key not in found else key
        if key is None:
            continue
        if key not in found:
            without = "labels" if field == "label" else "images, such as latents"
            raise DataError(
                f"{name} has no {noun} {key!r}; it has {list(found)}. Name the right one with "
                f"{field}_key=, or pass {field}_key=None for data without {without}."
            )
        keys[field] = key
    return keys


def with_further(name: object, keys: dict[str, str], further: Sequence[str]) -> dict[str, str]:
    """Adds further fields, which keep their own names, to a dict from each field to its key."""
    for key in further:
        if keys.get(key, key) != key:
            raise DataError(
                f"{name}: fields= names {key!r}, but that field is read from {keys[key]!r}. "
                "Leave one of the two out."
            )
    if not (keys := keys | {key: key for key in further}):
        raise DataError(f"{name}: no field is left to load. Name some with fields=[...].")
    return keys


def unread(available: Collection[str], keys: dict[str, str], fields: Any) -> tuple[str, ...]:
    """The keys that the load leaves out. There is nothing to tell if the user chose `fields`."""
    return () if fields is not None else tuple(k for k in available if k not in keys.values())
