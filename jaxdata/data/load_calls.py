"""Pickles loaded columns as the call that loaded them.

A format may keep its columns in the cache or in memory, as it does for a folder's labels. The
location of a cache entry says nothing about whether the user's files have changed, and another
machine does not have it. So unpickling loads the data again, and compares versions.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdata.data.columns import Column
from jaxdata.errors import DataError
from jaxdata.io.byte_stores import changed_since_pickling
from jaxdata.io.disk import digest

Columns = Mapping[str, Sequence[Column]]


@dataclasses.dataclass(frozen=True, eq=False)
class LoadCall:
    """A call that returns the columns of each field. Unpickling it gives the call's result.

    Pickle remembers objects, so the call is made only once for all the columns that refer to it.
    A `version` is used in place of those of the columns. Downloaded data needs one, because each
    machine's copy has times of its own.
    """

    name: str
    function: Callable[..., Columns]
    arguments: tuple[Any, ...]
    version: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _call_again, (self.name, self.function, self.arguments)


class CallResult(NamedTuple):
    """A column's place in the result of a call. With `rows`, it is only those rows of that one."""

    call: LoadCall
    field: str
    part: int
    rows: range | None = None

    def cut(self, rows: range) -> "CallResult":
        """Returns the place of some of the column's rows."""
        return self._replace(rows=self.rows[rows.start : rows.stop] if self.rows else rows)


class _Reference(NamedTuple):
    """Consecutive columns of one call. After unpickling, `loaded` is that call's result."""

    loaded: Any
    name: str
    field: str
    first: int
    length: int
    version: str
    rows: range | None


def to_references(columns: Sequence[Column]) -> list[Any]:
    """Replaces the columns that a call has loaded with small references to that call."""

    def group_of(pair: tuple[int, Column]) -> Any:
        place, result = pair[0], pair[1].loaded_by
        return result and (result.call, result.field, result.part - place, result.rows)

    items: list[Any] = []
    for key, pairs in itertools.groupby(enumerate(columns), group_of):
        group = [column for _, column in pairs]
        if key:
            call, field, first, rows = group[0].loaded_by
            group = [_Reference(call, call.name, field, first, len(group), _version(group), rows)]  # type: ignore[list-item]
        items += group
    return items


def from_references(items: Sequence[Any]) -> Iterator[Column]:
    """Undoes `to_references` after unpickling. Raises if the data is not what it was."""
    for item in items:
        if not isinstance(item, _Reference):
            yield item
            continue
        columns = item.loaded.get(item.field, ())[item.first : item.first + item.length]
        columns = [x if item.rows is None else x.cut(item.rows) for x in columns]
        if _version(columns) != item.version:
            raise changed_since_pickling(item.name, f"the field {item.field!r} is different")
        yield from columns


def _version(columns: Sequence[Column]) -> str:
    def of(column: Column) -> Any:
        if column.loaded_by and column.loaded_by.call.version:
            return column.loaded_by.call.version
        return column.version if column.decoded_from is None else column.decoded_from.version

    return digest(list(map(of, columns)))


def _call_again(name: str, function: Callable[..., Columns], arguments: tuple[Any, ...]) -> Columns:
    try:
        return function(*arguments)
    except DataError as error:
        raise changed_since_pickling(name, str(error)) from None
