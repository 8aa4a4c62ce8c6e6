"""`load`: finds the files that a spec names, and has their formats read them."""

import ast
import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data.columns import Column, Dense
from jaxdata.data.combining import concat, require_labels_below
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
from jaxdata.formats import hub, indexing, paths, registry, sample, tfds
from jaxdata.formats.options import is_array, options_of, parameters_of, read_with, refuse_unknown
from jaxdata.formats.paths import PathSpec, items
from jaxdata.formats.protocol import ChoiceError, Format, training_twin
from jaxdata.formats.split_names import is_split
from jaxdata.io import disk, urls
from jaxdata.io.byte_stores import MappedFile
from jaxdata.io.clients import ChangedError
from jaxdata.io.remote import RemoteTree
from jaxdata.io.tree import Node, title_of
from jaxdata.store import cache

# A range can name millions of URLs. The first ones are enough to tell one load from another.
_MOST_URLS = 1 << 17
_ATTEMPTS = 3
_NAMED = {
    "sample": Format("sample", lambda node: False, sample.load),
    "tfds": Format("tfds", lambda node: False, tfds.load),
}

Keywords = dict[str, Any]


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
      spec: `"sample"`, `"tfds:NAME"`, or a path, glob, list of paths or URL. That includes
        `hf://datasets/OWNER/NAME`, with the option `config`; see docs/hub.md.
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
    is_list = isinstance(names, list | tuple)
    if names is not None and not (is_list and all(isinstance(name, str) for name in names)):
        raise TypeError(f"class_names must be a list of strings, found {class_names!r:.80}.")
    if cache_bytes is not None:
        is_float = isinstance(cache_bytes, float) and math.isfinite(cache_bytes)  # As 50e9.
        whole = int(cache_bytes) if is_float else cache_bytes
        cache_bytes = whole_number("cache_bytes", whole, 1, 2**62)
    options = {name: x for name, x in options.items() if name != "labels" or x is not None}
    settings = {"storage_options": storage_options, "cache_bytes": cache_bytes}
    given = options | {k: x for k, x in {"class_names": names, **settings}.items() if x is not None}
    try:
        source = _loaded(spec, split, options, settings)
    except ChoiceError as error:
        _spell_out(error, spec, split, given)
        raise
    _refuse_moved_names(
        source, names or (), lambda: _loaded(spec, split, options | {"classes": names}, settings)
    )
    warn_of_omissions(source)
    if names is None:
        return source
    require_labels_below(source, len(names), "class_names has")
    return replaced(source, class_names=tuple(names))


def _spell_out(error: ChoiceError, spec: PathSpec, split: str | None, given: Keywords) -> None:
    """Turns an error's choices into lines of its message, each with a whole call of `load`."""
    given = {k: x for k, x in given.items() if not isinstance(x, indexing.Sharing)}
    calls = dict[str, str]()
    for meaning, asked in error.choices.items():
        changes = {name: str(x) if isinstance(x, Node) else x for name, x in asked.items()}
        if isinstance(spec, str) and changes.get("spec") == urls.shown(spec):
            del changes["spec"]  # A signed URL works only with its signature.
        kept = _for_formats(spec, given) if "spec" in changes else given
        code = {k: _code_of(k, x) for k, x in {"spec": spec, "split": split, **kept}.items()}
        code |= {name: repr(x) for name, x in changes.items()}
        gone = {name for name, x in ({"split": split} | changes).items() if x is None}
        named = (f", {name}={x}" for name, x in code.items() if name not in {"spec", *gone})
        calls.setdefault(f"jd.load({code['spec']}{''.join(named)})", meaning)
    lines = (f"\n{meaning}:\n    {call}" for call, meaning in calls.items())
    error.args, error.choices = (str(error) + "".join(lines),), {}


def _code_of(name: str, value: Any) -> str:
    """An option's value as code; or its name, as a variable, unless it is plain and no secret."""
    code = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if name == "storage_options" or len(code) > 500 or urls.shown(code) != code:
        return name
    try:
        ast.literal_eval(code)
    except (ValueError, SyntaxError):  # It is an array or the like.
        return name
    return code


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


def _loaded(
    spec: PathSpec,
    split: str | None,
    options: Keywords,
    settings: Mapping[str, Any],
    pins: Mapping[str, Any] | None = None,
) -> Source:
    """Reads the data through a new tree, which has `settings` and, when unpickling, `pins`."""
    places = [urls.address(x) for x in _places(spec, options) if urls.is_url(x)]
    beside = [x for name in _path_options(options) for x in items(options[name])]
    _refuse_shared_token([*places, *beside], settings["storage_options"])
    purpose = disk.digest(places, is_name(spec) and spec, split, repr(options.get("config")))
    if not (is_name(spec) or _is_indexing(options)) and urls.is_url(first := next(items(spec))):
        refuse_unknown(urls.shown(first), _for_formats(spec, options))

    def attempt(offline: bool | None) -> Source:
        tree = RemoteTree(**settings, purpose=purpose, pins=pins, offline=offline)
        try:
            source = _read(tree, spec, split, options)
            tree.raise_failure()
            tree.finish(_in_cache(source))
        except DataError as error:
            tree.raise_failure()
            if offline is None and "damaged" in str(error) and tree.discard_suspects(str(error)):
                raise ChangedError(str(error)) from None
            raise
        finally:
            for entry, name in tree.entries_of_copies().items():
                cache.add_origin([entry], name)
        return source

    # A save can replace files that were just listed, and a download can arrive damaged.
    for number in range(_ATTEMPTS - 1):
        with contextlib.suppress(ChangedError):
            return attempt(False if number else None)
    return attempt(False)


