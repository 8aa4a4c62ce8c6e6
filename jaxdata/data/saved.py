"""Sources in stores: how one is marked and opened, whether it was saved, packed or cached."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxdata.data import stored
from jaxdata.data.fields import make_columns
from jaxdata.data.source import Source
from jaxdata.data.table import Notes, Table
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.reader import Store
from jaxdata.store.writer import Writer


def describe(out: Writer, class_names: Sequence[str] | None) -> None:
    """Marks the store as one that holds a source."""
    out.meta.update(kind="source", class_names=None if class_names is None else list(class_names))


def append_fields(out: Writer, name: str, chunk: Mapping[str, Any]) -> None:
    """Checks some rows of fields that are not encoded, and adds them to the store."""
    for field, column in make_columns(name, chunk).items():
        stored.append_column(out, field, column)


def from_store(store: Store, name: str) -> Source:
    """The source that a store holds. `name` is what messages call it."""
    meta = store.meta
    if meta.get("kind") == "index":
        raise DataError(f"{name} is an index of shards. Load the shards, and name it with index=.")
    if meta.get("kind") != "source":
        raise DataError(f"{name} holds plain arrays, not a source. Read it with jd.Shelf.")
    views = {field: View((column,)) for field, column in stored.read_columns(store, name).items()}
    names = meta.get("class_names")
    notes = Notes(
        skipped=tuple(meta.get("skipped", ())), unread_fields=tuple(meta.get("unread_fields", ()))
    )
    return Source(Table(name, views, None if names is None else tuple(names), notes))


def cached_source(
    kind: str, name: str, key: object, build: Callable[[Writer], None], inputs: Sequence[Node] = ()
) -> Source:
    """Opens the source that `build` writes into the cache, building it if it is not there yet."""

    def build_source(out: Writer) -> None:
        describe(out, None)
        build(out)
        if out.is_empty:
            reason = f" The first: {out.meta['skipped'][0]}" if out.meta.get("skipped") else ""
            fix = (
                f"All were left out as damaged.{reason}"
                if reason
                else "Check the path and the split."
            )
            raise DataError(f"{name} is empty: it has 0 rows. {fix}")

    return from_store(cache.cached(kind, key, build_source, inputs=inputs), name)
