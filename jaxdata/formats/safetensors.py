"""safetensors files, whose tensors are mapped in place.

A file has the size of its header in 8 bytes, the header in JSON, and then the tensors' bytes.
"""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats import npy
from jaxdata.formats.arrays.keyed import Keyed
from jaxdata.formats.arrays.named import NamedArrays
from jaxdata.formats.discovery import sniff
from jaxdata.formats.protocol import Format
from jaxdata.io import data_files

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}


def recognises(path: Path) -> bool:
    named = path.is_file() and path.suffix.lower() == ".safetensors"
    return named or bool(re.match(rb'(?s).{4}\0{4}\{\s*".*"dtype"', sniff.head(path)))


class _Tensors(NamedArrays):
    noun = "tensor"

    def __init__(self, path: Path) -> None:
        file = data_files.of(path)
        self._entries, self._read = _entries(str(path), file.read, file.size), npy.reader(path)
        super().__init__(path, list(self._entries))

    def describe(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        header = self._entries[key][1]
        return header.shape, header.dtype

    def read(self, key: str) -> Any:
        kind, header = self._entries[key]
        if kind not in _DTYPES:
            raise DataError(
                f"{self.path}: the tensor {key!r} has dtype {kind}, which is not read. Save it as "
                "BF16, F16 or F32, or name the other tensors in fields=."
            )
        return self._read(header, 0, len(header.shape) > 2)


def _entries(
    name: str, read: Callable[[int, int], bytes], size: int
) -> dict[str, tuple[str, npy.Header]]:
    """The type that each tensor is said to have, and a header whose `size` is where it starts."""
    try:
        start = 8 + int.from_bytes(read(0, min(size, 8)), "little")
        if start > min(size, _MAX_HEADER_BYTES):
            raise ValueError(f"its header would take {start:,} of its {size:,} bytes")
        found = {}
        for key, entry in json.loads(read(8, start)).items():
            if key == "__metadata__":
                continue
            kind, shape, (first, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (*shape, first, end)):
                raise ValueError(f"{key!r} has shape {shape} at {first}")
            dtype = _DTYPES.get(kind, np.dtype(object))
            header = npy.Header(tuple(shape), False, dtype, start + first)
            if start + end > size or (kind in _DTYPES and end - first != header.nbytes):
                raise ValueError(f"{key!r} of shape {shape} lies at {first} to {end}")
            found[key] = kind, header
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(
            f"{name} is cut off, damaged or not a safetensors file ({error!s:.200}). Copy or write "
            "it again."
        ) from None
    return found


def parse(name: str, data: bytes) -> dict[str, np.ndarray]:
    """The tensors of a file that is in memory, but for those of types that are not read."""
    whole = np.frombuffer(data, np.uint8)
    entries = _entries(name, lambda start, stop: data[start:stop], len(data)).items()
    return {key: x.view(whole[x.size :]) for key, (kind, x) in entries if kind in _DTYPES}


KEYED = Keyed(lambda path: contextlib.nullcontext(_Tensors(path)), parse)
FORMAT = Format("safetensors", recognises, KEYED.load, rank=12, joins_paths=True, streams=True)
