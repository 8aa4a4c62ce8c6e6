"""First looks at a path, for telling formats apart."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxdata.errors import MissingFileError
from jaxdata.io import data_files


def existing(path: Path) -> Path:
    """Returns `path` if there is something there."""
    if not path.exists():
        raise MissingFileError(
            f"{path} does not exist. Give a file, folder, glob or URL, 'tfds:NAME' or 'sample'."
        )
    return path


def head(path: Path) -> bytes:
    """The first 512 bytes of a file; nothing for a folder."""
    if not path.is_file():
        return b""
    file = data_files.of(path)
    return file.read(0, min(file.size, 512))


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave among the user's."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM


def visible(folder: Path) -> list[Path]:
    """The sorted entries of a folder that are not hidden; nothing for a file."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / name for name in names if not is_hidden(name)]


def title(paths: Sequence[Path]) -> str:
    """A name for the files of one source."""
    return data_files.location_of(paths[0]) + (
        f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    )


_SYSTEM = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"),
    *("$recycle.bin", "system volume information"),
}
