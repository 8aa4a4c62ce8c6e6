"""Records beside each cache entry what it was made from, for `jaxdata cache`.

`load` says what it is reading, and the cache calls `record` for every entry that it hands out
meanwhile. So no format has to know about origins.
"""

import contextlib
import contextvars
import dataclasses
import json
import os
import re
import secrets
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

FILE = re.compile(r"origin-[0-9a-f]{8}\.json")


@dataclasses.dataclass
class Origin:
    """One use of an entry.

    Attributes:
        name: A path, a data set's name, or a URL without its secrets.
        inputs: The absolute path of each local input, and its stamp at the time.
    """

    name: str
    inputs: dict[str, list[int]]

    def change(self) -> str | None:
        """What has happened to the inputs since, if anything has."""
        for path, then in self.inputs.items():
            try:
                if _stamp(path) != then:
                    return "its input has changed"
            except (FileNotFoundError, NotADirectoryError):
                return "its input is gone"
            except OSError:
                continue  # Another user's input, which may be as it was.
        return None


_current: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("origin", default=None)


@contextlib.contextmanager
def reading(name: str, inputs: Iterable[Path] = ()) -> Iterator[None]:
    """Makes `name` and `inputs` the origin of the entries that are used within the block."""
    token = _current.set(Origin(name, {}))
    try:
        note(inputs)
        yield
    finally:
        _current.reset(token)


def note(inputs: Iterable[Path]) -> None:
    """Adds files or folders to the inputs of the entries that are used from now on."""
    if origin := _current.get():
        for path in map(os.path.abspath, inputs):
            with contextlib.suppress(OSError):
                origin.inputs[path] = _stamp(path)


def record(entry: Path) -> None:
    """Adds the current origin to those of `entry`, unless the cache is read-only."""
    if origin := _current.get():
        number = zlib.crc32(json.dumps([origin.name, *origin.inputs]).encode())
        write_if_possible(entry / f"origin-{number:08x}.json", json.dumps(vars(origin)))


def recorded(entry: Path) -> list[Origin]:
    """Every origin of `entry`. Inputs with equal bytes share one entry, so it can have several."""
    found = []
    for file in sorted(entry.glob("origin-*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Origin(**json.loads(file.read_bytes())))
    return found


def write_if_possible(file: Path, text: str) -> None:
    """Replaces a file of notes in one step if it differs. Loading goes on where that fails."""
    with contextlib.suppress(OSError):
        if not file.exists() or file.read_bytes() != text.encode():
            scratch = file.with_name(f"{file.name}.{secrets.token_hex(4)}")
            scratch.write_bytes(text.encode())
            scratch.replace(file)


def _stamp(path: str) -> list[int]:
    """A file's size and time of change, or a checksum of the names directly in a folder."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        names = sorted(name for name in os.listdir(os.fsencode(path)) if name[:1] != b".")
        return [zlib.crc32(b"/".join(names))]
    return [status.st_size, status.st_mtime_ns]
