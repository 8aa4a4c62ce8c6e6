"""The checked options of loading a folder or a zip of images. docs/folders.md explains each."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from jaxdata.data.source import Source
from jaxdata.errors import DataError, one_of, true_or_false, whole_number
from jaxdata.formats.checking import Checking, Shrinking
from jaxdata.formats.folder import advice
from jaxdata.formats.folder.advice import Call
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import checked_fields
from jaxdata.formats.readers.text_rows import Column, checked_column


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asked for, with the `call` that messages repeat."""

    call: Call
    labels: Path | bool | None = None  # False means no labels, and None that folders give them.
    classes: list[str] | Path | None = None
    first_classes: int | None = None
    file_column: Column | None = None
    label_column: Column | None = None  # False means that no column holds labels.
    fields: list[str] | None = None
    order: str | None = None
    encoding: str = "utf-8"
    first_label: int | None = None
    masks: str | bool | None = None  # A pattern for the masks. False means that no file is one.
    boxes: list[str] | None = None
    skip_unlisted: bool = False
    skip_types: Sequence[str] = ()
    checking: Checking = Checking()  # noqa: RUF009
    label_array: Any = None  # What `labels=` held, if that was an array.

    @classmethod
    def checked(cls, path: Path, split: str | None, **values: Any) -> Self:
        """Checks the arguments of a load. Those at their defaults are left out of the call."""
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        array = values.pop("labels") if is_array(values.get("labels")) else None
        checking = values.pop("checking", Checking())
        given = {
            name: _CHECKS[name](name, value)
            for name, value in values.items()
            if not (type(value) is type(defaults[name]) and value == defaults[name])
        }
        given |= {} if array is None else {"labels": advice.Variable("labels")}
        call = Call(path, split, given | image_options(checking))
        return cls(call, checking=checking, label_array=array).of_call(call)

    def of_call(self, call: Call) -> Self:
        """Returns the options of a call that was derived from this load's."""
        given = {name: value for name, value in call.options.items() if name in _CHECKS}
        if isinstance(given.get("labels"), advice.Variable):
            given["labels"] = False
        if given.get("boxes"):
            given["fields"] = list(dict.fromkeys([*given.get("fields", ()), *given["boxes"]]))
        return type(self)(call, checking=self.checking, label_array=self.label_array, **given)

    def error(self, problem: str, fixes: dict[str, Call]) -> DataError:
        """Returns an error that shows the tree, and a call for each thing that may be meant."""
        return DataError(advice.message(problem, self.call, fixes))


def taking_options(load: Callable[..., Source]) -> Callable[..., Source]:
    """Spells out a format's `**given` as the fields of `Options`, for jd.load to inspect."""
    *own, _ = inspect.signature(load).parameters.values()
    fields = inspect.signature(Options).parameters
    shared = (
        fields[x].replace(kind=inspect.Parameter.KEYWORD_ONLY) for x in [*_CHECKS, "checking"]
    )
    load.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return load


def image_options(checking: Checking) -> dict[str, Any]:
    """Returns the options of a load that give `checking`, but for those at their defaults."""
    given = {"check": "headers"} if checking.headers_only else dict[str, Any]()
    if checking.max_side:
        given["check"] = check = Shrinking(given.get("check", "full"))
        check.max_side = checking.max_side
    names = ("skip_damaged", "bits", "background")
    return given | {n: x for n in names if (x := getattr(checking, n)) != getattr(Checking(), n)}


def _path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a file, found {value!r:.80}.")
    return Path(value).expanduser()


def _names(name: str, value: Any) -> list[str]:
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        raise TypeError(f"{name} must be a list of strings, found {value!r:.80}.")
    return [str(item) for item in value]


def _classes(name: str, value: Any) -> list[str] | Path:
    return _path(name, value) if isinstance(value, str | os.PathLike) else _names(name, value)


def _masks(name: str, value: Any) -> str | bool:
    if isinstance(value, list | tuple) and len(value) < 2:  # As the formats with keys take it.
        value = value[0] if value else False
    if value is not False and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise TypeError(
            f"{name} must be the folder of the masks, one pattern for their names such as "
            f"'*_mask.png', or False; found {value!r:.80}."
        )
    return value is not False and os.path.expanduser(value)


def _types(name: str, value: Any) -> list[str]:
    return [x if "*" in x else "." + x.lstrip(".").lower() for x in _names(name, value)]


_CHECKS: dict[str, Any] = {
    "labels": lambda name, value: value is not False and _path(name, value),
    "classes": _classes,
    "first_classes": lambda name, value: whole_number(name, value, 1),
    "file_column": checked_column,
    "label_column": lambda name, value: value is not False and checked_column(name, value),
    "fields": lambda name, value: checked_fields("load", value, None),
    "order": lambda name, value: one_of(name, value, ("text", "numeric")),
    "encoding": lambda name, value: str(value),
    "first_label": whole_number,
    "masks": _masks,
    "boxes": _names,
    "skip_unlisted": true_or_false,
    "skip_types": _types,
}
