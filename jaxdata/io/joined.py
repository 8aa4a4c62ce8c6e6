"""Lays many files end to end as one byte store, so that one column can point into all of them."""

import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.io.byte_stores import (
    LocalFile,
    Mapped,
    changed_since_pickling,
    map_file,
    reserve,
)
from jaxdata.io.fetched import starts_of


class JoinedFiles:
    """Local files that are mapped side by side, as `starts_of` places them."""

    def __init__(self, files: Sequence[LocalFile]) -> None:
        self.files = tuple(files)
        self.crcs: dict[tuple[int, int], int] = {}
        self.mapped: list[Mapped] = []
        self.starts = starts_of([file.size for file in self.files])
        # The gaps read as zeros, so a damaged index entry fails its checksum and does not crash.
        self._address = reserve(self, int(self.starts[-1]) + 1)
        for file, start in zip(self.files, self.starts.tolist(), strict=False):
            with file.open() as opened:
                if (stat := os.fstat(opened.fileno())).st_size != file.size:
                    raise DataError(f"{file.name} changed while it was loaded. Load it again.")
                # Each image has a checksum, so only the size of a file needs watching.
                self.mapped.append(Mapped(file.name, stat.st_ino, file.size, 0, grows=True))
                if file.size:
                    map_file(opened, file.size, self._address + start, mmap.MAP_SHARED | _MAP_FIXED)

    @property
    def version(self) -> tuple[Any, ...]:
        return tuple((file.size, file.version) for file in self.files)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        shape = (int(self.starts[-1]),)
        return {"version": 3, "shape": shape, "typestr": "|u1", "data": (self._address, True)}

    def bytes_from(self, offset: int) -> np.ndarray:
        return np.asarray(self)[offset:]

    def __reduce__(self) -> tuple[Any, ...]:
        return _join_again, (self.files,)


_MAP_FIXED = 0x10  # The same on Linux and macOS. Python's mmap module does not name it.


def _join_again(files: Sequence[LocalFile]) -> JoinedFiles:
    for file in files:
        if not file.is_current():
            raise changed_since_pickling(
                file.name, "it is gone, or its size or times are different"
            )
    return JoinedFiles(files)
