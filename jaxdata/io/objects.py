"""`RemoteObject`: one version of an object on a server, which reads like a file."""

import dataclasses
import io
from collections.abc import Sequence
from typing import IO, Any

from jaxdata.errors import DataError
from jaxdata.io.clients import Client, RemoteFile
from jaxdata.io.disk import digest
from jaxdata.io.requests import Request, Requests
from jaxdata.io.row_cache import RowCache

LONGEST_REQUEST = 4 << 20
_FIRST_BLOCK = 4 << 10
_BLOCKS_AHEAD = 4


@dataclasses.dataclass(eq=False)
class RemoteObject:
    """The `DataFile` of the object at `path`. Its streamed rows are kept in `rows`.

    Nothing is cached here, so reading a range again fetches it again. `failure` is the last error
    of a file from `open`, which a parser may have taken for damage.
    """

    client: Client = dataclasses.field(repr=False)
    path: str
    listed: RemoteFile
    rows: RowCache | None = None

    def __post_init__(self) -> None:
        self.name = self.client.url_of(self.path)
        if self.listed.size is None:
            raise DataError(
                f"{self.name} cannot be read by range: its server does not tell its size, as with "
                "'Content-Encoding: gzip'. Store it uncompressed, or load it without cache_bytes."
            )
        self.size: int = self.listed.size
        self.version = self.listed.md5 or self.listed.tag or self.listed.version
        self.identity = digest(self.client.key_of(self.path), self.listed.version)
        self.failure: DataError | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteObject, (self.client, self.path, self.listed)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_ReadAheadFile(self))

    def read(self, start: int, stop: int) -> bytes:
        with Requests() as requests:
            requests.add(pieces := self.requests_for(start, stop))
            return b"".join(piece.result() for piece in pieces)

    def requests_for(self, start: int, stop: int) -> Sequence[Request]:
        """Cuts a range into requests that can run at once."""
        starts = range(start, stop, LONGEST_REQUEST)
        return [Request(self, at, min(at + LONGEST_REQUEST, stop)) for at in starts]


class _ReadAheadFile(io.RawIOBase):
    """Reads little after a seek, and ever further ahead while reading goes on in order."""

    def __init__(self, file: RemoteObject) -> None:
        self.name, self._file, self._position = file.name, file, 0
        self._requests, self._blocks, self._length = Requests(), list[Request](), _FIRST_BLOCK

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError(f"Cannot seek to {position} in {self.name}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        block = self._block_at(self._position)
        try:
            data = block.result()[self._position - block.start :][: len(buffer)]
        except DataError as error:
            self._file.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._requests.close()
        super().close()

    def _block_at(self, position: int) -> Request:
        blocks = self._blocks
        if not blocks or not blocks[0].start <= position <= blocks[-1].stop + self._length:
            blocks[:], self._length = [], _FIRST_BLOCK
        elif position >= blocks[0].stop:
            self._length = min(4 * self._length, LONGEST_REQUEST)
        blocks[:] = [block for block in blocks if block.stop > position]
        while len(blocks) < (_BLOCKS_AHEAD if self._length == LONGEST_REQUEST else 1):
            if (start := blocks[-1].stop if blocks else position) >= self._file.size:
                break
            blocks.append(Request(self._file, start, min(start + self._length, self._file.size)))
            self._requests.add(blocks[-1:])
        return blocks[0]
