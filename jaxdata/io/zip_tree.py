"""A zip as a tree of nodes, so that the code which reads folders reads zips too."""

import contextlib
import functools
import lzma
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from jaxdata.errors import DataError
from jaxdata.io.tree import Node

MAX_DEPTH = 32
# Beyond its first MAX_MEMBER_BYTES, a zip or a tar may unpack to MAX_RATIO times its size.
MAX_MEMBER_BYTES, MAX_RATIO = 1 << 30, 100
# RuntimeError is for an encrypted member, or a method of compression that Python lacks.
ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)


def root(file: Node) -> "ZipNode":
    """Opens a zip, and returns its top folder. The zip stays open while a member is in use."""
    return ZipNode(_Archive(file), "")


def plain(name: str) -> str:
    """Returns a member's path as it would be unpacked. Old Windows tools wrote backslashes."""
    return "/".join(x for x in name.replace("\\", "/").split("/") if x not in ("", ".", ".."))


class _Archive:
    """An open zip, with its files and the names in its folders by their plain paths."""

    def __init__(self, node: Node) -> None:
        self.node, self.stream = node, node.open()
        weakref.finalize(self, self.stream.close)
        with self.explained():
            self.zip = zipfile.ZipFile(self.stream)
        # Python reads no more of a member than its header declares.
        total = sum(info.file_size for info in self.zip.infolist())
        if total > MAX_MEMBER_BYTES + MAX_RATIO * node.size:
            raise DataError(
                f"{node} would unpack to {total:,} bytes, which passes the limit of {MAX_RATIO} "
                "times the archive's size in all. Unpack the archive yourself if it is sound."
            )
        infos = (x for x in self.zip.infolist() if not x.filename.endswith(("/", "\\")))
        self.files = {plain(info.filename): info for info in infos}
        self.folders: dict[str, list[str]] = {"": []}
        for path in self.files:
            if path.count("/") > MAX_DEPTH:
                raise DataError(f"{node}: {path!r:.200} is over {MAX_DEPTH} folders deep.")
            while path:
                path, _, name = path.rpartition("/")
                self.folders.setdefault(path, []).append(name)
                if len(self.folders[path]) > 1:  # The folders above have been entered before.
                    break

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the errors of a zip that cannot be read into a `DataError`."""
        try:
            yield
        except ZIP_FAULTS as error:
            raise DataError(
                f"{self.node} is a zip that is cut off, damaged or encrypted ({error}). Fetch it "
                "again, or unpack it and load the folder."
            ) from None


class ZipNode(Node):
    """A file or folder in a zip. Its path starts with the zip's, and `inner` is the rest."""

    def __init__(self, archive: _Archive, inner: str, top: Node | None = None) -> None:
        self.archive, self.inner, self._top = archive, inner, top or archive.node
        self.tree, self.path = self._top.tree, f"{self._top}/{inner}".rstrip("/")

    def __truediv__(self, name: str) -> Any:
        return ZipNode(self.archive, plain(f"{self.inner}/{name}"), self._top)

    @property
    def parent(self) -> Any:
        inner = self.inner.rpartition("/")[0]
        return ZipNode(self.archive, inner, self._top) if self.inner else self._top.parent

    def absolute(self) -> Any:
        return ZipNode(self.archive, self.inner, self._top.absolute())

    resolve = absolute

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return self.inner in self.archive.files

    def is_dir(self) -> bool:
        return self.inner in self.archive.folders

    def is_symlink(self) -> bool:
        return False

    def scan(self) -> list["ZipNode"]:
        return [self / name for name in self.archive.folders.get(self.inner, ())]

    @functools.cached_property
    def info(self) -> zipfile.ZipInfo:
        """What the zip's directory says of this file."""
        return self.archive.files[self.inner]

    @property
    def size(self) -> int:
        return self.info.file_size

    @property
    def version(self) -> str:
        return f"{self.info.CRC:08x}"

    def open(self) -> IO[bytes]:
        with self.archive.explained():
            if not 0 <= self.info.header_offset < self.archive.node.size:
                raise zipfile.BadZipFile(f"{self.inner!r} lies outside the file")
            return self.archive.zip.open(self.info)

    def read(self, start: int, stop: int) -> bytes:
        with self.archive.explained(), self.open() as file:
            return file.read(stop)[start:]

    def read_bytes(self) -> bytes:
        return self.read(0, self.size + 1)  # With a size, a member is not inflated beyond it.

    def placed(self) -> tuple[bytes, int | None]:
        """Returns the file's bytes, and where they start in the zip unless they are compressed."""
        with self.archive.explained(), self.open() as file:
            # Opening reads up to the data.
            start, data = self.archive.stream.tell(), file.read(self.size + 1)
        return data, start if self.info.compress_type == zipfile.ZIP_STORED else None
