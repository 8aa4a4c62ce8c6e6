"""The flags with which commands and launch scripts choose rows by their stored results."""

from typing import Any

import numpy as np
from absl import flags

from jaxdata.data.source import Source, name_of
from jaxdata.errors import DataError

_ROWS_AT_ONCE = 1 << 22


def define_flags(values: flags.FlagValues, data: str) -> None:
    """Defines --joined and --top_k, which apply to the flag `data`."""
    joined = (
        f"Folders of results to join to --{data}, in order. Rows are left out if they have no "
        "result, or if their field 'keep' is false."
    )
    flags.DEFINE_list("joined", [], joined, flag_values=values)
    top = "Then keeps this many rows of each label, those whose field 'score' is highest."
    flags.DEFINE_integer("top_k", None, top, lower_bound=1, flag_values=values)


def chosen(values: flags.FlagValues, source: Source, storage_options: Any = None) -> Source:
    """Applies the flags to a source, and prints how many rows each step leaves."""
    for path in values.joined:
        before = len(source)
        source = source.joined(path, partial=True, storage_options=storage_options)
        if "keep" in source.spec:
            source = source.subset(source["keep"].astype(bool))
        print(f"{path} leaves {len(source):,} of {before:,} rows")
    if values.top_k:
        before, source = len(source), source.subset(best_rows(source, values.top_k))
        print(f"The top {values.top_k:,} of each class leave {len(source):,} of {before:,} rows")
    return source


def best_rows(source: Source, count: int) -> np.ndarray:
    """Returns the ascending numbers of the `count` rows of each label whose `score` is highest.

    Ties go to the earlier row. Rows without a label, or with a score of NaN, are left out. It reads
    the rows in pieces, so memory grows with the rows that are kept and not with all of them.
    """
    if any(name not in source.spec or source.spec[name].shape for name in ("label", "score")):
        raise DataError(
            f"--top_k needs one 'label' and one 'score' for each row, and {name_of(source)} has "
            f"{list(source.spec)}. Name results that have them in --joined."
        )
    scored, first = source.select("label", "score"), 0
    rows, labels, scores = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32)
    least = np.empty(0, np.float32)  # The score that a row of each label has to beat.
    while first < len(source):
        new = scored[first : first + max(_ROWS_AT_ONCE, len(rows))]
        label, score = new["label"], new["score"].astype(np.float32)
        least = np.append(least, np.full(max(label.max() + 1 - len(least), 1), np.nan, np.float32))
        better = np.flatnonzero((label >= 0) & ~np.isnan(score) & ~(score <= least[label]))
        rows = np.append(rows, (first + better).astype(np.int32))
        labels, scores = np.append(labels, label[better]), np.append(scores, score[better])
        order = np.lexsort((-scores, labels))
        ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        last = order[ranks == count - 1]
        least[labels[last]] = scores[last]
        kept = order[ranks < count]
        rows, labels, scores = rows[kept], labels[kept], scores[kept]
        first += len(label)
    return np.sort(rows)
