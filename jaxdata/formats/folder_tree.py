"""A tree of image files as the names in its folders show it, without the hidden ones."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from jaxdata.codecs import images
from jaxdata.errors import DataError
from jaxdata.io.tree import Node
from jaxdata.io.zip_tree import MAX_DEPTH, ZipNode

_SYSTEM = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"),
    *("$recycle.bin", "system volume information"),
}

Children = tuple[list[str], list[str]]
"""The sorted names of a folder's subfolders and of its files, without the hidden ones."""


@dataclasses.dataclass
class Folder:
    """One folder of a tree. It is listed only when it is asked about, and then only once.

    Attributes:
      node: The folder itself.
      path: Its absolute path or its URL.
      entries: Lists any folder of the tree.
      suffixes: The extensions of the files that count as images.
      hidden: A file is treated as if it were not there if one of these takes its absolute path.
    """

    node: Node
    path: str
    entries: Callable[[Node], Children]
    suffixes: tuple[str, ...]
    hidden: tuple[Callable[[str], Any], ...] = ()

    @classmethod
    def of(
        cls, node: Node, suffixes: tuple[str, ...] = images.SUFFIXES, hidden: Collection[Node] = ()
    ) -> "Folder":
        """Returns the tree below a folder, without the files `hidden`."""
        top = cls(node, str(node.absolute()), functools.cache(_entries), suffixes)
        return top.without([{str(x.absolute()) for x in hidden}.__contains__] if hidden else [])

    def at(self, node: Node) -> "Folder":
        """Returns another folder of the same tree."""
        return Folder(node, str(node.absolute()), self.entries, self.suffixes, self.hidden)

    def without(self, tests: Iterable[Callable[[str], Any]]) -> "Folder":
        """Returns this folder as it would be if it hid the files that pass one of `tests` too."""
        return dataclasses.replace(self, hidden=self.hidden + x) if (x := tuple(tests)) else self

    def file(self, path: str) -> Node:
        """Returns the file below this folder that has an absolute `path`."""
        return self.node / path.removeprefix(self.path).lstrip("/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_zipped(self) -> bool:
        """Whether the folder is a zip, or is within one."""
        return isinstance(self.node, ZipNode)

    @functools.cached_property
    def folders(self) -> dict[str, "Folder"]:
        """The subfolders by name, but for those of which everything is hidden."""
        start, same = self.path.rstrip("/"), (self.entries, self.suffixes, self.hidden)
        inner = {x: Folder(self.node / x, f"{start}/{x}", *same) for x in self._names[0]}
        return {name: x for name, x in inner.items() if not (self.hidden and x._is_hidden())}

    @functools.cached_property
    def _names(self) -> Children:
        return self.entries(self.node)

    def _is_hidden(self) -> bool:
        return any(self._names) and not (self.files or self.folders)

    @functools.cached_property
    def files(self) -> list[str]:
        """The names of all the files directly in the folder."""
        names = self._names[1]
        for hides in self.hidden:
            names = [name for name in names if not hides(f"{self.path}/{name}")]
        return names

    @functools.cached_property
    def images(self) -> list[str]:
        """The names of the images directly in the folder."""
        return [name for name in self.files if name.lower().endswith(self.suffixes)]

    @functools.cached_property
    def holds_images(self) -> bool:
        """Whether the folder can be read, and has an image in it or below it."""
        try:
            return bool(self.images) or any(x.holds_images for x in self.folders.values())
        except (PermissionError, FileNotFoundError, NotADirectoryError) as error:
            if isinstance(error, DataError):  # A server that fails says nothing about the folder.
                raise
            return False

    @functools.cached_property
    def filled(self) -> dict[str, "Folder"]:
        """The subfolders that hold images."""
        return {name: folder for name, folder in self.folders.items() if folder.holds_images}

    def walk(self) -> Iterator["Folder"]:
        """Yields this folder and all those below it."""
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def paths(self) -> list[str]:
        """Returns the paths of all the images, counted from this folder and sorted."""
        below = [f"{name}/{path}" for name, x in self.folders.items() for path in x.paths()]
        return sorted(self.images + below) if below else self.images


def _entries(node: Node) -> Children:
    if node.is_symlink() and node.resolve() in (x.resolve() for x in node.absolute().parents):
        raise DataError(f"{node} links back to a folder above it. Remove the link.")
    if str(node).count("/") > 4 * MAX_DEPTH:
        raise DataError(f"{node} is over {4 * MAX_DEPTH} folders deep. Flatten the folders.")
    folders, files = list[str](), list[str]()
    for child in node.scan():
        if not is_hidden(name := child.name):
            (folders if child.is_dir() else files).append(name)
    return sorted(folders), sorted(files)


def entries_near(node: Node) -> Children:
    """Lists a folder outside the one that is loaded. One that cannot be listed seems empty."""
    with contextlib.suppress(OSError, DataError):
        return _entries(node)
    return [], []


def is_folder(node: Node) -> bool:
    """Returns whether there is a folder at a place that may be out of reach."""
    with contextlib.suppress(OSError, DataError):
        return node.is_dir()
    return False


def has_images_below(folder: Node) -> bool:
    """Returns whether there is an image in a subfolder."""
    return any(x.holds_images for x in Folder.of(folder).folders.values())


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that no load should look at."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM


def visible(folder: Node) -> list[Node]:
    """The sorted entries of a folder that are not hidden; nothing for a file."""
    return [x for x in folder.iterdir() if not is_hidden(x.name)] if folder.is_dir() else []
