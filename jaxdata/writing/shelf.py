"""`Shelf`: sources and plain arrays, kept by name in one folder."""

import builtins
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data import storage
from jaxdata.data.source import Source
from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import urls
from jaxdata.store import array_writer, manifest
from jaxdata.store.manifest import MANIFEST
from jaxdata.store.reader import open_store
from jaxdata.writing.saving import write_source

MAX_NAME_BYTES = 200
_NAME = re.compile(r"\w[\w .,+=@-]*")


class Shelf:
    """Keeps sources, arrays and dicts of arrays by name, each in a subfolder of `folder`.

    A name consists of up to 200 bytes of letters, digits, spaces and `_.,+=@-`, and starts with a
    letter, a digit or `_`.

    Args:
      folder: A local folder. The first save creates it.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     shelf = Shelf(folder)
    ...     shelf.save("scores", np.arange(3))
    ...     shelf.list(), shelf.load("scores").tolist()
    (['scores'], [0, 1, 2])
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not os.fspath(folder):
            raise DataError("The shelf's path is empty. Give a folder.")
        if urls.is_url(folder):
            raise DataError(
                f"{urls.shown(str(folder))} is a URL, and a shelf is a local folder. "
                "To upload a source, use jd.save."
            )
        urls.refuse_mangled(os.fspath(folder))
        self._folder = Path(folder).expanduser().absolute()
        if self._folder.exists() and not self._folder.is_dir():
            raise DataError(f"{folder} is a file, and a shelf is a folder. Choose another path.")

    def __repr__(self) -> str:
        return f"Shelf({str(self._folder)!r})"

    def save(self, name: str, value: Any) -> None:
        """Saves a value, and atomically replaces any earlier save of that name.

        Args:
          name: The name to save it under.
          value: A source, an array of any shape, or a dict from strings to such arrays.

        Returns:
          None.
        """
        path = self._path(name)
        _refuse_foreign(path)
        if isinstance(value, Source):
            with array_writer.new_store(path) as out:
                write_source(out, value)
            return
        several = isinstance(value, Mapping)
        given = value if several else {"values": value}
        arrays = {key: _plain(path, key, values) for key, values in given.items()}
        with array_writer.new_store(path) as out:
            out.meta["kind"] = "arrays" if several else "array"
            for key, array in arrays.items():
                out.append(key, array)

    def load(self, name: str) -> Any:
        """Opens a saved value. It stays readable even if the name is later replaced or deleted.

        Args:
          name: The name that the value was saved under.

        Returns:
          The source, array or dict of arrays that was saved, memory-mapped and read-only.
        """
        path = self._path(name)
        try:
            store = open_store(path)
        except (FileNotFoundError, NotADirectoryError):
            raise self._missing(name) from None
        if store.meta.get("kind") == "source":
            return storage.from_store(store, str(path))
        return store.arrays["values"] if store.meta.get("kind") == "array" else store.arrays

    def list(self) -> builtins.list[str]:
        """Lists what is on the shelf.

        Returns:
          The names of the finished saves, sorted.
        """
        paths = self._folder.iterdir() if self._folder.is_dir() else ()
        named = (path for path in paths if _NAME.fullmatch(path.name) and not path.is_symlink())
        return sorted(path.name for path in named if os.path.isfile(path / MANIFEST))

    def delete(self, name: str) -> None:
        """Removes a save, finished or not. It refuses a folder that holds any other files.

        Args:
          name: The name that the value was saved under.

        Returns:
          None.
        """
        path = self._path(name)
        _refuse_foreign(path)
        if not path.exists() or not any(map(manifest.is_ours, os.listdir(path))):
            raise self._missing(name)
        with array_writer.locked(path):
            _refuse_foreign(path)
            array_writer.remove(path)

    def _path(self, name: str) -> Path:
        if not isinstance(name, str):
            raise TypeError(f"A name must be a string such as 'shadow-3', found {name!r}.")
        if not _NAME.fullmatch(name) or len(name.encode()) > MAX_NAME_BYTES:
            raise DataError(
                f"{name!r} cannot be a name in {self._folder}. Start with a letter or a digit, "
                f"and use up to {MAX_NAME_BYTES} bytes of letters, digits, spaces and _.,+=@-"
            )
        path = self._folder / name
        inside = filter(manifest.is_ours, os.listdir(path)) if path.is_dir() else ()
        for entry in (path, *(path / file for file in inside)):
            if entry.is_symlink():
                raise DataError(
                    f"{entry} is a symbolic link, which could lead out of the shelf, so it is "
                    "left alone. Choose another name."
                )
        return path

    def _missing(self, name: str) -> MissingFileError:
        names = self.list()
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        return MissingFileError(
            f"{self._folder} has nothing saved as {name!r}. It has {names[:20]}{more}."
        )


def _refuse_foreign(path: Path) -> None:
    array_writer.refuse_foreign(path)
    try:
        manifest.read(path / MANIFEST)
    except FileNotFoundError:
        return
    except manifest.DamagedError:
        # Beside data files it is a damaged save. Alone, it only has the manifest's name.
        if not any(map(manifest.DATA_FILE.fullmatch, os.listdir(path))):
            raise DataError(
                f"{path} holds a {MANIFEST} that jaxdata did not write, so it is left alone. "
                "Choose another name."
            ) from None


def _plain(path: Path, key: Any, values: Any) -> np.ndarray:
    def refuse(found: str, fix: str) -> DataError:
        return DataError(f"{path}: {key!r} {found}. {fix}.")

    if not isinstance(key, str):
        raise refuse("is not a string", "Name each array with one")
    if isinstance(values, Source) or (
        isinstance(values, list | tuple) and any(isinstance(v, Source) for v in values)
    ):
        raise refuse("holds a source", "Save each source under a name of its own")
    if np.ma.isMaskedArray(values):
        raise refuse("is a masked array", "Save its .data and .mask in a dict")
    try:
        array = np.asarray(values)
    except ValueError:
        raise refuse("has rows of different shapes", "Save them in a dict") from None
    if not manifest.storable(array.dtype):
        raise refuse(
            f"has dtype {array.dtype}, which cannot be stored",
            "Convert it to booleans, integers or floats",
        )
    return array
