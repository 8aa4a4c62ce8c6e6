"""What Python does to a batch after the graph: it reads text, and runs `ops.numpy` functions."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata import parallel
from jaxdata.data.columns import (
    BYTES,
    TEXT,
    Column,
    FieldSpec,
    Ragged,
    RowSpec,
    blank_rows,
    is_fixed,
    is_number,
)
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, name_of, table_of
from jaxdata.data.views import View
from jaxdata.host.compiler import HostSteps
from jaxdata.ops import chain
from jaxdata.ops.base import Batch, field
from jaxdata.ops.chain import Placed
from jaxdata.ops.nesting import copy_draws, require_copies, the_image
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws
from jaxdata.plan.schedule import BOOKKEEPING


class PythonStage:
    """Completes the batches of the graph. `spec` describes a row of its results.

    Building it calls the user's functions on a few rows of the source `first`, to learn which
    fields they return.
    """

    def __init__(
        self, sources: Sequence[Source], steps: HostSteps, threads: int, first: int = 0
    ) -> None:
        self._sources, self._steps, self._threads = sources, steps, threads
        self._functions = list(chain.leaves(steps.functions))
        self.spec = steps.spec | steps.varying
        if self._functions:
            self.spec = self._trial(first)
            for place in {source for _, source in self._functions if source}:
                if (other := self._trial(place)) != self.spec:
                    raise ValueError(
                        f"{self._names} gives rows of {_shown(other)} for source {place}, but of "
                        f"{_shown(self.spec)} for source 0. Return the same fields for all sources."
                    )

    @property
    def is_slow(self) -> bool:
        """Whether it runs functions or decodes images, which is worth doing on threads."""
        has_images = any(x.shape[1:2] == (None,) for x in self._steps.varying.values())
        return bool(self._functions) or has_images

    def __call__(self, batch: Batch) -> Batch:
        """Completes a batch from the graph, which has one leading dimension."""
        size, real = len(batch["_mask"]), np.flatnonzero(batch["_mask"])
        if not self.is_slow:
            return batch | self._read_varying(batch, real)
        seeds = [_seeds(op, batch["_key"]) for op, _ in self._functions]
        result = {name: blank_rows(spec, size) for name, spec in self.spec.items()}

        def one(slot: int) -> None:
            source, index = int(batch["_source"][slot]), int(batch["_index"][slot])
            example = {name: batch[name][slot] for name in self._steps.spec}
            views, row = table_of(self._sources[source]).views, range(index, index + 1)
            example |= {name: views[name].take(row)[0] for name in self._steps.varying}
            example = self._applied(example, source, index, [seed[slot] for seed in seeds])
            where = f"row {index} of {name_of(self._sources[source])}"
            for name, value in self._checked(example, where).items():
                result[name][slot] = value

        group = max(1, size // (4 * self._threads))
        for _ in parallel.ordered_map(one, real.tolist(), group, threads=self._threads):
            pass
        return result | {name: batch[name] for name in BOOKKEEPING if name in batch}

    @property
    def _names(self) -> str:
        return ", ".join(op.name for op, _ in self._functions)

    def _read_varying(self, batch: Batch, real: np.ndarray) -> Batch:
        """Reads the fields that the graph cannot hold, in the slots `real`."""
        size, sources = len(batch["_mask"]), batch["_source"][real]
        fields = {name: blank_rows(spec, size) for name, spec in self._steps.varying.items()}
        for place in np.unique(sources) if fields else ():
            slots, views = real[sources == place], table_of(self._sources[place]).views
            for name, values in fields.items():
                values[slots] = views[name].take(batch["_index"][slots])
        return fields

    def _applied(self, example: Batch, source: int, index: int, seeds: Sequence[Any]) -> Batch:
        """Runs the functions on one example."""
        shown = {"_index": np.int32(index), "_source": np.int32(source)}
        for (op, only), seed in zip(self._functions, seeds, strict=True):
            if only in (None, source):
                try:
                    example = _called(op, seed, example, shown)
                except Exception as error:
                    name = name_of(self._sources[source])
                    error.add_note(f"Raised by the op {op.name}, on row {index} of {name}.")
                    raise
        return example

    def _trial(self, source: int) -> RowSpec:
        """Calls the functions on a few rows of a source, to learn the fields that they return.

        A field goes on varying in size only if every call hands it back untouched. A function that
        pads only where needed would do that to some rows, so short and long ones are both tried.
        """
        views, rows = table_of(self._sources[source]).views, {0}
        some = np.linspace(0, len(self._sources[source]) - 1, 1024, dtype=int)
        for name in self._steps.varying:
            sizes = views[name].collect(some, _row_sizes)
            rows |= {int(some[sizes.argmin()]), int(some[sizes.argmax()])}
        first, *others = (self._trial_row(source, row) for row in sorted(rows))
        for other in others:
            varying = (name for name in other if name in first and None in first[name].shape)
            first |= {name: other[name] for name in varying if is_fixed(other[name])}
        return first

    def _trial_row(self, source: int, row: int) -> RowSpec:
        stored = self._sources[source].spec
        first = {k: _trial_value(x, row) for k, x in table_of(self._sources[source]).views.items()}
        example = {name: first[name] for name in self._steps.varying}
        for name, (shape, dtype) in self._steps.spec.items():
            # Running the graph would take seconds, so the trial gets the row's own values instead.
            usable = name in stored and stored[name].dtype == dtype and np.size(first[name])
            value = np.resize(first[name], shape) if usable else np.zeros(shape, dtype)
            example[name] = value[()]
        given = dict(example)
        spec = {}
        seeds = [[0] * max(op.copies, 1) for op, _ in self._functions]
        for name, value in self._applied(example, source, row, seeds).items():
            if isinstance(value, str | bytes):
                spec[name] = TEXT if isinstance(value, str) else BYTES
            elif name in self._steps.varying and value is given[name]:
                spec[name] = self._steps.varying[name]
            else:
                array = self._as_numbers(name, value, f"row {row}")
                narrow = np.dtype(np.float32 if array.dtype.kind == "f" else np.int32)
                spec[name] = FieldSpec(array.shape, array.dtype if array.itemsize <= 4 else narrow)
        return spec

    def _checked(self, example: Batch, where: str) -> Batch:
        """Raises unless a function's result has the fields that it had in the trial."""
        if example.keys() != self.spec.keys():
            raise ValueError(
                f"{self._names} returned the fields {list(example)} for {where}, but "
                f"{list(self.spec)} at first. Return the same fields for every row."
            )
        for name, spec in self.spec.items():
            if not is_fixed(spec):
                self._check_varying(name, example[name], where)
                continue
            array = self._as_numbers(name, example[name], where)
            loses = array.dtype != spec.dtype and spec.dtype.kind in "iub"
            if array.shape != spec.shape or (loses and (array.astype(spec.dtype) != array).any()):
                raise ValueError(
                    f"{self._names} returned {name!r} as {FieldSpec(array.shape, array.dtype)} for "
                    f"{where}, which does not fit the {spec} of its first result. Pad or resize "
                    "every row to one shape, and give all one dtype of at most 32 bits."
                )
        return example

    def _check_varying(self, name: str, value: Any, where: str) -> None:
        spec = self.spec[name]
        if not isinstance(value, np.ndarray if spec.shape else str if spec == TEXT else bytes):
            raise ValueError(
                f"{self._names} returned {name!r} as {value!r:.60} for {where}, but as {spec} at "
                "first. Return the same kind of value for every row."
            )

    def _as_numbers(self, name: str, value: Any, where: str) -> np.ndarray:
        with contextlib.suppress(ValueError):  # The rows of a nested list may differ in length.
            if is_number((array := np.asarray(value)).dtype):
                return array
        raise ValueError(
            f"{self._names} returned {name!r} as {value!r:.60} for {where}. "
            "Return text, bytes, or numbers of one shape."
        )


