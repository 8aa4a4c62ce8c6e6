"""Tells the user's files from those that systems and tools leave among them."""

from jaxdata.io.tree import Node

_SYSTEM = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"),
    *("$recycle.bin", "system volume information"),
}


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that no load should look at."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM


def visible(folder: Node) -> list[Node]:
    """The sorted entries of a folder that are not hidden; nothing for a file."""
    return [x for x in folder.iterdir() if not is_hidden(x.name)] if folder.is_dir() else []
