"""`load`: finds the files that a spec names, and has their formats read them."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data.checks import require_labels_below
from jaxdata.data.combining import concat
from jaxdata.data.load_calls import Columns, LoadCall
from jaxdata.data.source import Source, columns_of, noted, pickling_as, replaced, table_of
from jaxdata.errors import (
    DataError,
    MissingFileError,
    NoSuchSplitError,
    UnsplitError,
    warn_once,
    whole_number,
)
from jaxdata.formats import fetching, registry, sample, shards, streaming, tfds
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.paths import PathSpec, expand_split, items
from jaxdata.formats.discovery.split_names import is_split
from jaxdata.formats.indexing import finding
from jaxdata.formats.options import is_array, options_of, parameters_of, read_with
from jaxdata.formats.protocol import training_twin
from jaxdata.io import data_files, remote
from jaxdata.io.tree import Tree
from jaxdata.io.urls import is_url, shown

# A range can name millions of URLs. The first ones are enough to tell one load from another.
_MOST_URLS = 1 << 17


def load(
    spec: PathSpec,
    split: str | None = None,
    *,
    class_names: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_bytes: float | None = None,
    **options: Any,
) -> Source:
    """Opens a data set in any of the formats of docs/formats.md.

    Args:
      spec: `"sample"`, `"tfds:NAME"`, or a path, glob, list of paths or URL.
      split: The split to read. Data with several splits gives "train" by default.
      class_names: One name for each label, in place of those that the data has.
      storage_options: For URLs: credentials and other settings of the file system, such as
        `{"anon": True}` for a public S3 bucket. See docs/cache.md.
      cache_bytes: For URLs: reads rows by range when they are needed, instead of downloading the
        data first, and keeps at most this many bytes on the local disk. See docs/buckets.md.
      **options: Every format takes `fields`, a list of the further fields to bring along;
        `image_key=None`, for no image at all; and `labels`, as integers `[N]`. With
        `check="headers"`, encoded images are checked when they are first used, and not now.
        docs/formats.md lists the other options of each format.

    Returns:
      A source. By default it has `image`, as uint8 `[H, W, C]`, and `label`, as int32.

    Raises:
      DataError: If the data is missing, damaged or ambiguous. The message says what to do.

    >>> load("sample", split="test")
    Source(sample (test): 1000 rows; image uint8 [28, 28, 1], label int32 [])
    """
    if not isinstance(spec, str | os.PathLike | list | tuple):
        raise TypeError(f"load needs a path or name, found {type(spec).__name__}. See from_arrays.")
    if not isinstance(split, str | None):
        raise TypeError(f"split must be a name such as 'train', found {split!r}.")
    names = class_names.tolist() if isinstance(class_names, np.ndarray) else class_names
    if not isinstance(names, list | tuple | None) or any(
        not isinstance(n, str) for n in names or ()
    ):
        raise TypeError(f"class_names must be a list of strings, found {class_names!r:.80}.")
    if cache_bytes is not None:
        is_float = isinstance(cache_bytes, float) and math.isfinite(cache_bytes)  # As 50e9.
        whole = int(cache_bytes) if is_float else cache_bytes
        options["cache_bytes"] = whole_number("cache_bytes", whole, 1, 2**62)
    with remote.configured(storage_options):
        try:
            source = _read(spec, split, options)
        except shards.ChoiceError as error:
            more = {"class_names": class_names, "storage_options": storage_options}
            given = options | {name: x for name, x in more.items() if x is not None}
            error.add_options({name: _code_of(name, value) for name, value in given.items()})
            raise
        _refuse_moved_names(
            source, names or (), lambda: _read(spec, split, options | {"classes": names})
        )
    warn_of_omissions(source)
    if names is None:
        return source
    require_labels_below(source, len(names), "class_names has")
    return replaced(source, class_names=tuple(names))


def _code_of(name: str, value: Any) -> str:
    """An option's value as code; or its name, as a variable, if it is large or may be secret."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_secret = name == "storage_options" or (is_url(value) and shown(value) != value)
    return (
        name
        if is_secret or isinstance(value, np.ndarray) or len(repr(value)) > 500
        else repr(value)
    )


