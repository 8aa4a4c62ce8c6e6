"""Checks that sources, their labels and their class names fit together."""

from collections.abc import Sequence

from jaxdata.data.columns import RowSpec, is_fixed
from jaxdata.data.source import Source, may_reach, name_of, table_of
from jaxdata.errors import DataError


def common_class_names(sources: Sequence[Source]) -> tuple[str, ...] | None:
    """The class names of the sources that have any. Raises if they do not agree."""
    named = [(name_of(s), s.class_names) for s in sources if s.class_names is not None]
    for name, names in named[1:]:
        first_name, first = named[0]
        if names != first:
            at = next(
                (i for i, (a, b) in enumerate(zip(first, names, strict=False)) if a != b), None
            )
            found = f"{len(names)} classes against {len(first)}"
            if at is not None:
                found = f"label {at} is {names[at]!r} against {first[at]!r}"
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
            raise DataError(
                f"{name}: field {field!r} is {spec[field]}, but in {first_name} it is "
                f"{first[field]}. Convert one of them to match the other."
            )


def require_fixed(spec: RowSpec, taker: str) -> None:
    """Raises unless every field is numbers of one shape. `taker` is the call that needs that."""
    for field, found in spec.items():
        if not is_fixed(found):
            raise ValueError(
                f"{taker} takes only numbers of a fixed shape, and the field {field!r} is {found}. "
                f"Fix its shape with ops.pad_to({field!r}, length) or ops.numpy in host=, "
                "keep only the other fields with source.select, or read it with as_numpy()."
            )
