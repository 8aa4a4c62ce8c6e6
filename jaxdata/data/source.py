"""Defines `Source`, the read-only table of named fields that users hold."""

import dataclasses
import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import Column, FieldSpec, describe_spec
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import make_column, make_columns, role_of
from jaxdata.data.load_calls import CallResult, LoadCall
from jaxdata.data.table import Notes, Table, group_numbers, row_numbers, row_weights
from jaxdata.data.views import View, subset_views
from jaxdata.errors import DataError, true_or_false, whole_number
from jaxdata.plan.groups import MOST_SLOTS, Groups


class Source:
    """A read-only table of named fields. `load`, `from_arrays`, `from_files` and `concat` make one.

    Any number of threads may read a source at once. It can be pickled: data in files pickles as
    its location, and unpickling raises `DataError` if those files have changed.

    >>> import jaxdata as jd
    >>> source = jd.load("sample", split="test")
    >>> len(source), source[[0, 5]]["image"].shape, source["label"].shape
    (1000, (2, 28, 28, 1), (1000,))
    """

    def __init__(self, table: Table) -> None:
        self._table = table

    @property
    def spec(self) -> dict[str, FieldSpec]:
        """The `shape` and `dtype` of one row of each field.

        A size that varies from row to row is None. Text has the dtype `str`, and bytes `bytes`.
        """
        return self._table.spec

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The name of each label, or None if the data does not name its classes."""
        return self._table.class_names

    @property
    def sizes(self) -> np.ndarray:
        """int32 `[N, 2]`: the height and width of each upright image. Nothing is decoded."""
        return self.select("image")._table.views["image"].collect(range(len(self)), image_sizes)

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        rows = f"{len(self)} rows"
        if groups := self._table.groups:
            rows += f" in {groups.count} groups by {groups.field}, take={groups.take}"
        return f"Source({self._table.name}: {rows}; {describe_spec(self.spec)})"

    def __getitem__(self, indices: Any) -> Any:
        """Copies some rows, or one whole field.

        Args:
          indices: A row's number, an array of them, a slice or a boolean mask; or a field's name.

        Returns:
          For rows, a dict with an array `[*indices.shape, ...]` for each field. For a name, that
          field's array `[N, ...]`. Text, ragged rows and images of any size are arrays of objects.
        """
        if isinstance(indices, str):
            return self.select(indices)[:][indices]
        rows = row_numbers(name_of(self), indices, len(self))
        if isinstance(rows, range) or rows.ndim == 1:
            return {name: view.take(rows) for name, view in self._table.views.items()}
        flat = self[rows.ravel()].items()
        return {k: x.reshape(rows.shape + x.shape[1:]) if rows.ndim else x[0] for k, x in flat}

    def subset(self, indices: Any) -> "Source":
        """Makes a view of some rows, without copying their data.

        Args:
          indices: Row numbers `[M]`, which may repeat; a slice; or a boolean mask `[N]`.

        Returns:
          A source of those rows, in that order.
        """
        rows = row_numbers(name_of(self), indices, len(self))
        if not isinstance(rows, range) and rows.ndim != 1:
            raise ValueError(f"subset needs a flat list of rows, found shape {rows.shape}.")
        views, weights = subset_views(dict(self._table.views), rows), self._table.weights
        weights = None if weights is None else weights[rows]
        groups = self._table.groups and self._table.groups.of_rows(rows)
        return replaced(self, views=views, weights=weights, groups=groups)

    def select(self, *fields: str) -> "Source":
        """Makes a view of some fields, without copying their data.

        Args:
          *fields: The names of one or more fields.

        Returns:
          A source of the same rows, with only those fields.
        """
        views = self._table.views
        if not fields or not set(fields) <= set(views):
            raise DataError(
                f"{name_of(self)}: asked for the fields {list(fields)}, but it has {list(views)}."
            )
        return replaced(self, views={name: views[name] for name in fields})

    def with_fields(self, /, **fields: Any) -> "Source":
        """Makes a view with fields added or replaced. The other fields are not copied.

        Args:
          **fields: For each field, an array `[N, ...]` with one entry for each row of this source;
            a list of N strings, bytes or lists; or one scalar, which serves every row. An array
            of at most 32 bits is shared, so do not change it afterwards. A mapped one stays mapped.
            `label` may also be soft: a float array `[N, classes]`.

        Returns:
          A source of the same rows. It keeps the class names, unless a new `label` exceeds them.

        Raises:
          DataError: If a field has another length or mixed values, or its name starts with `_`.

        >>> import jaxdata as jd
        >>> source = jd.load("sample", split="test").subset([7, 8, 9])
        >>> scored = source.with_fields(score=[0.1, 0.9, 0.5], origin="real")
        >>> scored.subset(scored["score"] > 0.3)["origin"].tolist()
        ['real', 'real']
        """
        name, views = name_of(self), {}
        for field, values in fields.items():
            column = make_column(name, role_of(field, values), values, len(self))
            if len(column) != len(self):
                raise DataError(
                    f"{name}: field {field!r} has {len(column)} entries, but the source has "
                    f"{len(self)} rows. Give one entry for each row, or one scalar for all of them."
                )
            views[field] = View((column,))
        return with_views(self, views)

    def joined(
        self,
        path: str | os.PathLike[str],
        *,
        partial: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        cache_bytes: float | None = None,
    ) -> "Source":
        """Makes a view with the fields that `annotate` or `jaxdata dedup` stored for these rows.

        Each result goes to its own row, wherever that is now. The rows may be a subset of those
        that were annotated, or in a concat, or in data that has grown since.

        Args:
          path: The folder or URL of the results.
          partial: Whether to leave out the rows that have no result. Otherwise they are an error.
          storage_options: For a URL: credentials and other settings, as in `load`.
          cache_bytes: For a URL: streams the results, as in `load`, and does not download them.

        Returns:
          A source with those fields added or replaced, as by `with_fields`.

        Raises:
          DataError: If the results are for other data.
        """
        # That module loads the results, so it is built on this one.
        joining = importlib.import_module("jaxdata.results.joining")
        settings = {"storage_options": storage_options, "cache_bytes": cache_bytes}
        return joining.joined(self, path, true_or_false("partial", partial), settings)

    def weighted(self, weights: Any) -> "Source":
        """Makes a view whose rows a pipeline draws with replacement, in proportion to `weights`.

        `_index` is still the row's number, and an epoch is as many draws as there are rows. The
        weights follow `subset`, `select`, `with_fields` and `concat`, but `save` leaves them out.

        Args:
          weights: `[N]` finite numbers of at least 0, not all 0. They replace any earlier weights.

        Returns:
          A source of the same rows and fields.

        >>> import jaxdata as jd
        >>> source = jd.from_arrays(label=[0, 0, 0, 1])
        >>> jd.Pipeline(source.weighted([0, 0, 0, 1]), batch_size=4).batch_at(0)["_index"].tolist()
        [3, 3, 3, 3]
        """
        return replaced(self, weights=row_weights(name_of(self), weights, len(self)))

    def grouped(self, field: str, *, take: int) -> "Source":
        """Makes a view whose examples are groups: all rows that have one value of `field`.

        A pipeline delivers every group once in an epoch. A group fills `take` adjacent slots with
        distinct rows, which are drawn anew each epoch. Only a group of fewer rows repeats some.
        `batch_size` must hold whole groups. Batches gain `_group`, each row's group in its source.

        The field is read now. The groups follow `subset`, `select`, `with_fields` and `joined`,
        also where those drop or replace the field. `len`, indexing and `save` still see plain rows.

        Args:
          field: The name of a field with one integer or text in each row.
          take: How many rows of a group to draw.

        Returns:
          A source of the same rows and fields. Any earlier groups are replaced.

        Raises:
          DataError: If there is no such field, or if the source is weighted.

        >>> import jaxdata as jd
        >>> source = jd.from_arrays(caption=["a cat", "a dog", "a cat", "a dog", "a cat"])
        >>> pairs = jd.Pipeline(source.grouped("caption", take=2), batch_size=4, shuffle=False)
        >>> pairs.batch_at(0)["caption"].tolist()
        ['a cat', 'a cat', 'a dog', 'a dog']
        """
        take = whole_number("take", take, 1, MOST_SLOTS)
        return replaced(self, groups=Groups(field, take, group_numbers(self._table, field)))


def from_arrays(**fields: Any) -> Source:
    """Makes a source of arrays and lists, with one row for each entry of their first dimension.

    Args:
      **fields: For each field, an array `[N, ...]`, or a list of N strings, bytes or lists.
        `image` is uint8 `[N, H, W, C]`, or `[N, H, W]` if grey, and `label` is integers `[N]`.
        Arrays that already have the right type are shared, so do not change them afterwards.

    Returns:
      A source of N rows. Numbers of 64 bits become 32 bits, as they do in JAX.

    Raises:
      DataError: If the fields differ in length, or one cannot be converted.

    >>> from_arrays(latent=np.zeros((2, 4)), caption=["a cat", "a dog"], tokens=[[1], [2, 3]])
    Source(from_arrays: 2 rows; latent float32 [4], caption text [], tokens int32 [?])
    """
    return make_source("from_arrays", fields)


def make_source(
    name: str, fields: Mapping[str, Any], class_names: Sequence[str] | None = None, **notes: Any
) -> Source:
    """Makes a source of columns or users' values. `notes` are the fields of `Notes`."""
    views = {field: View((column,)) for field, column in make_columns(name, fields).items()}
    names = None if class_names is None else tuple(class_names)
    return Source(Table(name, views, names, Notes(**notes)))


