"""Makes or loads folds, and assigns them to training, validation and test for novelty detection."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.data.combining import concat
from jaxdata.data.source import Source, as_sources, name_of
from jaxdata.errors import DataError, number_between, whole_number
from jaxdata.formats.arrays import pickles
from jaxdata.io.tree import Node
from jaxdata.splits.rows import even_counts, labels_of, random_state, stratified


class Roles(NamedTuple):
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
    labels, count = labels_of(source), whole_number("count", count, 2)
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
) -> Roles:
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
        return Roles(train, folds[validation_fold], folds[test_fold])

    classes = _classes(inliers, train)
    held_out = []
    for place in (validation_fold, test_fold):
        fold = folds[place]
        if outlier_share is not None:
            share = number_between("outlier_share", outlier_share)
            fold = _with_share(fold, place, classes, share, random_state("outliers", seed, place))
        held_out.append(fold)
    return Roles(train.subset(np.isin(labels_of(train), classes)), *held_out)


def _classes(inliers: int | Iterable[int], train: Source) -> list[int]:
    given = inliers if isinstance(inliers, Iterable) and not isinstance(inliers, str) else [inliers]
    classes = [whole_number("Each of inliers", label) for label in given]
    present = np.unique(labels_of(train))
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
    inside = np.isin(labels_of(fold), classes)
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
