"""Fetches the rows of columns that cannot be mapped, and makes held columns of them.

A held column is a copy in memory that has the bytes of just some rows. It keeps its length and its
row numbers, so all that reads columns works on it.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data.columns import Column
from jaxdata.io.fetched import FetchedBytes
from jaxdata.io.lookahead import Lookahead
from jaxdata.io.requests import Requests, Traffic


class Wanted(NamedTuple):
    """Some rows of a fetched column, and the steps at which they are needed. Each is `[N]`."""

    column: Column
    rows: np.ndarray
    steps: np.ndarray


class Fetcher:
    """Fetches the rows of any columns. One thread uses it, and any may close it."""

    def __init__(self, traffic: Traffic | None = None) -> None:
        self._requests = Requests(traffic)
        self._stores: dict[FetchedBytes, Lookahead] = {}
        self.close = self._requests.close

    def expect(self, wanted: Sequence[Wanted]) -> None:
        """Notes rows that will be taken. Nothing is asked of a server yet."""
        for store, _, (offsets, lengths, steps) in _by_store(wanted):
            if store not in self._stores:
                self._stores[store] = Lookahead(store, self._requests)
            self._stores[store].expect(offsets, lengths, steps)

    def request(self, before: int) -> None:
        """Starts to fetch the expected rows of the steps up to `before`, the earliest first."""
        made = [pair for store in self._stores.values() for pair in store.request(before)]
        self._requests.add([request for _, request in sorted(made, key=lambda pair: pair[0])])
        self._stores = {store: ahead for store, ahead in self._stores.items() if ahead.is_in_use}

    def take(self, wanted: Sequence[Wanted], step: int) -> Mapping[Column, Column]:
        """Waits for the rows of one step. Gives each column's held copy."""
        rows: dict[Column, list[np.ndarray]] = collections.defaultdict(list)
        contents: dict[Column, list[Any]] = collections.defaultdict(list)
        for store, some, (offsets, lengths, _) in _by_store(wanted):
            is_expected = store in self._stores  # Empty rows are never fetched.
            checksums = np.concatenate([_checksums(column, own) for column, own, _ in some])
            taken: Iterator[Any] = iter(
                self._stores[store].take(offsets, lengths, checksums, step)
                if is_expected
                else [b""] * len(offsets)
            )
            for column, own, _ in some:
                rows[column].append(own)
                for row, content in zip(own.tolist(), taken, strict=False):
                    if content is None:
                        raise column.damaged(row)
                    contents[column].append(content)
        held: dict[Column, Column] = {}
        for column in sorted(rows, key=lambda column: _images_of(column) is not None):
            beside = [held[images]] if (images := _images_of(column)) is not None else []
            held[column] = column.holding(np.concatenate(rows[column]), contents[column], *beside)
        return held


def fetch_now(wanted: Sequence[Wanted]) -> Mapping[Column, Column]:
    """Fetches rows, all of step 0, many at a time. Gives the held copy of each column."""
    fetcher = Fetcher()
    try:
        fetcher.expect(wanted)
        fetcher.request(1)
        return fetcher.take(wanted, 0)
    finally:
        fetcher.close()


def _images_of(column: Column) -> Column | None:
    """Returns the column whose rows must come with those of a column of unseen masks."""
    return getattr(column, "images", None)


def _checksums(column: Column, rows: np.ndarray) -> np.ndarray:
    """Returns the CRC-32C that each row's bytes must have, or -1 if the data has none."""
    known = getattr(column, "checksums", None)
    return np.full(len(rows), -1) if known is None else known.values[rows].astype(np.int64)


def _by_store(wanted: Sequence[Wanted]) -> Iterator[tuple[Any, list[Wanted], list[np.ndarray]]]:
    """Yields each store with its columns, and the offsets, lengths and steps of their rows."""
    groups = collections.defaultdict(list)
    for one in wanted:
        groups[one.column.fetched].append(one)
        if (images := _images_of(one.column)) is not None:
            groups[images.fetched].append(one._replace(column=images))
    for store, some in groups.items():
        each = [(*column.ranges(rows), steps) for column, rows, steps in some]
        yield store, some, [np.concatenate(x).astype(np.int64) for x in zip(*each, strict=True)]