def _refuse_moved_names(source: Source, names: Sequence[str], renumber: Callable[[], Any]) -> None:
    """Raises if `class_names` would give a class another's name, where `classes` is meant."""
    places = {name: place for place, name in enumerate(source.class_names or ())}
    if moved := [(name, n) for n, name in enumerate(names) if places.get(name, n) != n]:
        try:
            renumber()
        except DataError:  # The format cannot renumber, or these are other classes.
            return
        name, place = moved[0]
        raise DataError(
            f"{table_of(source).name}: class_names= calls label {place} {name!r}, which is label "
            f"{places[name]} in the data, and it changes no label. To number the classes in this "
            f"order, pass classes={list(names)!r:.2000} instead."
        )


def load_for(spec: PathSpec, *, train: bool, **options: Any) -> Source:
    """Opens the split to train on or to evaluate on; or all of the data, if it has no splits."""
    # ImageNet has both, and its test split has no labels.
    *guesses, last = ["train"] if train else ["validation", "test"]
    try:
        for split in guesses:
            with contextlib.suppress(NoSuchSplitError):
                return load(spec, split, **options)
        return load(spec, last, **options)
    except UnsplitError:
        return load(spec, **options)


def is_name(spec: Any) -> bool:
    """Whether a spec names a data set rather than files."""
    return isinstance(spec, str) and (spec == "sample" or spec.startswith("tfds:"))


def warn_of_omissions(source: Source) -> None:
    """Says which damaged samples a load was asked to leave out."""
    if skipped := table_of(source).notes.skipped:
        warn_once(f"Left out {len(skipped)} damaged image(s). The first: {skipped[0]}")


def _read(spec: PathSpec, split: str | None, options: dict[str, Any]) -> Source:
    """Reads the data, and marks the columns with this call, which is how they will pickle."""
    options = {k: x for k, x in options.items() if k != "labels" or x is not None}
    own = {name: value for name, value in options.items() if name != "cache_bytes"}
    fetching.refuse_unknown_options(spec, own)
    read = functools.partial(_read_jobs, spec, split, own, fetching.with_local_files(own))
    if "cache_bytes" in options and not data_files.current() and (named := _urls(spec, own)):
        return streaming.streamed(lambda: read(options), named, split, options["cache_bytes"])
    return read(options)


def _urls(spec: PathSpec, options: dict[str, Any]) -> list[str]:
    places = [str(options.get("data_dir") or os.environ.get("TFDS_DATA_DIR"))]
    if not is_name(spec):
        places = list(itertools.islice(items(spec), _MOST_URLS))
    return [f"{place}/{spec}" if is_name(spec) else place for place in places if is_url(place)]


def _read_jobs(
    spec: PathSpec,
    split: str | None,
    options: dict[str, Any],
    local: dict[str, Any],
    given: dict[str, Any],
) -> Source:
    """`options` are those of the formats, `local` the same with local files, and `given` all."""
    jobs = _jobs(spec, split)
    labels = options.get("labels")
    takes_labels = len(jobs) == 1 and "labels" in parameters_of(jobs[0][0])
    if is_array(labels) and not takes_labels:
        own = {name: value for name, value in given.items() if name != "labels"}
        if all("label_key" in options_of(read) for read, _, _ in jobs):
            own.setdefault("label_key", None)
        if any("label_column" in parameters_of(read) for read, _, _ in jobs):
            raise DataError(
                f"{sniff.title([target for _, target, _ in jobs])}: a table takes its labels from "
                "one of its columns. Load it, and replace those with source.with_fields(label=...)."
            )
        source = _read(spec, split, own).with_fields(label=labels)
        unread = tuple(name for name in table_of(source).notes.unread_fields if name != "label")
        return noted(source, labels="the array given as labels=", unread_fields=unread)
    if labels is not None and len(jobs) > 1:
        paths = sniff.title([target for _, target, _ in jobs])
        raise DataError(f"labels= cannot serve {paths}. Load each, and concat them.")

    def read_one(job: tuple[Any, Any, bool]) -> Source:
        read, target, _ = job
        with fetching.origin(spec, None if is_name(spec) else target):
            inside = fetching.within_copy(options, spec, target)
            training = functools.partial(_training_classes, spec, split, given, read)
            mine = local | inside
            nodes = [f.load for f in registry.candidates(None) if f.takes_nodes]
            if read in nodes and not is_name(spec):
                tree = Tree()

                def node(path: Any) -> Any:
                    if isinstance(path, list):
                        return list(map(node, path))
                    made = tree.at(path)
                    made.pattern = getattr(path, "pattern", None)
                    return made

                target, mine = node(target), options
            if "tree" in parameters_of(read) and is_name(spec):
                mine = mine | {"tree": Tree()}
            return read_with(read, target, split, mine, training)

    source = concat(data_files.each(read_one, jobs))
    # These columns pickle on their own: another process may not know a user's format, and loading
    # a writer's data again would give the rows that were added since.
    if any(is_users for _, _, is_users in jobs) or _grows_in_place(spec, source):
        return source
    options = given | {k: _absolute(options[k]) for k in _path_options(options)}
    arguments = (spec if is_name(spec) else _absolute(spec), split, options, remote.options())
    version = fetching.version(spec, [options[name] for name in _path_options(options)])
    return pickling_as(source, LoadCall(table_of(source).name, _read_columns, arguments, version))


