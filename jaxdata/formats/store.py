"""Saved sources, packs and what `jd.writer` writes, which are mapped in place."""

from jaxdata.data.growth import join_parts
from jaxdata.data.source import Source, noted
from jaxdata.formats.protocol import Format
from jaxdata.formats.split_names import refuse_split
from jaxdata.io.tree import Node
from jaxdata.store.reader import is_store


def load(path: Node, split: str | None) -> Source:
    refuse_split(path, split)
    return noted(join_parts(path), skipped=())  # `jaxdata pack` has listed those already.


FORMAT = Format("saved", is_store, load, rank=0)