def _seeds(op: Placed, key: np.ndarray) -> np.ndarray:
    """Returns the seeds of a function's generators, as `[N, calls for each row, 4]`."""
    draws = op.draws(copy_draws(Draws(NUMPY, key), op.copies))
    return draws.bits("key", (4,)).reshape(len(key), -1, 4)


def _called(op: Placed, seeds: Sequence[Any], example: Batch, shown: Batch) -> Batch:
    """Calls a function on an example, or on each copy in a view."""

    def call(seed: Any, given: Batch) -> Batch:
        return _as_example(op.kernel.function(np.random.default_rng(seed), given))

    if not op.copies:
        return op.on_field(lambda given: call(seeds[0], given), example | shown)
    require_copies(op.field, np.shape(field(example, op.field)), op.copies)
    pairs = zip(seeds, example[op.field], strict=True)
    made = [the_image(call(seed, {"image": copy, **shown})) for seed, copy in pairs]
    if len(shapes := {np.shape(copy) for copy in made}) > 1:
        raise ValueError(f"The copies have the shapes {sorted(shapes)}. Give them all one shape.")
    return example | {op.field: np.stack(made)}


def _trial_value(view: View, row: int) -> Any:
    """Returns a row's value, or a black image in place of a damaged one that batches will mask."""
    column, local = view.locate(row)
    is_lenient = isinstance(column, Encoded) and column.unchecked == "mask"
    if is_lenient and not column.are_sound(np.array([local]), 1)[0]:
        return np.zeros((column.records.height[local], column.records.width[local], 3), np.uint8)
    return view.take(range(row, row + 1))[0]


def _row_sizes(column: Column, rows: np.ndarray) -> np.ndarray:
    if isinstance(column, Encoded):
        return column.records.height[rows] * column.records.width[rows]
    return column.lengths[rows] if isinstance(column, Ragged) else np.zeros(len(rows), np.int64)


def _as_example(result: Any) -> Batch:
    if not isinstance(result, Mapping):
        raise ValueError(
            f"The function returned {type(result).__name__}. Return a flat dict, such as "
            "{**example, 'image': new_image}."
        )
    return {name: value for name, value in result.items() if name not in BOOKKEEPING}


def _shown(spec: RowSpec) -> dict[str, str]:
    return {name: str(row) for name, row in spec.items()}
