"""Labels made by clustering, as in Purchase-100's variants of 2 to 100 classes."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from jaxdata import lazy
from jaxdata.data.columns import Dense, chunks, is_fixed
from jaxdata.data.source import Source, as_sources, name_of, replaced, table_of
from jaxdata.data.views import View
from jaxdata.errors import DataError, whole_number
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter


def kmeans_labels(source: Source, k: int, *, seed: int, field: str | None = None) -> Source:
    """Labels each row with its cluster, by scikit-learn's `KMeans(k, n_init=1)`.

    The field is flattened and held in memory as float32. The labels are cached under every value
    of the field, `k` and `seed`. This needs the `kmeans` extra.

    Args:
      source: The rows to cluster.
      k: The number of clusters.
      seed: The `random_state` of `KMeans`.
      field: A field of one shape. The default is `features`, or `image` if there is none.

    Returns:
      A view of `source` without class names, whose `label` is int32 `[N]`, from 0 to `k - 1`.
    """
    as_sources("kmeans_labels", [source])
    k, seed = whole_number("k", k, 1), whole_number("seed", seed, 0, 2**32 - 1)
    if field is None:
        field = "image" if "image" in source.spec and "features" not in source.spec else "features"
    spec = source.select(field).spec[field]
    if not is_fixed(spec):
        raise DataError(
            f"{name_of(source)}: field {field!r} is {spec}, and k-means needs rows of one size. "
            "Choose another with field=, or resize the images first."
        )
    if k > len(source):
        raise DataError(f"{name_of(source)} has {len(source)} rows, too few for k={k}. Lower k.")
    width = math.prod(size or 0 for size in spec.shape)
    content = hashlib.sha256()
    for _, values in _pieces(source, field, width):
        content.update(values.tobytes())

    def build(out: ArrayWriter) -> None:
        cluster = lazy.optional("sklearn.cluster", "kmeans")
        points = np.empty((len(source), width), np.float32)
        for rows, values in _pieces(source, field, width):
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                raise DataError(
                    f"{name_of(source)}: field {field!r} holds {values[row, column]} in row "
                    f"{rows.start + row}. k-means needs finite values; fill it in or drop the row."
                )
            points[rows] = values
        model = cluster.KMeans(k, n_init=1, random_state=seed, copy_x=False)
        out.append("label", model.fit_predict(points).astype(np.int32))

    key = [content.hexdigest(), spec.dtype.str, width, k, seed]
    labels = Dense.of(name_of(source), cache.cached("kmeans", key, build).arrays["label"])
    views = table_of(source).views
    rows = next(iter(views.values())).rows
    label = View((labels,), made_of=() if rows is None else (rows,))
    return replaced(source, views={**views, "label": label}, class_names=None)


def _pieces(source: Source, field: str, width: int) -> Iterator[tuple[slice, np.ndarray]]:
    view = source.select(field)
    for rows in chunks(len(source), 4 * width):
        yield rows, view[rows][field].reshape(-1, width)
