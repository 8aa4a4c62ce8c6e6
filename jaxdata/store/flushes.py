"""The log of the order in which the parts of a data set were flushed.

Parts are joined by name, so a data set can grow in the middle. The log tells which rows it had at
any earlier time. It never decides whether a row exists: only a part's manifest does that.
"""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxdata.io.tree import Node
from jaxdata.store.manifest import FLUSHES, PARTS

# One flush: the ID of the part, and how many rows the part had before.
RECORD = np.dtype([("part", "<u8"), ("rows", "<u8")])


@contextlib.contextmanager
def recorded(root: Path, part: str, rows: int) -> Iterator[None]:
    """Logs a flush of the data set in `root`, and holds back all other flushes until it is done."""
    if not (root / PARTS).is_dir():  # Without parts, a data set grows only at its end.
        yield
        return
    with open(root / PARTS / FLUSHES, "ab", buffering=0) as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        try:
            size = log.seek(0, 2)
            log.truncate(size - size % RECORD.itemsize)  # A full disk can leave half a record.
            log.write(np.array((int(part, 16), rows), RECORD).tobytes())
            yield
        finally:
            fcntl.flock(log, fcntl.LOCK_UN)  # A forked child would keep the lock past the close.


def read(root: Node) -> np.ndarray:
    """Every `RECORD` so far, oldest first."""
    log = root / PARTS / FLUSHES
    data = log.read_bytes() if log.is_file() else b""
    return np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)


def by_part(log: np.ndarray) -> dict[str, np.ndarray]:
    """For each part's ID, int64 `[F, 2]`: each flush's place in the log, and its first row."""
    order = np.argsort(log["part"], kind="stable")
    parts, starts = np.unique(log["part"][order], return_index=True)
    pairs = np.stack([order, log["rows"][order].astype(np.int64)], axis=1)
    return dict(
        zip(map("{:016x}".format, parts.tolist()), np.split(pairs, starts)[1:], strict=True)
    )
