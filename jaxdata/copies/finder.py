"""Matches each row of a source with its closest row, in the same source or in another."""

import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.copies import comparison, descriptors
from jaxdata.copies.descriptors import ROWS
from jaxdata.copies.neighbours import InvertedFile, padded
from jaxdata.data.source import Source, name_of
from jaxdata.errors import DataError
from jaxdata.io import disk
from jaxdata.io.progress import progress
from jaxdata.parallel import ordered_map

PROBES = 16
# Nearly all small photographs stay within this distance when they are saved as JPEG of quality 50.
THRESHOLD = 0.17
_SAMPLE_ROWS = 4096
_QUERIES_AT_ONCE = 1 << 18


class Described(NamedTuple):
    """What is kept of a source's images. The last two are mapped from temporary files.

    Attributes:
      hashes: uint64 `[U]`, ascending: the hash of each distinct image.
      firsts: int32 `[U]`: the first row with each of those hashes.
      original: int32 `[N]`: the first row with the same pixels as each row.
      descriptors: float16 `[N, D]`.
      grey: The thumbnails, as uint8 `[N, S, S]`.
    """

    hashes: np.ndarray
    firsts: np.ndarray
    original: np.ndarray
    descriptors: np.ndarray
    grey: np.ndarray


class Matches(NamedTuple):
    """The closest row that was found for each of N rows.

    Attributes:
      row: int32 `[N]`, or -1 if there was none to compare with.
      distance: float32 `[N]`, as `comparison.closest` measures it, or infinity for none.
      is_exact: bool `[N]`: whether the two have the same pixels.
    """

    row: np.ndarray
    distance: np.ndarray
    is_exact: np.ndarray


class Finder:
    """Finds copies in some sources, after it has studied a sample of their images."""

    def __init__(self, sources: Sequence[Source], probes: int = PROBES) -> None:
        for source in sources:
            if "image" not in source.spec or not len(source):
                raise DataError(f"{source} has no images to compare. Give data with some.")
        self._side, self._probes = descriptors.side_for(sources), probes
        random, share = np.random.default_rng(0), _SAMPLE_ROWS // len(sources)
        chosen = ((s, random.choice(len(s), min(len(s), share), replace=False)) for s in sources)
        sample = np.concatenate(
            [descriptors.read_thumbnails(*pair, self._side)[0] for pair in chosen]
        )
        rows = np.resize(random.permutation(len(sample)), -(-len(sample) // ROWS) * ROWS)
        self._projection = descriptors.fit(sample[rows])

    def describe(self, source: Source) -> Described:
        """Reads every image of one of the sources, once."""
        count, side = len(source), self._side
        layouts = [(np.float16, (count, descriptors.SIZE)), (np.uint8, (count, side, side))]
        size = count * (2 * descriptors.SIZE + side * side)
        disk.require_disk(f"Comparing {name_of(source)}", size, "takes")

        def work(first: int) -> tuple[np.ndarray, ...]:
            images, hashes = descriptors.read_thumbnails(
                source, range(first, min(first + ROWS, count)), side
            )
            made = descriptors.describe(self._projection, padded(images, ROWS))
            return hashes, *(np.asarray(x)[: len(images)] for x in made)

        with disk.explained():
            disk.root().mkdir(parents=True, exist_ok=True)
            files = [tempfile.TemporaryFile(dir=disk.root()) for _ in layouts]  # noqa: SIM115
            hashes, starts = np.empty(count, np.uint64), range(0, count, ROWS)
            with files[0], files[1], progress(f"Reading {name_of(source)}", count) as bar:
                for first, (some, *made) in zip(starts, ordered_map(work, starts, 1), strict=True):
                    hashes[first : first + ROWS] = some
                    for file, values, (dtype, _) in zip(files, made, layouts, strict=True):
                        file.write(values.astype(dtype, copy=False).data)
                        file.flush()
                    bar.update(len(some))
                mapped = [
                    np.asarray(np.memmap(file, dtype, "r", shape=shape))
                    for file, (dtype, shape) in zip(files, layouts, strict=True)
                ]
        distinct, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        firsts = firsts.astype(np.int32)
        return Described(distinct, firsts, firsts[inverse], *mapped)

    def within(self, data: Described) -> Matches:
        """Matches each row with the closest of the rows before it."""
        row, distance = self._closest(data, data)
        is_exact = data.original != np.arange(len(row), dtype=np.int32)
        row[is_exact], distance[is_exact] = data.original[is_exact], 0
        return Matches(row, distance, is_exact)

    def across(self, data: Described, others: Described) -> Matches:
        """Matches each row with the closest row of another source."""
        row, distance = self._closest(data, others)
        places = np.searchsorted(others.hashes, data.hashes).clip(max=len(others.hashes) - 1)
        same = others.hashes[places] == data.hashes
        is_exact = np.zeros(len(row), bool)
        exact = data.firsts[same]
        row[exact], distance[exact], is_exact[exact] = others.firsts[places[same]], 0, True
        return Matches(*(x[data.original] for x in (row, distance, is_exact)))

    def _closest(self, data: Described, others: Described) -> tuple[np.ndarray, np.ndarray]:
        """Finds each row's closest row of `others`, and its distance.

        Only distinct images take part, so that a million blank ones count as one.
        """
        index = InvertedFile(others.descriptors, np.sort(others.firsts), self._probes)
        todo, count = np.sort(data.firsts), len(data.original)
        row, distance = np.full(count, -1, np.int32), np.full(count, np.inf, np.float32)

        def compare(pair: tuple[np.ndarray, np.ndarray]) -> None:
            rows, found = pair
            found = np.where(found < 0, found[:, :1], found)
            pairs = padded(data.grey[rows], ROWS), padded(others.grey[found], ROWS)
            place, far = (np.asarray(x)[: len(rows)] for x in comparison.closest(*pairs))
            row[rows] = found[np.arange(len(rows)), place]
            distance[rows] = np.where(found[:, 0] < 0, np.inf, far)

        with progress("Searching", len(todo)) as bar:
            for first in range(0, len(todo), _QUERIES_AT_ONCE):
                rows = todo[first : first + _QUERIES_AT_ONCE]
                below = rows if others is data else np.full_like(rows, len(others.original))
                found = index.search(data.descriptors[rows], below)
                asked = (
                    (rows[n : n + ROWS], found[n : n + ROWS]) for n in range(0, len(rows), ROWS)
                )
                for _ in ordered_map(compare, asked, 1):
                    bar.update(min(ROWS, len(todo) - bar.n))
        return row, distance
