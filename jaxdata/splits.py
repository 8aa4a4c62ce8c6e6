"""Functions that divide a source into parts, without copying its rows.

They make random subsets, the folds of novelty detection, and federated clients. A seed gives the
same parts in every release, so the order of the random draws here must not change.
"""

import heapq
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data.combining import concat
from jaxdata.data.source import Source, as_sources, name_of
from jaxdata.errors import DataError, number_between, whole_number
from jaxdata.formats.arrays import pickles
from jaxdata.io.tree import Node
from jaxdata.plan.dividing import (
    class_rows,
    consecutive_parts,
    even_counts,
    random_state,
    rows_by_owner,
    stratified,
)

__all__ = [
    "by_class",
    "by_field",
    "dirichlet",
    "iid",
    "kfold",
    "load_folds",
    "novelty",
    "shadow_masks",
    "shards",
    "shuffled",
    "split",
]

# Fractions that add up to within this of 1 are meant to use every row.
_SLACK = 1e-6


def shuffled(source: Source, *, seed: int) -> Source:
    """Puts the rows of a source in one fixed random order.

    Args:
      source: The source to reorder.
      seed: The integer that decides the result, which is the same in every release.

    Returns:
      A source with the same rows in the new order.
    """
    order = random_state("shuffled", seed).permutation(_size_of(source))
    return source.subset(order)


def split(
    source: Source, sizes: Sequence[int] | Sequence[float], *, seed: int, stratify: bool = False
) -> list[Source]:
    """Divides a source into disjoint, shuffled parts of the given sizes.

    Args:
      source: The source to divide.
      sizes: The size of each part, either all as numbers of rows or all as fractions of the source.
        If they add up to less than the source, the remaining rows are in no part.
      seed: The integer that decides the result, which is the same in every release.
      stratify: Whether each part gets its share of every class of `label`, to within one row.

    Returns:
      One source for each of `sizes`.

    >>> import jaxdata as jd
    >>> [len(part) for part in split(jd.load("sample", "test"), [0.5, 0.3, 0.2], seed=0)]
    [500, 300, 200]
    """
    if not isinstance(stratify, bool | np.bool_):
        raise TypeError(f"stratify must be True (by 'label') or False, found {stratify!r}.")
    counts, random = _counts(sizes, _size_of(source)), random_state("split", seed)
    if not stratify:
        return _dealt(source, counts, random)
    return [source.subset(rows) for rows in stratified(_labels_of(source), counts, random)]


def shards(source: Source, count: int, *, seed: int) -> list[Source]:
    """Divides a source into shuffled parts of equal size.

    Args:
      source: The source to divide.
      count: The number of parts, at most the number of rows.
      seed: The integer that decides the result, which is the same in every release.

    Returns:
      `count` disjoint sources that together hold every row. Their sizes differ by at most one.
    """
    size, count = _size_of(source), whole_number("count", count, 1)
    if count > size:
        raise ValueError(
            f"{name_of(source)} has {size} rows, too few for {count} shards. Use fewer."
        )
    return _dealt(source, even_counts(size, count), random_state("shards", seed))