def table_of(source: Source) -> Table:
    """Returns what a source is made of. This is how the other packages get at its columns."""
    return source._table


def slots_of(source: Source, repeat: int) -> int:
    """Returns how many adjacent slots an example fills, if each of its rows has `repeat` copies."""
    take = groups.take if (groups := source._table.groups) else 1
    if take * repeat > MOST_SLOTS:
        raise ValueError(
            f"{name_of(source)}: take={take} with repeat={repeat} would fill {take * repeat} slots "
            f"with one group. Lower one of them, to fill at most {MOST_SLOTS}."
        )
    return take * repeat


def name_of(source: Source) -> str:
    """Returns what messages call a source."""
    return source._table.name


def replaced(source: Source, **changes: Any) -> Source:
    """Makes a source in which some attributes of the `Table` are different."""
    return Source(dataclasses.replace(source._table, **changes))


def with_views(source: Source, views: Mapping[str, View]) -> Source:
    """Adds or replaces fields. The class names stay, unless a new `label` exceeds them."""
    names = source.class_names
    if names and "label" in views and may_reach(views["label"], len(names)):
        names = None
    return replaced(source, views={**source._table.views, **views}, class_names=names)


def noted(source: Source, **notes: Any) -> Source:
    """Makes a source in which some of the `Notes` are different."""
    return replaced(source, notes=dataclasses.replace(source._table.notes, **notes))


