"""Records beside each cache entry what it was made from, for `jaxdata cache`."""

import contextlib
import dataclasses
import json
import os
import re
import stat
import zlib
from collections.abc import Iterable
from pathlib import Path

from jaxdata.io import disk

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


def record(entries: Iterable[Path], name: str, inputs: Iterable[Path] = ()) -> None:
    """Adds an origin to those of some entries, unless the cache is read-only."""
    origin = Origin(name, {})
    for path in map(os.path.abspath, inputs):
        with contextlib.suppress(OSError):  # A remote file may have no copy.
            origin.inputs[path] = _stamp(path)
    number = zlib.crc32(json.dumps([name, *origin.inputs]).encode())
    text = json.dumps(vars(origin))
    for entry in entries:
        disk.write_if_possible(entry / f"origin-{number:08x}.json", text)


def recorded(entry: Path) -> list[Origin]:
    """Every origin of `entry`. Inputs with equal bytes share one entry, so it can have several."""
    found = []
    for file in sorted(entry.glob("origin-*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Origin(**json.loads(file.read_bytes())))
    return found


def _stamp(path: str) -> list[int]:
    """A file's size and time of change, or a checksum of the names directly in a folder."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        names = sorted(name for name in os.listdir(os.fsencode(path)) if name[:1] != b".")
        return [zlib.crc32(b"/".join(names))]
    return [status.st_size, status.st_mtime_ns]
