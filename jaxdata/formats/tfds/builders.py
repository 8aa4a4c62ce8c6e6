"""Finds the builder of a TFDS data set, and prepares the data if it is not there yet."""

import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

import filelock

from jaxdata import lazy
from jaxdata.errors import DataError
from jaxdata.io import data_files, urls
from jaxdata.store import cache


def of_folder(folder: Path) -> Any:
    """The builder of the folder that holds a data set's shards."""
    tfds = _tfds()
    try:
        return tfds.builder_from_directory(os.fspath(folder))
    except Exception as error:  # TFDS raises errors of many kinds.
        raise DataError(
            f"TFDS cannot read the description in {data_files.location_of(folder)} ({error}). "
            "Restore dataset_info.json and features.json, or prepare the data again."
        ) from None


def of_name(name: str, data_dir: str | os.PathLike[str] | None) -> Any:
    """The builder of a named data set. With `cache_bytes`, that of a URL is on stand-ins."""
    # TFDS itself reads the variable only when it is imported.
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR")
    tfds = _tfds()
    if not (urls.is_url(data_dir) and data_files.current()):
        return _prepared(tfds, name, data_dir)
    own = name.partition("/")[0].partition(":")[0]
    url = f"{str(data_dir).rstrip('/')}/{own}"
    # Only this data set's folder is listed, since the others may hold very many files.
    if folder := data_files.folder_at(url):
        with tempfile.TemporaryDirectory() as parent:
            Path(parent, own).symlink_to(folder)
            if found := _on_disk(tfds, name, parent):
                return of_folder(folder / Path(found.data_dir).relative_to(Path(parent, own)))
    raise DataError(
        f"There is no prepared data set {name!r} in {urls.shown(url)}, and cache_bytes only reads. "
        "Check the name and its config, or prepare the data first."
    )


def _tfds() -> Any:
    lazy.tensorflow()
    return importlib.import_module("tensorflow_datasets")


def _on_disk(tfds: Any, name: str, data_dir: str | os.PathLike[str] | None) -> Any:
    """Opens a prepared data set without TFDS's look at the network. Gives None if there is none."""
    from_disk = importlib.import_module("tensorflow_datasets.core.read_only_builder")
    try:
        return from_disk.builder_from_files(name, data_dir=data_dir)
    except tfds.core.registered.DatasetNotFoundError:
        return None


def _prepared(tfds: Any, name: str, data_dir: str | os.PathLike[str] | None) -> Any:
    if builder := _on_disk(tfds, name, data_dir):
        return builder
    try:
        builder = tfds.builder(name, data_dir=data_dir)
    except tfds.core.registered.DatasetNotFoundError:
        raise DataError(
            f"TFDS has no data set {name!r}, prepared or in its catalogue. Check the name, "
            "and data_dir= or TFDS_DATA_DIR."
        ) from None
    # TFDS does not guard against two processes that prepare one data set, so one waits here.
    lock = Path(builder.data_dir_root, f".{builder.name}.jaxdata.lock")
    if "://" in str(builder.data_dir_root):
        lock = cache.root() / f"tfds-{cache.digest(str(builder.data_dir))}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(lock):
        builder = tfds.builder(name, data_dir=data_dir)  # It sees what another process has made.
        builder.download_and_prepare()
    return builder
