"""What web servers and buckets have in common: their listings, their failures and retrying."""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from threading import Event
from typing import Any, NamedTuple, Protocol, TypeVar

import tenacity

from jaxdata.errors import MissingFileError
from jaxdata.parallel import ordered_map

SILENCE_SECONDS = 30.0
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 60.0
THREADS = 8

_T = TypeVar("_T")


class UnreachableError(MissingFileError):
    """A failure that may pass: no connection, silence, a cut body or an overloaded server."""

    retry_after = 0.0
    """The seconds that the server asked us to wait."""


class ChangedError(MissingFileError):
    """A file that was replaced or removed between its listing and the end of its download."""


class RemoteFile(NamedTuple):
    """One file on a server.

    Attributes:
        size: The number of bytes, if the server tells it.
        version: A digest that changes when the content does.
        tag: What the answer to a range request says of this version: its ETag, its generation, or
            failing those its time.
        md5: The MD5 in hex, where the server gives it apart from the ETag.
    """

    size: int | None
    version: str
    tag: str = ""
    md5: str = ""


@dataclasses.dataclass
class Match:
    """One file or folder that a URL names.

    Attributes:
        path: Its path on the server, which holds no secret.
        key: A digest of where it is, the same for every URL that names it.
        files: The files of a folder by their relative paths. A lone file has the path "".
    """

    path: str
    key: str
    files: dict[str, RemoteFile]


class Server(Protocol):
    """Reads what one URL names. Its errors say what to do, and hold no secret.

    Attributes:
        name: The URL as it may be shown.
        key: A digest of the URL without its signature.
        attempts: How often to try a request, given what the client library retries by itself.
        threads: How many files may be read at once.
    """

    name: str
    key: str
    attempts: int
    threads: int

    def look(self) -> list[Match]:
        """Asks the server what the URL names now."""

    def read(self, match: Match, file: str, start: int) -> tuple[int, Generator[bytes, None, None]]:
        """Where reading starts, which is 0 if it cannot resume at `start`; and the bytes."""


def each(
    call: Callable[[Any], _T], items: Sequence[Any], threads: int, failed: Event | None = None
) -> list[_T]:
    """`call` of every item, several at a time. One alone runs where Ctrl-C reaches it at once."""
    if min(len(items), threads) <= 1:
        return [call(item) for item in items]
    return list(ordered_map(call, items, 1, threads=threads, failed=failed))


def retried(call: Callable[[], _T], attempts: int) -> _T:
    """The result of `call`, which is tried again with growing pauses after a passing failure."""
    growing = tenacity.wait_exponential(FIRST_PAUSE_SECONDS)
    backoff = growing + tenacity.wait_random(0, FIRST_PAUSE_SECONDS)

    def pause(state: tenacity.RetryCallState) -> float:
        asked = getattr(state.outcome and state.outcome.exception(), "retry_after", 0)
        return min(max(backoff(state), asked), LONGEST_PAUSE_SECONDS)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(UnreachableError),
        stop=tenacity.stop_after_attempt(attempts),
        wait=pause,
        reraise=True,
    )(call)


def changed(name: str, path: str) -> ChangedError:
    """The error for a file of the URL `name` that is no longer what the server listed."""
    return ChangedError(
        f"{name}: {path.rpartition('/')[2]} changed while it was fetched. "
        "Try again when its writer has ended."
    )
