"""The files and folders that a load reads, wherever they lie.

A format is given `Node`s. It asks them for what it needs, such as a range of bytes, an array or a
real path, and never learns whether they are on a disk or in a bucket. This module has the local
kind of node, and `io/remote.py` has the other.
"""

import contextlib
import fnmatch
import functools
import glob
import hashlib
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol, Self, TypeVar

import numpy as np

from jaxdata.errors import MissingFileError
from jaxdata.io import disk
from jaxdata.io.byte_stores import HASHED_BYTES, DataFile, JoinedFiles, LocalFile, MappedFile
from jaxdata.io.fetched import FetchedBytes

HEAD_BYTES = 512
# These kinds of mount may never change a folder's times, as gcsfuse does not.
_UNTIMED = re.compile(r"fuse|virtiofs|9p|cifs|smb")
_T = TypeVar("_T")


class Child(Protocol):
    """What `Node.scan` tells of one thing in a folder. `os.DirEntry` has this form."""

    @property
    def name(self) -> str: ...
    def is_file(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def is_symlink(self) -> bool: ...


class Tree:
    """All the files that one load can reach. This class reaches those of the local disk.

    Attributes:
        storage_options: The settings with which URLs are reached.
        pins: What the load saw of data that can move on, such as a commit. A load that is
            unpickled starts with the pins of the first one.
        entries: The cache entries that were made from its files.
    """

    def __init__(self) -> None:
        self.storage_options: dict[str, Any] = {}
        self.pins: dict[str, Any] = {}
        self.entries: set[Path] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tree, ()

    def at(self, location: str | os.PathLike[str]) -> "Node":
        """The node of a path or a URL. There need not be anything there."""
        return Node(self, str(Path(os.path.expanduser(location))))

    def named(self, node: "Node") -> "Node":
        """Returns a node that the user has named as data, after checking that it is there."""
        if not node.exists():
            raise MissingFileError(
                f"{node} does not exist. Give a file, folder, glob or URL, 'tfds:NAME' or 'sample'."
            )
        return node

    def pinned(self, key: str, compute: Callable[[], _T]) -> _T:
        """The value that `compute` gave in this load, or in the one that was pickled."""
        return self.pins[key] if key in self.pins else self.pins.setdefault(key, compute())

    def each(self, call: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
        """Calls a function on every item, several at a time if they may wait for a server."""
        return [call(item) for item in items]

    def will_read(self, files: Iterable["Node"]) -> None:
        """Announces files that are about to be read, so that any downloads run together."""

    def local_paths(self, nodes: Sequence["Node"]) -> list[Path]:
        """Real paths that have the nodes' content. Remote ones are downloaded together."""
        return [node.local() for node in nodes]

    def joined(self, files: Sequence["Node"]) -> JoinedFiles | FetchedBytes:
        """The byte store of some files, laid end to end as `starts_of` places them."""
        self.will_read(files)
        found = [node.file for node in files]
        local = [file for file in found if isinstance(file, LocalFile)]
        return JoinedFiles(local) if len(local) == len(found) else FetchedBytes(found)

    def identity(self, files: Sequence["Node"]) -> list[object]:
        """A cache key that changes whenever any of the files does."""
        is_small = sum(node.size for node in files) <= HASHED_BYTES
        return [node.key(is_small) for node in files]

    def is_costly(self, files: Sequence["Node"]) -> bool:
        """Whether reading all of some files would be a long transfer, of which nothing is kept."""
        return False

    def require_room(self, name: object, size: int, verb: str = "unpacks to") -> None:
        """Refuses, before any is written, more bytes than the disk or `cache_bytes` allow."""
        disk.require_disk(name, size, verb)

    @functools.cached_property
    def _untimed_devices(self) -> set[int]:
        mounts = Path("/proc/self/mountinfo")
        lines = mounts.read_text(errors="replace").splitlines() if mounts.exists() else ()
        numbers = (x.split()[2] for x in lines if _UNTIMED.match(x.partition(" - ")[2]))
        return {os.makedev(*map(int, number.split(":"))) for number in numbers}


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

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.tree, os.path.abspath(self.path))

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
    def url(self) -> str:
        """Where to write to this place: its path, or its URL with any secrets."""
        return self.path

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

    def is_same(self, other: "Node") -> bool:
        """Whether two nodes that exist are one file or folder, however each is spelled."""
        return type(other) is type(self) and os.path.samefile(self.path, other.path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def scan(self) -> Iterable[Child]:
        """What a folder holds, in any order. A large one is listed only as far as needed."""
        with os.scandir(self.path) as children:
            yield from children

    def iterdir(self) -> list[Self]:
        """What a folder holds, sorted by name."""
        return [self / name for name in sorted(child.name for child in self.scan())]

    def glob(self, pattern: str) -> list[Self]:
        """What matches a pattern below this folder, as in `glob.glob`, and in order of name.

        Brackets and question marks are taken literally wherever real names have them.
        """
        found, steps = [self], re.sub(r"(?<![^/])\*\*$", "**/*", pattern).split("/")
        for step in steps:
            if step == "**":
                found = [inner for folder in found for inner in folder._with_folders_below()]
            elif not glob.has_magic(step):
                found = [folder / step for folder in found]
            else:
                listed = self.tree.each(lambda x, step=step: (x, x._names(step[0] == ".")), found)  # type: ignore[misc]
                for reading in (
                    glob.escape(step).replace("[*]", "*"),
                    step.replace("[", "[[]"),
                    step,
                ):
                    if found := [
                        x / n for x, names in listed for n in fnmatch.filter(names, reading)
                    ]:
                        break
        return found if glob.has_magic(steps[-1]) else [node for node in found if node.exists()]

    def _names(self, with_hidden: bool = False) -> list[str]:
        """The sorted names in a folder. A file has none, and nor has a folder that is closed."""
        with contextlib.suppress(PermissionError):
            names = (child.name for child in self.scan()) if self.is_dir() else ()
            return sorted(name for name in names if with_hidden or name[0] != ".")
        return []

    def _with_folders_below(self) -> Iterator[Self]:
        """This folder, and all below it. Links are followed, unless they lead in a circle."""
        above = (folder.resolve() for folder in self.parents)
        if self.is_dir() and not (self.is_symlink() and self.resolve() in above):
            yield self
            for name in self._names():
                yield from (self / name)._with_folders_below()

    def stamp(self) -> list[int] | None:
        """Numbers that change when a file does, or what a folder holds; None if there are none."""
        status = os.stat(self.path)
        if status.st_dev in self.tree._untimed_devices and self.is_dir():
            return None
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]

    @functools.cached_property
    def file(self) -> DataFile:
        """This version of the file, in a form that pickles and outlives the load."""
        return LocalFile.at(self.path)

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def version(self) -> str:
        """Text that changes when a file does. A local folder's has the times of its last change."""
        return self.file.version

    def key(self, is_small: bool) -> object:
        """A file's part of a cache key. A small one is known by its bytes, so copies share it."""
        if not is_small:
            return [str(self.resolve()), self.size, self.version]
        return self._hashed("sha256")

    def md5(self) -> str | None:
        """The file's MD5 in hex, or None where that would mean reading it from a server."""
        return self._hashed("md5")

    def _hashed(self, algorithm: str) -> str:
        with self.open() as file:
            return hashlib.file_digest(file, algorithm).hexdigest()  # type: ignore[call-overload]

    def open(self) -> IO[bytes]:
        """Opens the file for buffered reading and seeking."""
        return self.file.open()

    def read(self, start: int, stop: int) -> bytes:
        """Reads exactly the bytes from `start` to `stop`."""
        return self.file.read(start, stop)

    def head(self) -> bytes:
        """The first 512 bytes of a file, for telling formats apart; nothing for a folder."""
        return self.read(0, min(self.size, HEAD_BYTES)) if self.is_file() else b""

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def parsed(self, parse: Callable[["Node"], _T]) -> _T:
        """Calls a function that reads the file and checks it. A bad transfer is made again."""
        return parse(self)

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
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self._mapped.bytes_from(offset)[:size].view(dtype).reshape(shape)

    @functools.cached_property
    def _mapped(self) -> MappedFile:
        return MappedFile(self.local())

    def checked_array(
        self,
        shape: Sequence[int],
        dtype: Any,
        crc32: int,
        *,
        row_bytes: float | None,
        check: bool,
        grows: bool,
    ) -> Any:
        """`array` for one that starts the file and has a known checksum, or None if it is damaged.

        Without `check`, the file is not read to find that out. A file that `grows` may be added to.
        """
        size, path = math.prod(shape) * np.dtype(dtype).itemsize, self.local()
        file = MappedFile(path, checksum=crc32, up_to=size if grows else None)
        if file.size < size or (check and disk.checksum(path, size) != crc32):
            return None
        file.crcs[0, size] = crc32
        return file.bytes_from(0)[:size].view(dtype).reshape(shape)

    def local(self, names: Iterable[str] | None = None) -> Path:
        """A real path with this node's content. Of a folder, only the files `names` need be there.

        It is for libraries that take nothing else, and for loose images. With no names at all,
        nothing is fetched, and the path only tells where the content would be.
        """
        return Path(self.path)

    def preview(self) -> Path:
        """`local` for a first look. In a load that streams, only small files need be there."""
        return self.local()


def title_of(nodes: Sequence[object]) -> str:
    """A name for the files of one source."""
    return str(nodes[0]) + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")


def natural(name: object) -> list[Any]:
    """A sort key that puts part-2 before part-10."""
    parts = re.split(r"([0-9]+)", str(name))
    return [[int(part) if place % 2 else part for place, part in enumerate(parts)], str(name)]