def _refuse_shared_token(places: Sequence[str], storage_options: Any) -> None:
    """The Hub and GCS both take a `token`, and neither may be sent the other's."""
    schemes = {place.partition("://")[0].lower() for place in places}
    token = urls.checked_options(storage_options).get("token")
    if "hf" in schemes and schemes & {"gs", "gcs"} and isinstance(token, str):
        raise DataError(
            "storage_options applies to every URL of a load, so its 'token' would go to both the "
            "Hub and GCS. Leave it out, and set HF_TOKEN or GOOGLE_APPLICATION_CREDENTIALS."
        )


def _places(spec: PathSpec, options: Keywords) -> list[str]:
    """The paths, globs and URLs of a load's data."""
    if is_name(spec):
        return [str(options.get("data_dir") or os.environ.get("TFDS_DATA_DIR"))]
    return list(itertools.islice(items(spec), _MOST_URLS))


def _read(tree: RemoteTree, spec: PathSpec, split: str | None, options: Keywords) -> Source:
    """Reads the data, and marks the columns with this call, which is how they will pickle."""
    chosen = hub.chosen(tree, spec, options.get("config"), split)
    calls, inner_split = _calls(tree, spec, chosen), chosen.split if chosen else split
    formats, labels = [found for found, _ in calls], options.get("labels")
    name = spec if is_name(spec) else title_of([_as_list(target)[0] for _, target in calls])
    if is_array(labels) and (len(calls) > 1 or "labels" not in parameters_of(formats[0].load)):
        own = {name: value for name, value in options.items() if name != "labels"}
        if all("label_key" in options_of(found.load) for found in formats):
            own.setdefault("label_key", None)
        if any("label_column" in parameters_of(found.load) for found in formats):
            raise DataError(
                f"{name}: a table takes its labels from one of its columns. Load it, and replace "
                "those with source.with_fields(label=...)."
            )
        source = _read(tree, spec, split, own).with_fields(label=labels)
        unread = tuple(name for name in table_of(source).notes.unread_fields if name != "label")
        return noted(source, labels="the array given as labels=", unread_fields=unread)
    if labels is not None and len(calls) > 1:
        raise DataError(f"labels= cannot serve {name}. Load each, and concat them.")
    for found in formats if _is_indexing(options) else ():
        if "index" not in options_of(found.load):
            raise DataError(
                f"{name} needs no index: it is in the format {found.name!r}, which has no index. "
                "To fill this machine's cache, use `jaxdata prepare`. To stream data that cannot "
                "be read by range, make a pack of it with `jaxdata pack`."
            )

    def read_one(call: tuple[Format, Any]) -> Source:
        (found, target), given = call, _for_formats(spec, options)
        training = functools.partial(_training_classes, tree, spec, split, options, found)
        if registry.is_registered(found):
            return read_with(found.load, target.local(), inner_split, _with_paths(tree, given))
        source = read_with(found.load, target, inner_split, given, training, tree)
        _record_origins(tree, source, [] if is_name(spec) else _as_list(target))
        return source

    source = concat(tree.each(read_one, calls))
    source = replaced(source, name=chosen.name) if chosen else source
    # These columns pickle on their own: another process may not know a user's format, and loading
    # a writer's folder again would give the rows that were added since.
    grows = any(part.flushes is not None for part in next(iter(columns_of(source).values())))
    is_remote = list(map(urls.is_url, _places(spec, options)))
    if any(map(registry.is_registered, formats)) or (grows and not any(is_remote)):
        return source
    files = {name: _absolute(options[name]) for name in _path_options(options)}
    settings = {"storage_options": tree.storage_options, "cache_bytes": tree.cache_bytes}
    where = spec if is_name(spec) else _absolute(spec)
    arguments = (where, split, options | files, settings, tree.pins)
    version = _remote_version(tree, files) if all(is_remote) else None
    return pickling_as(source, LoadCall(table_of(source).name, _read_columns, arguments, version))


def _for_formats(spec: PathSpec, options: Keywords) -> Keywords:
    """The options without `config`, where that chooses among the files of the Hub."""
    return {k: x for k, x in options.items() if k != "config" or not hub.is_repository(spec)}