def pickling_as(source: Source, call: LoadCall) -> Source:
    """Makes a source that pickles as `call`, which must return `columns_of` the same source."""

    def marked(field: str, view: View) -> View:
        parts = enumerate(view.parts)
        made = (
            dataclasses.replace(part, loaded_by=CallResult(call, field, n)) for n, part in parts
        )
        return View(tuple(made), view.rows)

    return replaced(source, views={k: marked(k, view) for k, view in source._table.views.items()})


def with_roles(source: Source, roles: Mapping[str, str]) -> Source:
    """Makes a source in which these fields are known to be a "mask", "boxes" or a "latent"."""
    views = dict(source._table.views)
    for field, role in roles.items():
        parts = tuple(dataclasses.replace(part, role=role) for part in views[field].parts)
        views[field] = dataclasses.replace(views[field], parts=parts)
    return replaced(source, views=views)


def roles_of(source: Source) -> dict[str, str]:
    """Returns the role of each field that is known to be a "mask", "map", "boxes" or "latent"."""

    def role(column: Column) -> str | None:
        encoded = column.decoded_from or column
        return (isinstance(encoded, Encoded) and encoded.own_role) or column.role

    views = source._table.views.items()
    return {field: found for field, view in views for found in map(role, view.parts) if found}


def columns_of(source: Source) -> dict[str, tuple[Column, ...]]:
    """Returns the columns behind each field."""
    return {field: view.parts for field, view in source._table.views.items()}


def may_reach(labels: View, count: int) -> bool:
    """Tells whether the view's columns hold a label of `count` or more, in any of their rows."""
    return any(part.layout().rows.max(initial=0) >= count for part in labels.parts)


def as_sources(caller: str, sources: Any) -> tuple[Source, ...]:
    """Checks that `sources` is a list of one or more sources."""
    found = (None,) if isinstance(sources, Source | str) else tuple(sources)
    if not found or not all(isinstance(source, Source) for source in found):
        raise TypeError(
            f"{caller} needs a list of sources, such as [jd.load(a), jd.load(b)]; "
            f"found {sources!r}."
        )
    return found


def image_sizes(column: Column, rows: np.ndarray) -> np.ndarray:
    """Returns the height and width of some images or masks of a column, as int32 `[N, 2]`."""
    sizes = np.empty((len(rows), 2), np.int32)
    sizes[:] = column.sizes(rows) if isinstance(column, Encoded) else column.spec.shape[:2]
    return sizes