def shadow_masks(source: Source, count: int, *, seed: int) -> np.ndarray:
    """Chooses training sets for shadow models, so that each row is in exactly half of them.

    The sets of each row are drawn independently, so a set holds about half of the rows.

    Args:
      source: The pool of examples.
      count: The number of shadow models. It must be even.
      seed: The integer that decides the result, which is the same in every release.

    Returns:
      bool `[count, len(source)]`. `source.subset(masks[i])` is the training set of model `i`.

    >>> import jaxdata as jd
    >>> masks = shadow_masks(jd.load("sample", "test"), 8, seed=0)
    >>> masks.shape, set(masks.sum(axis=0).tolist())
    ((8, 1000), {4})
    """
    size, count = _size_of(source), whole_number("count", count, 2)
    if count % 2:
        raise ValueError(f"count must be even to put a row in half of the sets, found {count}.")
    random = random_state("shadow_masks", seed)
    masks, sets_to_join = np.empty((count, size), bool), np.full(size, count // 2)
    for place in range(count):
        masks[place] = random.randint(count - place, size=size, dtype=np.int32) < sets_to_join
        sets_to_join -= masks[place]
    return masks


def _dealt(source: Source, counts: Any, random: np.random.RandomState) -> list[Source]:
    """Shuffles a source's rows, and cuts them into sources of the given sizes."""
    parts = consecutive_parts(random.permutation(len(source)), counts)
    return [source.subset(rows) for rows in parts]


def _counts(sizes: Sequence[int] | Sequence[float], total: int) -> list[int]:
    """Checks the `sizes` of `split`, and returns them as numbers of rows."""
    if np.ndim(sizes) != 1 or not len(sizes):
        raise TypeError(
            f"sizes must be a list of counts or fractions, such as [0.8, 0.2]; found {sizes!r}."
        )
    values = sizes.tolist() if hasattr(sizes, "tolist") else list(sizes)
    whole = [hasattr(value, "__index__") for value in values]
    if all(whole):
        counts = [whole_number("Each of sizes", value) for value in values]
        if sum(counts) > total:
            raise ValueError(
                f"sizes={counts} add up to {sum(counts)}, but there are {total} rows. Lower them."
            )
        return counts
    if any(value for value, is_count in zip(values, whole, strict=True) if is_count):
        raise TypeError(f"sizes={values} mixes counts and fractions. Give all as one or the other.")
    fractions = [number_between("Each fraction in sizes", value) for value in values]
    ends = [math.fsum(fractions[: place + 1]) for place in range(len(fractions))]
    if ends[-1] > 1 + _SLACK:
        raise ValueError(f"sizes={values} add up to {ends[-1]:g}. Make that 1 or less.")
    # Rounding each size could lose a row or use one twice, so the boundaries are rounded instead.
    borders = [total if end >= 1 - _SLACK else math.floor(end * total + 0.5) for end in ends]
    return np.diff([0, *borders]).tolist()


class NoveltySets(NamedTuple):
    """The three disjoint sets of one novelty detection experiment.

    Attributes:
      train: The inliers of the training folds.
      validation: The inliers and outliers of the validation fold.
      test: The inliers and outliers of the test fold.
    """

    train: Source
    validation: Source
    test: Source


def kfold(source: Source, count: int, *, seed: int) -> list[Source]:
    """Divides a source into shuffled, stratified folds.

    Args:
      source: A source with an integer `label` in every row.
      count: The number of folds, at least 2.
      seed: The integer that decides the result, which is the same in every release.

    Returns:
      `count` disjoint sources that together hold every row. Their sizes differ by at most one, and
      each has its share of every class to within one row.

    >>> import jaxdata as jd
    >>> [len(fold) for fold in kfold(jd.load("sample", "test"), 3, seed=0)]
    [334, 333, 333]
    """
    labels, count = _labels_of(source), whole_number("count", count, 2)
    if count > len(labels):
        raise ValueError(
            f"{name_of(source)} has {len(labels)} rows, too few for {count} folds. Use fewer."
        )
    parts = stratified(labels, even_counts(len(labels), count), random_state("kfold", seed))
    return [source.subset(rows) for rows in parts]


def load_folds(folder: str | os.PathLike[str]) -> list[Source]:
    """Loads the pickled folds of GPND, without running any code that they contain.

    Args:
      folder: The folder of `data_fold_0.pkl`, `data_fold_1.pkl` and so on, with no number missing.
        Each is a list of `(label, uint8 image)` pairs.

    Returns:
      One source for each file, in order, with uint8 `image` `[H, W, C]` and an integer `label`.
    """
    return pickles.load_folds(Node.of(folder))


def novelty(
    folds: Sequence[Source],
    *,
    test_fold: int,
    inliers: int | Iterable[int] | None = None,
    outlier_share: float | None = None,
    seed: int = 0,
) -> NoveltySets:
    """Assigns folds to training, validation and test, and keeps outliers out of training.

    The first fold other than `test_fold` is for validation, and the rest are for training.

    Args:
      folds: Three or more sources, from `kfold` or `load_folds`.
      test_fold: The index of the fold to test on.
      inliers: The class or classes to train on, by default all. Other classes are outliers, and
        stay in the validation and test sets.
      outlier_share: The fraction of outliers in the validation and test sets. It is reached by
        dropping outliers or inliers, and never by repeating a row. None keeps every row.
      seed: Decides which rows `outlier_share` drops.

    Returns:
      The named tuple `(train, validation, test)` of disjoint sources.

    >>> import jaxdata as jd
    >>> folds = kfold(jd.load("sample", "test"), 5, seed=0)
    >>> set(novelty(folds, test_fold=0, inliers=[3]).train["label"].tolist())
    {3}
    """
    folds = as_sources("novelty", folds)
    if len(folds) < 3:
        raise ValueError(
            f"Found {len(folds)} fold(s). Give 3 or more: to train, validate and test."
        )
    test_fold = whole_number("test_fold", test_fold, 0, len(folds) - 1)
    validation_fold, *rest = (place for place in range(len(folds)) if place != test_fold)
    train = concat([folds[place] for place in rest])
    if inliers is None:
        if outlier_share is not None:
            raise ValueError("outlier_share needs inliers=, the classes that are not outliers.")
        return NoveltySets(train, folds[validation_fold], folds[test_fold])

    classes = _classes(inliers, train)
    held_out = []
    for place in (validation_fold, test_fold):
        fold = folds[place]
        if outlier_share is not None:
            share = number_between("outlier_share", outlier_share)
            fold = _with_share(fold, place, classes, share, random_state("outliers", seed, place))
        held_out.append(fold)
    return NoveltySets(train.subset(np.isin(_labels_of(train), classes)), *held_out)


def _classes(inliers: int | Iterable[int], train: Source) -> list[int]:
    given = inliers if isinstance(inliers, Iterable) and not isinstance(inliers, str) else [inliers]
    classes = [whole_number("Each of inliers", label) for label in given]
    present = np.unique(_labels_of(train))
    if not classes or not np.isin(classes, present).all():
        raise DataError(
            f"Found inliers={classes}, but the training folds of {name_of(train)} hold the classes "
            f"{np.array2string(present, threshold=20)}. Choose one or more of those."
        )
    return classes


def _with_share(
    fold: Source, place: int, classes: list[int], share: float, random: np.random.RandomState
) -> Source:
    """Returns the largest subset of `fold` that has this share of outliers, to the nearest row."""
    inside = np.isin(_labels_of(fold), classes)
    inliers, outliers = (random.permutation(np.flatnonzero(mask)) for mask in (inside, ~inside))
    found = f"{len(inliers)} inliers and {len(outliers)} outliers"
    if len(outliers) * (1 - share) > len(inliers) * share:
        outliers = outliers[: round(len(inliers) * share / (1 - share))]
    elif share:
        inliers = inliers[: round(len(outliers) * (1 - share) / share)]
    if (share > 0 and not len(outliers)) or (share < 1 and not len(inliers)):
        raise DataError(
            f"Fold {place} of {name_of(fold)} has {found}, too few for outlier_share={share:g}. "
            "Use fewer folds, other inliers or a share nearer to 0.5."
        )
    return fold.subset(np.sort(np.concatenate([inliers, outliers])))


def iid(source: Source, num_clients: int, *, seed: int) -> list[Source]:
    """Divides a source among clients uniformly at random.

    Args:
      source: The source to divide.
      num_clients: The number of clients.
      seed: The integer that decides the result, which is the same in every release.

    Returns:
      One source for each client. Their sizes differ by at most one.

    >>> import jaxdata as jd
    >>> [len(client) for client in iid(jd.load("sample", "test"), 3, seed=0)]
    [334, 333, 333]
    """
    counts = even_counts(_size_of(source), whole_number("num_clients", num_clients, 1))
    return _dealt(source, counts, random_state("iid", seed))


def dirichlet(
    source: Source, num_clients: int, *, alpha: float, seed: int, min_size: int = 0
) -> list[Source]:
    """Divides a source among clients so that each has a skewed distribution of labels.

    The clients' shares of each class are one draw from Dirichlet(`alpha`).

    Args:
      source: A source with an integer `label` in every row.
      num_clients: The number of clients.
      alpha: The concentration. Near 0, each class goes to a single client. The larger it is, the
        more alike the clients are.
      seed: The integer that decides the result, which is the same in every release.
      min_size: A client with fewer rows than this takes the missing ones from the largest clients.
        The shares are not drawn again.

    Returns:
      One source for each client. Their sizes vary, and may be 0 if `min_size` is.

    >>> import jaxdata as jd
    >>> clients = dirichlet(jd.load("sample", "test"), 20, alpha=0.01, seed=0, min_size=5)
    >>> sum(map(len, clients)), min(map(len, clients))
    (1000, 5)
    """
    labels = _labels_of(source)
    num_clients = whole_number("num_clients", num_clients, 1)
    alpha = number_between("alpha", alpha, 1e-300, 1e300)
    min_size = whole_number("min_size", min_size)
    if num_clients * min_size > len(labels):
        raise ValueError(
            f"{num_clients} clients of min_size={min_size} need {num_clients * min_size} rows, but "
            f"{name_of(source)} has {len(labels)}. "
            f"Use min_size={len(labels) // num_clients} or less."
        )
    random = random_state("dirichlet", seed)
    owners = np.empty(len(labels), np.int64)
    for rows in class_rows(labels):
        ends = np.cumsum(_weights(random, alpha, num_clients))
        # Evenly spaced points from a random start round each share up or down without bias.
        points = (np.arange(len(rows)) + random.random_sample()) / len(rows) * ends[-1]
        owners[random.permutation(rows)] = np.searchsorted(ends[:-1], points, side="right")
    order = random.permutation(len(labels))
    parts = [order[rows] for rows in rows_by_owner(owners[order], num_clients)]
    _top_up(parts, labels, min_size)
    return [source.subset(rows) for rows in parts]


def by_class(source: Source, num_clients: int, *, num_classes: int | None = None) -> list[Source]:
    """Gives each client a range of consecutive classes.

    With 1,000 classes and 100 clients, client 1 has the classes 10 to 19. With more clients than
    classes, consecutive clients share one class, whose rows are dealt to them round-robin. A
    client's classes depend only on the two counts, so they are the same for every split.

    Args:
      source: A source with an integer `label` in every row.
      num_clients: The number of clients.
      num_classes: The number of classes in the whole data set, by default
        `len(source.class_names)`.

    Returns:
      One source for each client, with its rows in their original order.
    """
    labels = _labels_of(source).astype(np.int64)
    num_clients = whole_number("num_clients", num_clients, 1)
    if num_classes is None and not source.class_names:
        raise DataError(
            f"{name_of(source)} has no class names, and a split may lack some classes, so their "
            f"number is unknown. Give num_classes= (its labels go up to {labels.max(initial=0)})."
        )
    classes = len(source.class_names or ()) if num_classes is None else num_classes
    classes = whole_number("num_classes", classes, 1)
    if labels.max(initial=0) >= classes:
        raise DataError(
            f"{name_of(source)}: field 'label' holds {labels.max()} in row {labels.argmax()}, but "
            f"there are {classes} classes. Give num_classes={labels.max() + 1} or more."
        )
    owners = labels * num_clients // classes
    for rows in class_rows(labels) if num_clients > classes else ():
        sharing = (labels[rows[0]] + 1) * num_clients // classes - owners[rows[0]]
        owners[rows] += np.arange(len(rows)) % sharing
    return [source.subset(rows) for rows in rows_by_owner(owners, num_clients)]


def by_field(source: Source, field: str) -> dict[int, Source]:
    """Makes one client for each value of a field, such as the id of an image's writer.

    Args:
      source: The source to divide.
      field: The name of a field that has one integer in each row.

    Returns:
      A dict from each value, in ascending order, to a source of the rows that have it.

    >>> import jaxdata as jd
    >>> clients = by_field(jd.from_arrays(writer=[7, 3, 7]), "writer")
    >>> {writer: len(client) for writer, client in clients.items()}
    {3: 1, 7: 2}
    """
    values = _integers(source, field)
    return {int(values[rows[0]]): source.subset(rows) for rows in class_rows(values)}


def _weights(random: np.random.RandomState, alpha: float, count: int) -> np.ndarray:
    """Returns `count` draws from Gamma(`alpha`), divided by the largest of them.

    They are computed in logarithms, because direct draws all underflow to 0 for a tiny `alpha`.
    """
    gamma, uniform = random.standard_gamma(alpha + 1, count), random.random_sample(count)
    logs = np.log(gamma) + np.log1p(-uniform) / alpha
    return np.exp(logs - logs.max())


def _top_up(parts: list[np.ndarray], labels: np.ndarray, min_size: int) -> None:
    """Moves rows from the largest parts to those below `min_size`."""
    largest = [(-len(rows), client) for client, rows in enumerate(parts) if len(rows) > min_size]
    heapq.heapify(largest)
    for client in range(len(parts)):
        while (lack := min_size - len(parts[client])) > 0:
            _, donor = heapq.heappop(largest)
            rows = parts[donor]
            # Rows of a single class are moved first, so that the small client's labels stay skewed.
            order = np.argsort(labels[rows] != labels[rows[0]], kind="stable")
            moved = order[: min(lack, len(rows) - min_size)]
            parts[client] = np.concatenate([parts[client], rows[moved]])
            parts[donor] = np.delete(rows, moved)
            heapq.heappush(largest, (-len(parts[donor]), donor))


def _size_of(source: Source) -> int:
    """Checks that `source` is a source, and returns its number of rows."""
    if not isinstance(source, Source):
        raise TypeError(
            f"source must be a source, found {type(source).__name__}. "
            "Make one with jd.load, jd.from_arrays or jd.concat."
        )
    return len(source)


def _integers(source: Source, field: str) -> np.ndarray:
    """Returns a field's values as `[rows]`. Raises unless each row has one integer."""
    _size_of(source)
    spec = source.select(field).spec[field]
    if spec.shape not in ((), (1,)) or spec.dtype.kind not in "biu":
        raise DataError(
            f"{name_of(source)}: field {field!r} is {spec}. To group rows by it, give it one whole "
            "number per row."
        )
    return source[field].reshape(-1)


def _labels_of(source: Source) -> np.ndarray:
    """Returns the class of each row as `[rows]`. Raises if a row is unlabelled."""
    labels = _integers(source, "label")
    if (missing := np.flatnonzero(labels < 0)).size:
        raise DataError(
            f"{name_of(source)}: field 'label' holds {labels[missing[0]]} (no class) in row "
            f"{missing[0]}. Leave such rows out with source.subset(source['label'] >= 0)."
        )
    return labels