def _calls(tree: RemoteTree, spec: Any, chosen: hub.Choice | None) -> list[tuple[Format, Any]]:
    """Each format to call, with the name, node or list of nodes to give it."""
    if is_name(spec):
        return [(_NAMED[spec.partition(":")[0]], spec.removeprefix("tfds:"))]
    every = chosen.nodes if chosen else paths.data_nodes(spec, tree)
    # A format may pass over what a glob has matched, but files that are named are all read.
    tree.will_read([node for node in every if not node.pattern])
    pairs = zip(registry.formats_of(every), every, strict=True)
    calls: list[tuple[Format, Any]] = []
    for found, some in itertools.groupby(pairs, lambda pair: pair[0]):
        nodes = [node for _, node in some]
        calls += [(found, nodes)] if found.joins_paths else [(found, node) for node in nodes]
    return calls


def _as_list(target: Any) -> list[Node]:
    return target if isinstance(target, list) else [target]


def _is_indexing(options: Keywords) -> bool:
    """Whether `index` is the request of `jaxdata index`, and not the place of an index."""
    return isinstance(options.get("index"), indexing.Sharing)


def _training_classes(
    tree: RemoteTree, spec: Any, split: str | None, given: Keywords, found: Format
) -> Sequence[str]:
    """The class names of the training split that belongs to a held-out one, if there is any."""
    if is_split(split or "", "train") or _is_indexing(given):
        return ()
    options = {name: value for name, value in given.items() if name != "index"}
    # A load that streams must ask as the shared index was made. Others need check no image.
    is_free = "skip_damaged" not in options and tree.cache_bytes is None
    if is_free and "checking" in parameters_of(found.load):
        options |= {"image_key": None, "fields": [], "masks": None}
        options.pop("boxes", None)
    twin = training_twin(next(items(spec)))
    for other, part in [(spec, "train")] * bool(split) + [(x, None) for x in twin]:
        try:
            return _read(tree, other, part, options).class_names or ()
        except (NoSuchSplitError, UnsplitError, MissingFileError):
            continue
        except DataError as error:
            raise DataError(
                "Labels that are names get the numbers that they have in the training split, "
                f"unless you list the names in classes=. But that split does not load: {error}"
            ) from None
    return ()


def _path_options(options: Keywords) -> list[str]:
    """The options that name files. `classes` is a list of names unless it is one path."""
    single = ["classes"] if isinstance(options.get("classes"), str | os.PathLike) else []
    names = [name for name in ("labels", "data_dir", "index", *single) if name in options]
    return [name for name in names if paths.is_spec(options[name])]


def _with_paths(tree: RemoteTree, options: Keywords) -> Keywords:
    """`options` for a user's format, which gets local copies of label and class files."""
    copies = {
        name: tree.local_paths(paths.nodes(options[name], tree))
        for name in {"labels", "classes"}.intersection(_path_options(options))
        if any(map(urls.is_url, items(options[name])))
    }
    return options | {name: some[0] if len(some) == 1 else some for name, some in copies.items()}


def _remote_version(tree: RemoteTree, files: Keywords) -> str:
    """A version of remote data, and of any local files of options, that every machine agrees on."""
    texts = [x for name in ("labels", "classes") if name in files for x in items(files[name])]
    local = [node for x in texts if not urls.is_url(x) for node in _existing(x, tree)]
    return disk.digest(tree.version(), tree.identity([node for node in local if node.is_file()]))


def _existing(text: str, tree: RemoteTree) -> list[Node]:
    """What a path or a glob names. The format may have found it elsewhere, as in a zip."""
    with contextlib.suppress(MissingFileError):
        return paths.nodes(text, tree)
    return []


def _read_columns(*arguments: Any) -> Columns:
    return columns_of(_loaded(*arguments))


def _absolute(value: Any) -> Any:
    """A path, glob or list of them that means the same in any working folder."""
    if isinstance(value, list | tuple):
        return [_absolute(item) for item in value]
    text = os.path.expanduser(value)
    return text if urls.is_url(text) else os.path.join(os.getcwd(), text)


def _record_origins(tree: RemoteTree, source: Source, nodes: list[Node]) -> None:
    """Gives an origin to the source's entries that have none, such as those of converted arrays."""
    folders = {path.parent for path in _in_cache(source)} - tree.entries
    if entries := [folder for folder in folders if nodes and folder.parent == disk.root()]:
        cache.record_origin(entries, nodes)


def _in_cache(source: Source) -> dict[Path, int]:
    """The size of each file in the cache that the source has mapped."""
    columns = [part for view in table_of(source).views.values() for part in view.parts]
    sizes = {}
    while columns:
        column = columns.pop()
        columns += [x for x in vars(column).values() if isinstance(x, Column)]
        if isinstance(column, Dense) and isinstance(column.store, MappedFile):
            sizes[column.store.path] = column.store.size
    return {path: size for path, size in sizes.items() if path.is_relative_to(disk.root())}
