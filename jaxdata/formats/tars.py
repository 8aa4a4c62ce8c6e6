"""Reads tar files as streams. No member is ever written under its own name."""

import gzip
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from jaxdata.errors import DataError
from jaxdata.formats.damage import reported
from jaxdata.io.tree import Node
from jaxdata.io.zip_tree import MAX_MEMBER_BYTES, MAX_RATIO

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_HEADER_BYTES = 1 << 20
_FAULTS = (tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)


class TarMember(NamedTuple):
    """A file in an archive, which can be read until the next one is reached.

    `offset` is where its bytes lie in the outermost file, or None if they are compressed.
    """

    archive: object
    name: str
    size: int
    offset: int | None
    tar: Any
    info: tarfile.TarInfo

    @property
    def file(self) -> IO[bytes]:
        """The member, opened for reading and seeking."""
        return self.tar.extractfile(self.info)

    def read(self) -> bytes:
        """All of the member's bytes."""
        with reported(self.archive, *_FAULTS):
            return self.file.read()


def is_tar(path: Node) -> bool:
    """Whether `path` is named like a tar file or starts like a plain one."""
    named = path.name.lower().endswith(SUFFIXES)
    return path.is_file() and (named or path.head()[257:262] == b"ustar")


def is_compressed(head: bytes) -> bool:
    """Whether a tar file that starts with these bytes is compressed."""
    return head.startswith((b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x5d\0\0\x80"))


def members(file: Node) -> Iterator[TarMember]:
    """Yields each regular file of an archive."""
    with file.open() as opened:
        yield from _members(file, opened, file.size, 0)


def members_within(name: object, tar: TarMember) -> Iterator[TarMember]:
    """Yields each regular file of an archive that is itself a member."""
    return _members(name, tar.file, tar.size, tar.offset)


def _members(name: object, file: IO[bytes], size: int, start: int | None) -> Iterator[TarMember]:
    budget = MAX_MEMBER_BYTES + MAX_RATIO * size
    with (
        reported(name, *_FAULTS, RecursionError),
        tarfile.open(fileobj=file, tarinfo=_StrictInfo) as tar,
    ):
        start = start if tar.fileobj is file else None
        while info := tar.next():
            # Otherwise `tarfile` keeps every header in memory.
            tar.members.clear()  # type: ignore[attr-defined]
            budget -= info.size + tarfile.BLOCKSIZE
            if info.size > MAX_MEMBER_BYTES or budget < 0:
                raise DataError(
                    f"{name}: member {info.name!r} of {info.size:,} bytes passes the limit of "
                    f"{MAX_MEMBER_BYTES:,} a member, or {MAX_RATIO} times the archive's size in "
                    "all. Unpack the archive yourself if it is sound."
                )
            if info.isreg():
                offset = None if start is None or info.issparse() else start + info.offset_data
                yield TarMember(name, info.name, info.size, offset, tar, info)
        # Reading on to the end of the file makes gzip verify its checksum.
        tar.fileobj.read(MAX_HEADER_BYTES)


class _StrictInfo(tarfile.TarInfo):
    """Refuses huge headers, and damaged ones, which `tarfile` would take for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        """`tarfile` calls this for each header before it reads on, and lets subclasses step in."""
        if self.size < 0 or (not self.isreg() and self.size > MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header of {self.size} bytes at byte {self.offset}")
        return super()._proc_member(tar)  # type: ignore[misc]
