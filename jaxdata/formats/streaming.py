"""What `load` does with `cache_bytes`: it has the formats read remote files in place."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxdata.data.columns import Column
from jaxdata.data.dense import Dense
from jaxdata.data.source import Source, replaced, table_of
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.formats import registry, shard_names
from jaxdata.formats.discovery import sniff, unneeded
from jaxdata.formats.indexing import finding
from jaxdata.formats.protocol import Format
from jaxdata.io import data_files, remote, urls
from jaxdata.io.byte_stores import MappedFile
from jaxdata.io.clients import ChangedError, client_for
from jaxdata.io.kept import Kept
from jaxdata.io.stand_ins import StandIns
from jaxdata.store import cache

_ATTEMPTS = 3


class _CannotStreamError(Exception):
    """The URL names data in a format that has to be read whole."""


def streamed(
    read: Callable[[], Source], named: Sequence[str], split: str | None, limit: int
) -> Source:
    """Calls `read` with stand-ins for the remote files. `named` has the URLs of the load."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(ChangedError):  # A save can replace files that were just listed.
            return _streamed(read, named, split, limit)
    return _streamed(read, named, split, limit)


def _streamed(
    read: Callable[[], Source], named: Sequence[str], split: str | None, limit: int
) -> Source:
    name = urls.shown(named[0]) + (" and more" if len(named) > 1 else "")
    server = client_for(named[0], remote.options())
    kept = Kept(name, cache.digest(server.key, list(map(urls.address, named)), split), limit)
    with tempfile.TemporaryDirectory(prefix="jaxdata-") as root:
        stand_ins = StandIns(Path(root), remote.options(), kept)
        try:
            with data_files.standing_in(stand_ins), _naming_urls(stand_ins), _blaming(stand_ins):
                source = _renamed(read(), stand_ins.with_urls)
        except _CannotStreamError as error:
            if finding.is_sharing():
                raise DataError(
                    f"{name} is in the format {error.args[0]!r}, which has no index. To stream "
                    "it, make a pack of it with `jaxdata pack`."
                ) from None
            _require_room_for_all(name, error.args[0], stand_ins, split)
            return read()
    files = {store.path: store.size for store in _mapped_files(source)}
    in_cache = (path for path in files if path.is_relative_to(cache.root()))
    elsewhere = sum(files[path] for path in in_cache if not path.is_relative_to(kept.entry))
    kept.finish(stand_ins.objects.values(), elsewhere)
    return source


def formats_of(paths: Sequence[Path]) -> list[Format]:
    """The format of each path. Of shards or remote files that differ in a number, one is read."""
    found: dict[str, Format] = {}
    formats = []
    for path in paths:
        is_remote = data_files.location_of(path) != str(path)
        like = found.get(key := shard_names.template(str(path)))
        if not (like and (like.has_index or (is_remote and path.is_file()))):
            like = registry.format_of(sniff.existing(path))
            found |= {key: like} if path.is_file() else {}
        if is_remote and not like.streams:
            raise _CannotStreamError(like.name)
        formats.append(like)
    return formats


def _require_room_for_all(name: str, kind: str, stand_ins: StandIns, split: str | None) -> None:
    size = 0
    for files in stand_ins.listings:
        others = unneeded.of_other_splits(split, files)
        size += sum(file.size or 0 for inside, file in files.items() if inside not in others)
    if size > stand_ins.kept.limit:
        raise DataError(
            f"{name} is in the format {kind!r}, which cannot be read by range, and its {size:,} "
            f"bytes do not fit in cache_bytes={stand_ins.kept.limit:,}. Make a pack of it with "
            "`jaxdata pack` and stream that, or raise cache_bytes to download it."
        ) from None


@contextlib.contextmanager
def _blaming(stand_ins: StandIns) -> Iterator[None]:
    """Raises a server's failure in place of what a parser made of it, such as "not a zip file"."""
    try:
        yield
    except (DataError, _CannotStreamError):
        for file in stand_ins.objects.values():
            if file.failure:
                raise file.failure from None
        raise


@contextlib.contextmanager
def _naming_urls(stand_ins: StandIns) -> Iterator[None]:
    """Puts URLs in place of the paths of stand-ins, in the block's errors and warnings."""

    def rename(record: logging.LogRecord) -> bool:
        record.msg, record.args = stand_ins.with_urls(record.getMessage()), ()
        return True

    (logger := logging.getLogger("jaxdata")).addFilter(rename)
    try:
        yield
    except DataError as error:
        error.args = tuple(stand_ins.with_urls(x) if isinstance(x, str) else x for x in error.args)
        raise
    finally:
        logger.removeFilter(rename)


def _renamed(source: Source, rename: Callable[[str], str]) -> Source:
    def column(part: Column) -> Column:
        inner = {k: column(x) for k, x in _inner_columns(part).items()}
        return dataclasses.replace(part, name=rename(part.name), **inner)  # type: ignore[arg-type]

    table = table_of(source)
    views = {k: View(tuple(map(column, view.parts)), view.rows) for k, view in table.views.items()}
    return replaced(source, name=rename(table.name), views=views)


def _mapped_files(source: Source) -> Iterator[MappedFile]:
    columns = [part for view in table_of(source).views.values() for part in view.parts]
    while columns:
        columns += _inner_columns(column := columns.pop()).values()
        if isinstance(column, Dense) and isinstance(column.store, MappedFile):
            yield column.store


def _inner_columns(column: Column) -> dict[str, Column]:
    return {k: x for k, x in column.__getstate__().items() if isinstance(x, Column)}
