"""`RemoteObject`: one version of an object on a server, which reads like a file."""

import dataclasses
import io
import re
from collections.abc import Sequence
from typing import IO, Any

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import urls
from jaxdata.io.clients import Place
from jaxdata.io.remote_files import ChangedError, RemoteFile, UnreachableError
from jaxdata.io.requests import Request, Requests
from jaxdata.io.row_cache import RowCache
from jaxdata.store import cache

LONGEST_REQUEST = 4 << 20
_FIRST_BLOCK = 4 << 10
_BLOCKS_AHEAD = 4
_STATUS = re.compile(r"status code: (\d{3}[ \w]*)")


@dataclasses.dataclass(eq=False)
class RemoteObject:
    """The `DataFile` of the object `key` in `place`. Its streamed rows are kept in `rows`.

    `failure` is the last error of a file from `open`, which a parser may have taken for damage.
    """

    name: str
    place: Place = dataclasses.field(repr=False)
    key: str
    listed: RemoteFile
    rows: RowCache | None = None

    def __post_init__(self) -> None:
        self.size: int = self.listed.size or 0
        self.version = self.listed.md5 or self.listed.tag or self.listed.version
        self.identity = cache.digest(self.name, self.listed.version)
        self.failure: DataError | None = None
        self._client: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteObject, (self.name, self.place, self.key, self.listed)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Reader(self))

    def read(self, start: int, stop: int) -> bytes:
        with Requests() as requests:
            requests.add(pieces := self.requests_for(start, stop))
            return b"".join(piece.result() for piece in pieces)

    def requests_for(self, start: int, stop: int) -> Sequence[Request]:
        """Cuts a range into requests that can run at once."""
        starts = range(start, stop, LONGEST_REQUEST)
        return [Request(self, at, min(at + LONGEST_REQUEST, stop)) for at in starts]

    def connect(self) -> None:
        self._client = self._client or self.place.client()

    async def get(self, start: int, stop: int) -> memoryview:
        try:
            answer = await self._client.get_async(self.key, options={"range": (start, stop)})
            is_same = self._is_same(answer.meta)
            data = memoryview(await answer.bytes_async()) if is_same else None
        except Exception as error:
            raise self._failure(error) from None
        if data is None:
            raise self._changed("it was replaced")
        if len(data) != stop - start:
            raise UnreachableError("the answer was cut short")
        return data

    def _is_same(self, meta: dict[str, Any]) -> bool:
        tags = (meta["e_tag"] or "").strip('"'), meta["version"], meta["last_modified"].timestamp()
        return meta["size"] == self.size and self.listed.tag in ("", *map(str, tags))

    def _changed(self, cause: str) -> ChangedError:
        return ChangedError(
            f"{self.name} has changed since it was loaded ({cause}). Put it back as it was, or "
            "load the data again."
        )

    def _failure(self, error: Exception) -> DataError:
        # The client's message quotes the URL, so only what it says of the answer is passed on.
        text = urls.scrubbed(str(error), self.place.url, self.place.options)
        status = found[1].strip() if (found := _STATUS.search(text)) else ""
        if isinstance(error, FileNotFoundError):
            return self._changed("it is gone")
        if status.startswith("416") or re.search(r"Requested \d+\.\.\d+, got|was only \d+", text):
            return self._changed("it is shorter")
        if re.search("non-partial response|RangeNotSupported", text):
            return DataError(
                f"{self.name} is on a server that does not answer requests for ranges. "
                "Load it without cache_bytes, or move it to a bucket."
            )
        if status.startswith("4") and not status.startswith(("408", "425", "429")):
            return MissingFileError(
                f"{self.name} cannot be read: the server answered {status}. Check your "
                "credentials. If the URL is signed, it may have expired."
            )
        return UnreachableError(
            f"the server answered {status}" if status else "no whole answer came"
        )


class _Reader(io.RawIOBase):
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