def _training_classes(
    spec: Any, split: str | None, given: dict[str, Any], read: Any
) -> Sequence[str]:
    """The class names of the training split that belongs to a held-out one, if there is any."""
    if is_split(split or "", "train") or finding.is_sharing():
        return ()
    options = {name: value for name, value in given.items() if name != "index"}
    if "checking" in parameters_of(read) and not {"skip_damaged", "cache_bytes"} & set(options):
        options |= {"image_key": None, "fields": [], "masks": None}  # No image need be checked.
        options.pop("boxes", None)
    twin = training_twin(next(items(spec)))
    for other, part in [(spec, "train")] * bool(split) + [(x, None) for x in twin]:
        try:
            return _read(other, part, options).class_names or ()
        except (NoSuchSplitError, UnsplitError, MissingFileError):
            continue
        except DataError as error:
            raise DataError(
                "Labels that are names get the numbers that they have in the training split, "
                f"unless you list the names in classes=. But that split does not load: {error}"
            ) from None
    return ()


def _grows_in_place(spec: PathSpec, source: Source) -> bool:
    columns = next(iter(columns_of(source).values()))
    return any(part.flushes is not None for part in columns) and not any(map(is_url, items(spec)))


def _jobs(spec: Any, split: str | None) -> list[tuple[Any, Any, bool]]:
    """Each function to call, with the name or paths to give it and whether it is a user's."""
    if is_name(spec):
        return [(sample.load if spec == "sample" else tfds.load, spec.removeprefix("tfds:"), False)]
    every = expand_split(spec, split)
    formats = dict(zip(every, streaming.formats_of(every), strict=True))
    return [
        (found.load, target, registry.is_registered(found))
        for found, paths in itertools.groupby(every, formats.__getitem__)
        for target in ([list(paths)] if found.joins_paths else paths)
    ]


def _path_options(options: dict[str, Any]) -> list[str]:
    """The options that name files. `classes` is a list of names unless it is one path."""
    single = ["classes"] if isinstance(options.get("classes"), str | os.PathLike) else []
    return [name for name in ("labels", "data_dir", "index", *single) if name in options]


def _read_columns(
    spec: PathSpec, split: str | None, options: dict[str, Any], storage_options: Mapping[str, Any]
) -> Columns:
    with remote.configured(storage_options, pinned=True):  # Unpickling checks the version.
        return columns_of(_read(spec, split, options))


def _absolute(value: Any) -> Any:
    """A path, glob or list of them that means the same in any working folder."""
    if isinstance(value, str | os.PathLike):
        text = os.path.expanduser(value)
        return text if is_url(text) else os.path.join(os.getcwd(), text)
    if isinstance(value, list | tuple) and all(isinstance(x, str | os.PathLike) for x in value):
        return [_absolute(item) for item in value]
    return value
