"""First looks at a path, for telling formats apart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdata.errors import MissingFileError
from jaxdata.io import data_files
from jaxdata.io.tree import Node


def existing(path: Any) -> Any:
    """Returns `path` if there is something there."""
    if not path.exists():
        raise MissingFileError(
            f"{path} does not exist. Give a file, folder, glob or URL, 'tfds:NAME' or 'sample'."
        )
    return path


def head(path: Any) -> bytes:
    """The first 512 bytes of a file; nothing for a folder."""
    return Node.of(path).head()


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave among the user's."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM


def visible(folder: Any) -> list[Any]:
    """The sorted entries of a folder that are not hidden; nothing for a file."""
    names = sorted(x.name for x in Node.of(folder).scan()) if folder.is_dir() else []
    return [folder / name for name in names if not is_hidden(name)]


def title(paths: Sequence[Any]) -> str:
    """A name for the files of one source."""
    return data_files.location_of(Path(str(paths[0]))) + (
        f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    )


_SYSTEM = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"),
    *("$recycle.bin", "system volume information"),
}
