"""The two logs that record the flushes of a data set in parts. docs/storage.md has their formats.

In a folder, the flush log has the order in which the parts were flushed. Parts are joined by name,
so a data set can grow in the middle, and this log tells which rows it had at any earlier time. It
never decides whether a row exists: only a part's manifest does that.

In a bucket, objects cannot be appended to or locked, so each flush uploads its rows as stores of
their own. They count once a numbered file of the commit log names them, and only one writer can
create each such file.
"""

import contextlib
import dataclasses
import json
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxdata.errors import DataError
from jaxdata.io.disk import flocked
from jaxdata.io.tree import Node
from jaxdata.store import manifest
from jaxdata.store.manifest import FLUSHES, PARTS

COMMIT_VERSION = 1
# It sorts before every part, so a listing that has a commit also has the stores that it names.
COMMIT_LOG = f"{PARTS}/+log"
_FILE = re.compile(r"\d{10}\.json")
_STORE = re.compile(r"([\w.+=@-]*)~(\d+)~[0-9a-f]{16}", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Commit:
    """One flush.

    Attributes:
      part: The name of the part, or "" for the data set's own rows.
      stores: The folders in `PARTS` that hold the new rows, in order.
      rows: How many rows the part has with them.
    """

    part: str
    stores: tuple[str, ...]
    rows: int

    def as_bytes(self) -> bytes:
        """Returns the content of the commit's file."""
        return json.dumps({"version": COMMIT_VERSION, **vars(self)}).encode()

    @classmethod
    def parse(cls, where: str, data: bytes) -> "Commit":
        """Checks the content of the file that messages call `where`."""
        try:
            fields = json.loads(data)
            if fields["version"] <= COMMIT_VERSION:
                found = cls(fields["part"], tuple(fields["stores"]), fields["rows"])
                if set(map(part_of, found.stores)) != {found.part} or type(found.rows) is not int:
                    raise ValueError(f"not a valid commit: {fields}")
                return found
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise manifest.DamagedError(f"{where} is damaged ({error}). Restore it.") from None
        raise DataError(f"{where} has the newer version {fields['version']}. Upgrade jaxdata.")


def commit_file(number: int) -> str:
    """Returns the path of a commit's file within the data set."""
    return f"{COMMIT_LOG}/{number:010}.json"


def commit_count(names: list[str]) -> int:
    """Returns how many commits there are, given the names of the files in `COMMIT_LOG`."""
    return sum(bool(_FILE.fullmatch(name)) for name in names)


def store_name(part: str, first_row: int) -> str:
    """Returns a fresh name for the store that has a part's rows from `first_row` on."""
    return f"{part}~{first_row}~{secrets.token_hex(8)}"


def part_of(store: str) -> str | None:
    """Returns the part that a `store_name` is for, or None for a folder of any other name."""
    return found[1] if (found := _STORE.fullmatch(store)) else None


def first_row_of(store: str) -> int:
    """Returns the `first_row` of a `store_name`."""
    return int(store.split("~")[1])


def read_commits(root: Node) -> list[Commit]:
    """Returns the commits of a data set, oldest first."""
    names = (
        [child.name for child in (root / COMMIT_LOG).scan()] if (root / COMMIT_LOG).is_dir() else []
    )
    files = [root / commit_file(number) for number in range(commit_count(names))]
    if missing := next((file for file in files if not file.is_file()), None):
        raise manifest.DamagedError(
            f"{missing} is missing, but later flushes are there. If the data set is still being "
            "copied, load it again later. Otherwise restore the file."
        )

    def parse(file: Node) -> Commit:
        return Commit.parse(str(file), file.read_bytes())

    root.tree.will_read(files)
    return root.tree.each(lambda file: file.parsed(parse), files)


# One flush: the ID of the part, and how many rows the part had before.
_FLUSH = np.dtype([("part", "<u8"), ("rows", "<u8")])


@contextlib.contextmanager
def recorded_flush(root: Path, part: str, rows: int) -> Iterator[None]:
    """Logs a flush of the data set in `root`, and holds back all other flushes until it is done."""
    if not (root / PARTS).is_dir():  # Without parts, a data set grows only at its end.
        yield
        return
    with open(root / PARTS / FLUSHES, "ab", buffering=0) as log, flocked(log):
        size = log.seek(0, 2)
        log.truncate(size - size % _FLUSH.itemsize)  # A full disk can leave half a record.
        log.write(np.array((int(part, 16), rows), _FLUSH).tobytes())
        yield


def read_flushes(root: Node) -> np.ndarray:
    """Reads the flush log: the part and its earlier rows for every flush, oldest first."""
    log = root / PARTS / FLUSHES
    data = log.read_bytes() if log.is_file() else b""
    return np.frombuffer(data, _FLUSH, len(data) // _FLUSH.itemsize)


def flushes_by_part(log: np.ndarray) -> dict[str, np.ndarray]:
    """Maps each part's ID to int64 `[F, 2]`: each flush's place in the log, and its first row."""
    order = np.argsort(log["part"], kind="stable")
    parts, starts = np.unique(log["part"][order], return_index=True)
    pairs = np.stack([order, log["rows"][order].astype(np.int64)], axis=1)
    return dict(
        zip(map("{:016x}".format, parts.tolist()), np.split(pairs, starts)[1:], strict=True)
    )
