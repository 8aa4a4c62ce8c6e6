"""Passes `load`'s options to a format, and applies the common ones that the format lacks."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data.source import Source, name_of, replaced, table_of
from jaxdata.errors import DataError
from jaxdata.formats import registry
from jaxdata.formats.checking import Checking
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import Keys, checked_fields
from jaxdata.formats.split_names import refuse_split
from jaxdata.io.tree import Tree, title_of

# The fields that `fields=` never leaves out.
_MAIN_FIELDS = ("image", "label", "features")
# The options that every format takes, since `load` applies them itself if the format does not.
_COMMON = ("check", "class_names", "fields", "image_key", "labels")
_FOR_URLS = ("cache_bytes", "storage_options")
_FORMAT_OF_SUFFIX = {
    **{f".{name}": name for name in ("npz", "npy", "hdf5", "parquet", "arrow")},
    **{".h5": "hdf5", ".csv": "table", ".tsv": "table"},
}
# The parameters through which a format takes several options as one value.
_GROUPS = {
    "keys": (Keys, Keys._fields),
    "checking": (Checking, ("check", "skip_damaged", "bits", "background")),
    "numbering": (Numbering, ("classes", "first_label")),
}


def read_with(
    read: Callable[..., Source],
    target: Any,
    split: str | None,
    options: dict[str, Any],
    training: Callable[[], Sequence[str]] = tuple,
    tree: Tree | None = None,
) -> Source:
    """Calls a format's `load` function on a name, a node, a list of nodes or a user's path.

    `training` loads the class names of the training split, if this is another split. A built-in
    format that is given a name declares the parameter `tree`, to find its files in.
    """
    title = title_of(target) if isinstance(target, list) else target
    own, known = dict(options), options_of(read)
    fields = None if "fields" in known else own.pop("fields", None)
    if drops_image := "image_key" not in known and own.get("image_key", "") is None:
        del own["image_key"]
    if not _takes_any(read):
        if "check" not in known:  # With no encoded images to check, either value loads the same.
            Checking.of(own.pop("check", "full"))
        _require_known(title, own, known)
    makers: dict[str, Callable[..., Any]] = {
        "keys": functools.partial(Keys.of, title),
        "checking": Checking.of,
        "numbering": functools.partial(Numbering, training=training),
    }
    for group, names in _groups_of(read).items():
        own[group] = makers[group](**{name: own.pop(name) for name in names if name in own})
    if tree and "tree" in parameters_of(read):
        own["tree"] = tree
    source = _call(read, target, split, own, title)
    if not isinstance(source, Source):
        raise TypeError(
            f"{title}: the format's load function returned {type(source).__name__}. "
            "Return a source, such as jd.from_arrays(...)."
        )
    source = _chosen(source, fields, drops_image) if fields is not None or drops_image else source
    return _named_for_what_they_are(source)


def options_of(read: Callable[..., Source]) -> list[str]:
    """The names of the options that a format's `load` function takes."""
    parameters, groups = parameters_of(read), _groups_of(read)
    names = [x for x in parameters if x != "split" and parameters[x].annotation is not Tree]
    return [option for name in names for option in groups.get(name, [name])]


def refuse_unknown(url: str, options: Mapping[str, Any]) -> None:
    """Refuses, before a URL is fetched, an option that none of its possible formats has."""
    formats = registry.candidates(_FORMAT_OF_SUFFIX.get(os.path.splitext(url)[1].lower()))
    if not any(_takes_any(found.load) for found in formats):
        _require_known(url, options, [*_COMMON, *(x for f in formats for x in options_of(f.load))])


def _require_known(title: object, options: Collection[str], known: Sequence[str]) -> None:
    for name in (name for name in options if name not in known):
        if name == "labels":
            raise DataError(
                f"{title}: in this format, labels= takes the labels themselves and not a file. "
                "Read the file first, as with np.load(file)[key], and pass that array."
            )
        every = sorted({*known, *_COMMON, *_FOR_URLS})
        raise DataError(f"{title}: this format has no option {name!r}. Choose from {every}.")


def _takes_any(read: Callable[..., Source]) -> bool:
    """Whether a user's `load` function has `**options`."""
    return any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters_of(read).values()
    )


def _groups_of(read: Callable[..., Source]) -> dict[str, Sequence[str]]:
    """The groups that a `load` function declares, each with the names of its options."""
    kinds = {name: parameter.annotation for name, parameter in parameters_of(read).items()}
    return {group: names for group, (kind, names) in _GROUPS.items() if kinds.get(group) is kind}


def _named_for_what_they_are(source: Source) -> Source:
    """Renames further fields whose keys are `label` or `image`, but which hold something else."""
    views, names = table_of(source).views, {}
    if "label" in views:
        shape, dtype = views["label"].spec
        is_soft = len(shape) == 1 and shape[0] is not None and dtype.kind in "fV"
        if not is_soft and (shape or dtype.kind not in "iu"):
            names["label"] = "labels"
    if "image" in views and (
        len(views["image"].spec.shape) != 3 or views["image"].spec.dtype != np.uint8
    ):
        names["image"] = "pixels"
    if taken := [(key, name) for key, name in names.items() if name in views]:
        raise DataError(
            f"{name_of(source)}: the field {taken[0][0]!r} would load as {taken[0][1]!r}, which is "
            "another field's name. Leave one of the two out of fields=."
        )
    renamed = {names.get(field, field): view for field, view in views.items()}
    return replaced(source, views=renamed) if names else source


def parameters_of(read: Callable[..., Source]) -> Mapping[str, inspect.Parameter]:
    """The parameters of a format's `load` function, after the path."""
    found = list(inspect.signature(read).parameters.values())
    return {p.name: p for n, p in enumerate(found) if n or p.kind is p.VAR_POSITIONAL}


def is_array(labels: Any) -> bool:
    """Whether the option `labels` holds the labels themselves, and not the names of files."""
    if isinstance(labels, list | tuple):
        return bool(labels) and not isinstance(labels[0], str | os.PathLike)
    return np.ndim(labels) > 0


def _call(
    read: Callable[..., Source], target: Any, split: str | None, options: dict[str, Any], title: Any
) -> Source:
    """Gives the split to a function that has a place for it. A user's may have none."""
    parameters = parameters_of(read)
    second = next(iter(parameters.values()), None)
    if "split" in parameters:
        has_default = parameters["split"].default is not inspect.Parameter.empty
        given = {} if split is None and has_default else {"split": split}
        return read(target, **given, **options)
    if second and second.default is second.empty and second.kind <= second.VAR_POSITIONAL:
        return read(target, split, **options)
    if split is not None and _takes_any(read):
        return read(target, split=split, **options)
    refuse_split(title, split)
    return read(target, **options)


def _chosen(source: Source, fields: Any, drops_image: bool) -> Source:
    name, spec = name_of(source), source.spec
    further = spec if fields is None else checked_fields(name, fields, spec)
    kept = [field for field in spec if field in further or field in _MAIN_FIELDS]
    if not (kept := [field for field in kept if not (drops_image and field == "image")]):
        raise DataError(f"{name} has only images, so image_key=None leaves nothing. Leave it out.")
    return source.select(*kept)
