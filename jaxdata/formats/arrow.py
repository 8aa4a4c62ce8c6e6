"""Arrow files, and the folders of Hugging Face's `save_to_disk`. They are read in place."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxdata import lazy
from jaxdata.errors import DataError
from jaxdata.formats import shards
from jaxdata.formats.parquet import reading
from jaxdata.formats.split_names import choose_split
from jaxdata.io.tree import Node

_SUFFIXES = (".arrow", ".arrows", ".feather")
_FILE_START, _STREAM_END = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"
_SPLITS, _STATE = "dataset_dict.json", "state.json"


def recognises(path: Node) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES or path.head().startswith(_FILE_START)
    return (path / _SPLITS).is_file() or bool(shards.first_in(path, _SUFFIXES))


def _saved(folder: Node) -> list[Node]:
    files = [folder / name for name in _listed(folder / _STATE, "_data_files", "filename")]
    if missing := [file for file in files if not file.is_file()]:
        raise DataError(f"{missing[0]} is missing, but {_STATE} lists it. Copy the folder again.")
    return files


def _listed(file: Node, key: str, member: str | None = None) -> list[str]:
    """The names of the files or folders that a JSON file lists beside itself."""
    try:
        names = [item[member] if member else item for item in json.loads(file.read_bytes())[key]]
        if not names or any(Path(name).name != name or name == ".." for name in names):
            raise ValueError(f"{key!r} is {names!r:.80}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{file} is missing, or is not what save_to_disk writes ({error}). Save the data "
            "again, or load its .arrow files by a glob."
        ) from None
    return names


class _Recording:
    """A file that remembers what it gave out. Arrow's arrays point into those very bytes."""

    closed = False

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        self.seek, self.tell = file.seek, file.tell
        self.given: list[tuple[int, np.ndarray]] = []

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(min(size, self._size))  # A damaged length may be any number.
        self.given.append((self.tell() - len(data), np.frombuffer(data, np.uint8)))
        return data

    def places(self, files: Any) -> list[tuple[int] | None]:
        """Where each value of an array of bytes lies in the file, unless it was compressed."""
        _, entries, *buffers = files.buffers()
        firsts = np.array([x.address if x else 0 for x in buffers] or [0], np.int64)
        rows = slice(files.offset, files.offset + len(files))
        if str(files.type) == "binary_view":  # A length, four bytes, a buffer and an offset.
            views = np.frombuffer(entries, "<i4", 4 * rows.stop).reshape(-1, 4)[rows]
            addresses = (firsts.take(views[:, 2], mode="clip") + views[:, 3]) * (views[:, 0] > 12)
        else:
            dtype = "<i4" if str(files.type) == "binary" else "<i8"
            addresses = firsts[0] + np.frombuffer(entries, dtype, rows.stop)[rows].astype(np.int64)
        offsets = np.zeros_like(addresses)
        for start, data in self.given:
            within = addresses - data.ctypes.data
            offsets = np.where((within >= 0) & (within < len(data)), start + within, offsets)
        return [(offset,) if offset else None for offset in offsets.tolist()]


class _Arrow(reading.Selection):
    NAME, ENDINGS = "arrow", _SUFFIXES

    @classmethod
    def files_of(cls, paths: Sequence[Node], split: str | None) -> tuple[str | None, list[Node]]:
        """Saved folders list their files, beside which lie caches of `map` that are not rows."""
        if all((path / _SPLITS).is_file() for path in paths):
            own = [x / choose_split(x, split, _listed(x / _SPLITS, "splits")) for x in paths]
            return own[0].name, [file for folder in own for file in _saved(folder)]
        if split is None and all((path / _STATE).is_file() for path in paths):
            return None, [file for folder in paths for file in _saved(folder)]
        return super().files_of(paths, split)

    def schema_of(self, shard: Node) -> Any:
        with reading.reported(shard), _opened(shard) as (_, schema, _):
            return schema

    def batches(self, shard: Node) -> Iterator[tuple[Any, dict[str, Any]]]:
        with _opened(shard) as (file, schema, batches):
            keys, types = self.keys_in(shard), dict(reading.leaves(schema))
            chosen = self.columns_in(shard, schema)
            for whole in (batch.select(chosen) for batch in batches):
                whole.validate(full=True)  # Arrow follows a damaged offset without a check.
                for at in range(0, len(whole), reading.BATCH_ROWS):
                    batch = whole.slice(at, reading.BATCH_ROWS)
                    places = {
                        field: file.places(reading.files_of(batch, keys[field]))
                        if reading.is_bytes(types[keys[field]])
                        else [None] * len(batch)
                        for field in self.images
                    }
                    yield batch, places
                file.given.clear()


@contextlib.contextmanager
def _opened(shard: Node) -> Iterator[tuple[_Recording, Any, Iterator[Any]]]:
    """Opens a stream or a file of Arrow's. Gives the file, the schema and the record batches."""
    arrow, start = lazy.optional("pyarrow", "tables"), shard.head()
    # A stream that is cut between two batches would otherwise just end early.
    is_stream = start[:4] == _STREAM_END[:4]
    if is_stream and shard.read(max(shard.size - 8, 0), shard.size) != _STREAM_END:
        raise OSError("it lacks the mark that ends a stream")
    with shard.open() as opened:
        file, options = _Recording(opened, shard.size), arrow.ipc.IpcReadOptions(use_threads=False)
        if start.startswith(_FILE_START):
            reader = arrow.ipc.open_file(arrow.PythonFile(file, "r"), options=options)
            yield file, reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = arrow.ipc.open_stream(arrow.PythonFile(file, "r"), options=options)
            yield file, reader.schema, reader


FORMAT = _Arrow.format("arrow", recognises, rank=36)
