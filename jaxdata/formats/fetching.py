"""What `load` does about URLs and the cache, so that no format has to."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats import registry
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.paths import expand, items
from jaxdata.formats.options import is_array, options_of, parameters_of
from jaxdata.io import data_files, remote, urls
from jaxdata.store import cache, origins

_FORMAT_OF_SUFFIX = {
    ".npz": "npz",
    ".npy": "npy",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".csv": "table",
    ".tsv": "table",
}
_COMMON_OPTIONS = (
    "cache_bytes",
    "check",
    "class_names",
    "fields",
    "image_key",
    "labels",
    "storage_options",
)


def refuse_unknown_options(spec: Any, options: Mapping[str, Any]) -> None:
    """Refuses, before a URL is fetched, an option that none of its possible formats has."""
    for name in _urls_shown(spec):
        formats = registry.candidates(_FORMAT_OF_SUFFIX.get(PurePosixPath(name).suffix.lower()))
        parameters = [p for found in formats for p in parameters_of(found.load).values()]
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return
        known = sorted(
            {*_COMMON_OPTIONS, *(x for found in formats for x in options_of(found.load))}
        )
        if unknown := [option for option in options if option not in known]:
            raise DataError(f"{name}: there is no option {unknown[0]!r}. Choose from {known}.")


def with_local_files(options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with local copies in place of the URLs of label and class files."""
    copies = {k: expand(options[k]) for k in ("labels", "classes") if _urls_shown(options.get(k))}
    return options | {k: paths[0] if len(paths) == 1 else paths for k, paths in copies.items()}


def within_copy(options: dict[str, Any], spec: Any, target: Any) -> dict[str, Path]:
    """The label file's place in `target`, the copy of the folder `spec`, if its URL lies there.

    The files that belong with a label file, such as the training split's, are beside it only there.
    """
    url = options.get("labels")
    if data_files.current() or not (
        isinstance(url, str) and urls.is_url(spec) and isinstance(target, Path)
    ):
        return {}
    folder = spec.rstrip("/") + "/"
    file = target / url.removeprefix(folder)
    return {"labels": file} if url.startswith(folder) and os.path.isfile(file) else {}


def version(spec: Any, file_options: list[Any]) -> str | None:
    """For a spec of URLs alone, a version of what was just loaded that every machine agrees on."""
    if not all(map(urls.is_url, items(spec))):
        return None
    named = (
        item for value in file_options if not is_array(value) and value for item in items(value)
    )
    files = [path for item in named if not urls.is_url(item) for path in expand(item)]
    return cache.digest(remote.versions(), cache.identity([f for f in files if f.is_file()]))


def origin(spec: Any, target: Path | list[Path] | None) -> contextlib.AbstractContextManager[None]:
    """Has the cache record that its entries come from `target`, or from the data set `spec`."""
    if target is None:
        return origins.reading(spec)
    if data_files.current():  # The stand-ins last only as long as the load.
        return origins.reading(sniff.title(target if isinstance(target, list) else [target]))
    paths = [Path(os.path.abspath(p)) for p in (target if isinstance(target, list) else [target])]
    names = _urls_shown(spec) if paths[0].is_relative_to(cache.root()) else []
    if not names:
        return origins.reading(sniff.title(paths), paths)
    return origins.reading(names[0] + (" and more" if len(names) > 1 else ""), paths)


def _urls_shown(spec: Any) -> list[str]:
    if isinstance(spec, list | tuple):
        return [name for item in spec for name in _urls_shown(item)]
    return [urls.shown(spec)] if urls.is_url(spec) else []
