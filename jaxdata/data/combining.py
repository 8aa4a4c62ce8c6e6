"""Joins sources: `concat` lays them end to end, and `mix` lets them share each batch.

The checks that sources, their labels and their class names fit together are here too.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from jaxdata.data.columns import RowSpec
from jaxdata.data.source import Source, as_sources, may_reach, name_of, replaced, table_of
from jaxdata.data.table import Notes, Table
from jaxdata.data.views import View, concat_views
from jaxdata.errors import DataError, number_between, one_of
from jaxdata.plan.rounding import ROUNDINGS

BY_STEP = 'or give each source batches of its own with jd.mix(..., rounding="step")'


@dataclasses.dataclass(frozen=True)
class Mix:
    """Sources, and the share of each batch that each one fills. `mix` explains `rounding`."""

    sources: tuple[Source, ...]
    weights: tuple[float, ...]
    rounding: str | None = None


def concat(sources: Sequence[Source]) -> Source:
    """Lays sources end to end, without copying their data.

    Args:
      sources: One or more sources with the same fields, shapes and class names. Either all are
        weighted, and keep their weights as given, or none is. None may be grouped.

    Returns:
      A source with the rows of each in turn.

    >>> import jaxdata as jd
    >>> len(concat([jd.load("sample", "train"), jd.load("sample", "test")]))
    4000
    """
    first, *others = sources = encoded_where_unlike(as_sources("concat", sources))
    class_names = common_class_names(sources)
    for source in others:
        require_same_spec(name_of(first), first.spec, name_of(source), source.spec)
    tables = [table_of(source) for source in sources]
    for table in (table for table in tables if table.groups):
        raise DataError(
            f"concat was given {table.name}, which is grouped. Call grouped on the result instead, "
            "which joins equal values of all sources, or keep the sources apart with jd.mix."
        )
    views = {field: concat_views([t.views[field] for t in tables]) for field in first.spec}
    more = len({table.name for table in tables}) - 1
    name = name_of(first) + (f" and {more} more" if more else "")
    notes = Notes.joined([table.notes for table in tables])
    return Source(Table(name, views, class_names, notes, _joined_weights(tables)))


def _joined_weights(tables: Sequence[Table]) -> np.ndarray | None:
    weights = [table.weights for table in tables if table.weights is not None]
    plain = [table.name for table in tables if table.weights is None]
    if weights and plain:
        raise DataError(
            f"concat was given weighted sources, and {plain[0]}, which has no weights. Weigh all "
            "of them, or call weighted on the result."
        )
    return np.concatenate(weights) if weights else None


def mix(sources: Sequence[Source], weights: Sequence[float], *, rounding: str | None = None) -> Mix:
    """Lets several sources fill the batches in fixed shares.

    Args:
      sources: Sources with the same fields. Each runs through its own epochs.
      weights: One number of at least 0 for each source. They are scaled to add up to 1.
      rounding: "batch" gives a source the same whole number of rows in every batch. "carry"
        carries remainders from step to step, so that any weights and repeats fit any batch size,
        and the shares are exact over time. None means "batch" wherever that moves no share by more
        than 2% of itself, and else "carry". "step" takes each whole batch from one source, in
        shares of the steps that are exact over time. The sources may then differ in shape, or get
        their own size through `ops.only`, and a pipeline's `epochs` count for each of them.

    Returns:
      Data for a `Pipeline`, with the attributes `sources`, `weights` and `rounding`.

    >>> import jaxdata as jd
    >>> data = mix([jd.load("sample", "train"), jd.load("sample", "test")], [0.3, 0.7])
    >>> jd.Pipeline(data, batch_size=10).quotas
    (3, 7)
    >>> sizes = [jd.from_arrays(latent=np.zeros((9, n, 10 - n), np.float32)) for n in (4, 6)]
    >>> train = jd.Pipeline(mix(sizes, [1, 1], rounding="step"), batch_size=3)
    >>> [train.batch_at(step)["latent"].shape for step in range(3)]
    [(3, 6, 4), (3, 4, 6), (3, 6, 4)]
    """
    sources = as_sources("mix", sources)
    common_class_names(sources)
    shares = [number_between("A weight", weight, 0, 1e300) for weight in weights]
    total = math.fsum(shares)
    if len(shares) != len(sources) or not total:
        raise ValueError(
            f"mix needs one weight for each of its {len(sources)} sources, not all 0; "
            f"found {list(weights)}."
        )
    rounding = None if rounding is None else one_of("rounding", rounding, ROUNDINGS)
    return Mix(sources, tuple(share / total for share in shares), rounding)


def encoded_where_unlike(sources: Sequence[Source], but: Collection[str] = ()) -> Sequence[Source]:
    """Undoes the decoding of small images in the fields whose size differs between the sources."""
    specs = [source.spec for source in sources]
    unlike = {name for spec in specs for name in spec if spec[name] != specs[0].get(name)}
    unlike -= set(but)

    def encoded(view: View) -> View:
        parts = tuple(part.decoded_from for part in view.parts)
        return view if None in parts else View(parts, view.rows)  # type: ignore[arg-type]

    def changed(source: Source) -> Source:
        views = table_of(source).views.items()
        return replaced(source, views={k: encoded(v) if k in unlike else v for k, v in views})

    return list(map(changed, sources)) if unlike else sources


def common_class_names(sources: Sequence[Source]) -> tuple[str, ...] | None:
    """Returns the class names of the sources that have any. Raises if they do not agree."""
    named = [(name_of(s), s.class_names) for s in sources if s.class_names is not None]
    for name, names in named[1:]:
        first_name, first = named[0]
        if names != first:
            found = f"{len(names)} classes against {len(first)}"
            for at, (own, other) in enumerate(zip(names, first, strict=False)):
                if own != other:
                    found = f"label {at} is {own!r} against {other!r}"
                    break
            raise DataError(
                f"{name} and {first_name} name their classes differently: {found}. Load both "
                "with one list for classes=, or one with class_names= if the labels mean the same."
            )
    for source in sources if named else ():
        if source.class_names is None:
            require_labels_below(source, len(named[0][1]), f"{named[0][0]} has")
    return named[0][1] if named else None


def require_labels_below(source: Source, count: int, why: str, field: str = "label") -> None:
    """Raises if a row's label is not one of `count` classes."""
    view = table_of(source).views.get(field)
    if view is None or view.spec.shape or view.spec.dtype.kind not in "iu":
        return
    # The columns can be read in place, so a view is gathered only if they hold a larger label.
    if may_reach(view, count) and (largest := source[field].max(initial=0)) >= count:
        raise DataError(
            f"{name_of(source)}: field {field!r} holds {largest}, but {why} only {count} classes. "
            "Use data and classes that belong together."
        )


def require_same_spec(first_name: str, first: RowSpec, name: str, spec: RowSpec) -> None:
    """Raises unless rows of the two kinds can share a batch."""
    if first.keys() != spec.keys():
        shared = ", ".join(repr(field) for field in first if field in spec)
        raise DataError(
            f"{name} has the fields {list(spec)}, but {first_name} has {list(first)}. "
            f"Keep the ones they share with source.select({shared}), or add what is missing with "
            "source.with_fields(...); for npz parts, load them with fields=[]."
        )
    for field in first:
        if first[field] != spec[field]:
            apart = f", {BY_STEP}" * (first[field].dtype == spec[field].dtype)
            raise DataError(
                f"{name}: field {field!r} is {spec[field]}, but in {first_name} it is "
                f"{first[field]}. Convert one of them to match the other{apart}."
            )
