"""Arrow files, and the folders of Hugging Face's `save_to_disk`. They are read as parquet is."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdata import lazy
from jaxdata.data.source import Source
from jaxdata.errors import DataError
from jaxdata.formats import shards
from jaxdata.formats.checking import Checking
from jaxdata.formats.discovery import folders, sniff
from jaxdata.formats.discovery.split_names import choose_split
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.parquet import reading
from jaxdata.formats.protocol import Format, Keys

_SUFFIXES = (".arrow", ".arrows", ".feather")
_FILE_START, _STREAM_END = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"
_SPLITS, _STATE = "dataset_dict.json", "state.json"


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES or sniff.head(path).startswith(_FILE_START)
    if (path / _SPLITS).is_file():
        return True
    return bool(shards.names_in(path, _SUFFIXES)) and not folders.has_images_below(path)


def load(
    paths: Sequence[Path],
    split: str | None,
    *,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
) -> Source:
    of_split = functools.partial(_of_split, paths)
    return reading.source_of(_opened, of_split, split, keys, numbering, checking)


def _of_split(paths: Sequence[Path], split: str | None) -> tuple[str | None, list[Path]]:
    """The split's name and files. Beside saved files lie caches of `map`, which are not rows."""
    if all((path / _SPLITS).is_file() for path in paths):
        names = [choose_split(path, split, _listed(path / _SPLITS, "splits")) for path in paths]
        return names[0], [x for p, n in zip(paths, names, strict=True) for x in _saved(p / n)]
    if split is None and all((path / _STATE).is_file() for path in paths):
        return None, [file for path in paths for file in _saved(path)]
    return shards.of_split(paths, split, _SUFFIXES)


def _saved(folder: Path) -> list[Path]:
    files = [folder / name for name in _listed(folder / _STATE, "_data_files", "filename")]
    if missing := [file for file in files if not file.is_file()]:
        raise DataError(f"{missing[0]} is missing, but {_STATE} lists it. Copy the folder again.")
    return files


def _listed(file: Path, key: str, member: str | None = None) -> list[str]:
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


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[reading.Opened]:
    arrow = lazy.optional("pyarrow", "tables")
    with arrow.memory_map(str(path)) as file:
        start = file.read(len(_FILE_START))
        # A stream that is cut between two batches would otherwise just end early.
        if start[:4] == _STREAM_END[:4] and file.read_at(8, max(file.size() - 8, 0)) != _STREAM_END:
            raise OSError("it lacks the mark that ends a stream")
        file.seek(0)
        if start == _FILE_START:
            reader = arrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = arrow.ipc.open_stream(file)

        def read(columns: list[str]) -> Iterator[Any]:
            for batch in (whole.select(columns) for whole in batches):
                batch.validate(full=True)  # Arrow follows a damaged offset without a check.
                starts = range(0, len(batch), reading.BATCH_ROWS)
                yield from (batch.slice(at, reading.BATCH_ROWS) for at in starts)

        yield reading.Opened(reader.schema, read)


FORMAT = Format("arrow", recognises, load, rank=36, joins_paths=True)
