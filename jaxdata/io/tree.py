"""The files and folders that a load reads, wherever they lie.

A format is given `Node`s. It asks them for what it needs, such as a range of bytes, an array or a
real path, and never learns whether they are on a disk or in a bucket. This module has the local
kind of node, and `io/remote.py` has the other.
"""

import fnmatch
import functools
import glob
import hashlib
import math
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol, Self, TypeVar

import numpy as np

from jaxdata.io import data_files
from jaxdata.io.byte_stores import HASHED_BYTES, MappedFile
from jaxdata.io.data_files import DataFile, LocalFile
from jaxdata.io.fetched import FetchedBytes, remote_array
from jaxdata.io.joined import JoinedFiles
from jaxdata.io.joined import joined as _joined

_T = TypeVar("_T")


class Child(Protocol):
    """What `Node.scan` tells of one thing in a folder. `os.DirEntry` has this form."""

    @property
    def name(self) -> str: ...
    def is_file(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def is_symlink(self) -> bool: ...


class Tree:
    """All the files that one load can reach, and the settings with which it reaches them."""

    @property
    def storage_options(self) -> dict[str, Any]:
        from jaxdata.io import remote

        return remote.options()

    def at(self, location: str | os.PathLike[str]) -> "Node":
        """The node of a path or a URL. There need not be anything there."""
        text = os.path.expanduser(location)
        if "://" in text:
            from jaxdata.io import remote

            text = str(data_files.folder_at(text) or remote.stage([text])[0])
        return Node(self, str(Path(text)))

    def each(self, call: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
        """Calls a function on every item, several at a time if they may wait for a server."""
        return data_files.each(call, items)

    def will_read(self, files: Iterable["Node"]) -> None:
        """Announces files that are about to be read, so that any downloads run together."""

    def local_paths(self, nodes: Sequence["Node"]) -> list[Path]:
        """Real paths that have the nodes' content. Remote ones are downloaded together."""
        return [Path(node.path) for node in nodes]

    def joined(self, files: Sequence["Node"]) -> JoinedFiles | FetchedBytes:
        """The byte store of some files, laid end to end as `starts_of` places them."""
        return _joined([node.file for node in files])

    def identity(self, files: Sequence["Node"]) -> list[object]:
        """A cache key that changes whenever any of the files does."""
        if sum(node.size for node in files) > HASHED_BYTES:
            return [[str(node.resolve()), node.size, node.version] for node in files]
        return [node.content_key() for node in files]

    def warn_if_streamed(self, files: Sequence["Node"], message: str) -> None:
        """Logs a warning about the cost of reading all of some files, if they are not kept."""

    def require_room(self, name: object, size: int, verb: str = "unpacks to") -> None:
        """Refuses, before any is written, more bytes than the disk or `cache_bytes` allow."""
        from jaxdata.store import cache

        cache.require_room(str(name), size, verb)


@functools.total_ordering
class Node:
    """A file or folder of a tree, with the part of `pathlib.Path` that formats use.

    `str(node)` is its path, or its URL without secrets. A node belongs to one load: what a column
    keeps is `node.file`, `node.array(...)` or `tree.joined(...)`, all of which pickle.

    Attributes:
        tree: The tree that it belongs to.
        pattern: The glob that matched it, if the user did not choose it by its name.
    """

    pattern: str | None = None

    def __init__(self, tree: Tree, path: str) -> None:
        self.tree, self.path = tree, path

    @staticmethod
    def of(location: "Node | str | os.PathLike[str]") -> "Node":
        """A node as it is, or the node of a path in a tree of its own."""
        return location if isinstance(location, Node) else Tree().at(location)

    def _at(self, path: str) -> Self:
        return type(self)(self.tree, path)

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"Node({str(self)!r})"

    def __hash__(self) -> int:
        return hash(self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and str(self) == str(other)

    def __lt__(self, other: "Node") -> bool:
        return str(self).split("/") < str(other).split("/")

    def __truediv__(self, name: str) -> Self:
        if name in ("", "."):
            return self
        return self._at(posixpath.join("" if self.path == "." else self.path, name).rstrip("/"))

    @property
    def name(self) -> str:
        return "" if self.path == "." else self.path.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> Self:
        return self._at(posixpath.dirname(self.path) or ".")

    @property
    def parents(self) -> list[Self]:
        """The folders above this node, nearest first."""
        return [] if (parent := self.parent) == self else [parent, *parent.parents]

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def is_relative_to(self, folder: "Node") -> bool:
        return self == folder or folder in self.parents

    def relative_to(self, folder: "Node") -> Path:
        """The steps from a folder down to this node."""
        return Path(self.path).relative_to(folder.path)

    def absolute(self) -> Self:
        return self._at(os.path.abspath(self.path))

    def resolve(self) -> Self:
        return self._at(os.path.realpath(self.path))

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def scan(self) -> Sequence[Child]:
        """What a folder holds, in any order. This is the cheap way to list a large one."""
        with os.scandir(self.path) as children:
            return list(children)

    def iterdir(self) -> list[Self]:
        """What a folder holds, sorted by name."""
        return [self / name for name in sorted(child.name for child in self.scan())]

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yields what matches a pattern below this folder, in order. `**` is any folders."""
        step, _, rest = pattern.partition("/")
        if not step:
            yield from [self] if self.exists() else []
        elif not glob.has_magic(step):
            yield from (self / step).glob(rest)
        elif self.is_dir():
            yield from self.glob(rest) if step == "**" else []
            for child in sorted(self.scan(), key=lambda child: child.name):
                if step == "**" and child.is_dir() and not child.is_symlink():
                    yield from (self / child.name).glob(pattern)
                elif step != "**" and fnmatch.fnmatchcase(child.name, step):
                    yield from (self / child.name).glob(rest)

    @functools.cached_property
    def file(self) -> DataFile:
        """This version of the file, in a form that pickles and outlives the load."""
        return data_files.of(Path(self.path))

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def version(self) -> str:
        """Text that changes when a file does. A local folder's has the times of its last change."""
        return self.file.version

    def content_key(self) -> object:
        """A cache key for a file that is small enough to read: the same for copies of it."""
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]

    def md5(self) -> str | None:
        """The file's MD5 in hex, or None where that would mean reading it from a server."""
        with self.open() as file:
            return hashlib.file_digest(file, "md5").hexdigest()  # type: ignore[arg-type]

    def open(self) -> IO[bytes]:
        """Opens the file for buffered reading and seeking."""
        return self.file.open()

    def read(self, start: int, stop: int) -> bytes:
        """Reads exactly the bytes from `start` to `stop`."""
        return self.file.read(start, stop)

    def head(self) -> bytes:
        """The first 512 bytes of a file, for telling formats apart; nothing for a folder."""
        return self.read(0, min(self.size, 512)) if self.is_file() else b""

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def array(
        self, offset: int, shape: Sequence[int], dtype: Any, row_bytes: float | None = None
    ) -> Any:
        """The C-ordered array that starts at `offset`: a NumPy array, or a `FetchedArray`.

        Args:
            offset: Where its first value lies. The caller has checked that the file is long enough.
            shape: Its shape.
            dtype: Its dtype.
            row_bytes: How much is read at a time, or None if all of it is needed at once. Rows that
                are wide enough stay on the server, in a load that streams.
        """
        if not isinstance(self.file, LocalFile):
            return remote_array(self.file, offset, shape, np.dtype(dtype), row_bytes)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self._mapped.bytes_from(offset)[:size].view(dtype).reshape(shape)

    @functools.cached_property
    def _mapped(self) -> MappedFile:
        return MappedFile(self.local())

    def local(self, names: Iterable[str] | None = None) -> Path:
        """A real path with this node's content. Of a folder, only the files `names` need be there.

        It is for libraries that take nothing else, and for loose images.
        """
        return Path(self.path)
