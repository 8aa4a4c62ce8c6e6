"""Defines `HostProgram`: a pipeline's sources and host ops, compiled and ready to run."""

import copy
import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jaxdata.data.columns import blank_rows
from jaxdata.data.combining import encoded_where_unlike
from jaxdata.data.encoded import Encoded
from jaxdata.data.holding import fetch_now
from jaxdata.data.source import Source, columns_of, name_of, replaced, table_of
from jaxdata.data.views import mapped_files
from jaxdata.errors import DataError
from jaxdata.host.allocation import reuse_freed_memory, taken_over
from jaxdata.host.compiler import compile_host
from jaxdata.host.preparing import FetchStage, Held, Screen
from jaxdata.host.python_stage import PythonStage
from jaxdata.host.steps import Decode, DecodeFollower, Pad, Work
from jaxdata.io.byte_stores import Mapped
from jaxdata.io.watch import Poll
from jaxdata.ops import chain
from jaxdata.ops.alignment import aligned_scale, is_unseen
from jaxdata.ops.base import Batch, Context
from jaxdata.ops.chain import Placed
from jaxdata.ops.following import with_valid_boxes
from jaxdata.ops.kernels import InNumPy, InTensorFlow
from jaxdata.ops.sharing import shared
from jaxdata.parallel import usable_cores
from jaxdata.plan.schedule import Plan

# JAX resizes in float32, so views of more values than this would take gigabytes there.
_MOST_COPIED_VALUES = 2**25
_POLLED_FILES = 32  # How many files a single batch looks at, before it is read and after.


def graph_module(name: str) -> Any:
    """Imports a module of `jaxdata.host.graph`. This is where TensorFlow gets loaded."""
    module = importlib.import_module(f"jaxdata.host.graph.{name}")
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked after its parent had run a tf.data graph, and TensorFlow does "
            'not survive that. Start processes with multiprocessing.get_context("spawn") instead. '
            "Pipelines can be pickled and sent to them."
        )
    return module


@functools.cache
def _first_process() -> int:
    return os.getpid()


class HostProgram:
    """Makes NumPy batches. Building it checks that the rows can share a batch and fit the ops."""

    def __init__(
        self,
        sources: Sequence[Source],
        ops: Sequence[Placed],
        context: Context,
        threads: int | None = None,
        first: int = 0,
    ) -> None:
        """Compiles the ops. `first` is the place of the first source whose rows it will get."""
        # A first resize takes decoded and encoded images alike, but a Python function needs the
        # images of all sources in one form.
        has_functions = any(isinstance(op.kernel, InNumPy) for op, _ in chain.leaves(ops))
        sources = encoded_where_unlike(sources, but=() if has_functions else ["image"])
        self.sources, self._context, self.threads = sources, context, threads or usable_cores()
        self.steps = compile_host(sources, ops, context)
        left = self.steps.ops

        def in_jax(batch: Batch) -> Batch:
            return chain.run_ops(left, with_valid_boxes(batch, context), context)

        self._ops_in_jax = shared(("host", left, context), lambda: jax.jit(in_jax))
        self.python = PythonStage(sources, self.steps, self.threads, first)
        unseen = {
            (place, name): aligned_scale(source, name)
            for place, source in enumerate(sources)
            for name in context.aligned
            if is_unseen(source, name)
        }
        self.screen, self.fetch_stage = Screen(sources, self.threads, unseen), FetchStage(sources)
        # Whether Python has to fetch or check the rows of each batch before the graph reads them.
        self.prepares = bool(self.screen or self.fetch_stage)

    @property
    def programs(self) -> Sequence["HostProgram"]:
        """The program that makes each source's rows."""
        return [self] * len(self.sources)

    def for_rows(self, rows: Batch) -> "HostProgram":
        """Returns the program that makes the batch with these bookkeeping fields."""
        return self

    def dataset(
        self,
        plan: Plan,
        slots: np.ndarray,
        dims: tuple[int, ...],
        step: int,
        timed: bool = True,
        idle: bool = False,
    ) -> Any:
        """Returns the dataset of some slots' batches from `step` on, with their seconds if `timed`.

        `Work` explains `idle`.
        """
        work = dataclasses.replace(self._work, idle=True) if idle else self._work
        make = graph_module("running").planned_dataset
        return make(work, self._addresses, plan, slots, dims, step, timed)

    def read(self, rows: Batch) -> Batch:
        """Makes one batch without a stream, from the bookkeeping fields of its `[N]` rows."""
        self._poll.check()  # A shortened file must not be read at all.
        held = fetch_now(self.fetch_stage.wanted(rows)) if self.fetch_stage else {}
        program, batch = self.holding(held), {}
        screened = program.screen.check(rows)
        is_large = len(rows["_index"]) * self.steps.copied_values > _MOST_COPIED_VALUES
        # The batch must equal the stream's in every bit.
        needs_graph = self.steps.rounds_unlike_jax or self.steps.needs_tensorflow_for or is_large
        if screened.readable and needs_graph:
            addresses = self._addresses.holding(held, program.sources)
            read = graph_module("running").read_batch
            batch = program.python(read(self._work, addresses, screened.readable, program.explain))
        elif screened.readable:
            batch = program._read_in_numpy(screened.readable)
        self._poll.check()
        return screened.blanked(batch, self.python.spec)

    def feed(self, example: Batch, explain: Callable[[str], NoReturn]) -> Any:
        """Starts a `graph.running.Feed` for batches of rows like `example`."""
        return graph_module("running").Feed(self._work, self._addresses, example, explain)

    def holding(self, held: Held) -> "HostProgram":
        """Returns a program that reads the held columns in place of the fetched ones."""
        if not held:
            return self
        changed = {source: _with_held(source, held) for source in set(self.sources)}
        program, sources = copy.copy(self), [changed[source] for source in self.sources]
        program.sources, program.python = sources, copy.copy(self.python)
        program.python._sources = sources
        program.screen = self.screen.of(sources) if self.screen else self.screen
        return program

    def _read_in_numpy(self, rows: Batch) -> Batch:
        reuse_freed_memory()
        batch: Batch = {}
        for place in range(len(self.sources)):
            here = rows["_mask"] & (rows["_source"] == place)
            for name, values in self.read_fields(place, rows["_index"][here]).items():
                if here.all():
                    batch[name] = values
                elif here.any() or name not in batch:
                    blank = blank_rows(self.steps.read_spec[name], len(here))
                    batch.setdefault(name, blank)[here] = values
        if self.steps.ops or self._context.boxes:
            changed = {op.field for op, _ in chain.leaves(self.steps.ops)}
            changed |= {*self._context.annotations, "_key", "_source"}
            given = {name: x for name, x in (batch | rows).items() if name in changed}
            with jax.transfer_guard("allow"):
                made = self._ops_in_jax(given)
                batch = {
                    name: taken_over(np.asarray(made[name])) if name in made else batch[name]
                    for name in self.steps.spec
                }
        return self.python(batch | rows)

    def read_fields(self, place: int, rows: np.ndarray | range) -> Batch:
        """Reads rows of one source in NumPy, as `steps.read_spec` describes them."""
        views = table_of(self.sources[place]).views
        fields: Batch = {}
        for step in self.steps.reads:
            view = views[step.field]
            if isinstance(step, Pad):
                fields |= step.op.kernel.pad(view.take(rows), view.spec)
            else:
                fields[step.field] = view.take(rows)
        return fields

    def explain(self, rows: Batch, message: str) -> NoReturn:
        """Raises for a batch that failed in the graph, naming the row or the op at fault."""
        for place, index in zip(rows["_source"], rows["_index"], strict=True):
            if index >= 0:
                self.sources[place][index]  # Reading a damaged row in Python names it.
        functions = [
            op.name for op, _ in chain.leaves(self.steps.ops) if isinstance(op.kernel, InTensorFlow)
        ]
        if functions:
            raise ValueError(
                f"{' or '.join(functions)} failed on a batch whose rows all read well. "
                f"Check that function.\n{message}"
            )
        names = ", ".join(map(name_of, self.sources))
        raise DataError(
            f"A batch of {names} failed. Check the data with `jaxdata verify`.\n{message}"
        )

    @functools.cached_property
    def files(self) -> list[Mapped]:
        """The files that rows are read from in place."""
        return mapped_files(view for x in self.sources for view in table_of(x).views.values())

    @functools.cached_property
    def _poll(self) -> Poll:
        return Poll(self.files, _POLLED_FILES)

    @functools.cached_property
    def _work(self) -> Work:
        steps = self.steps
        foreign = frozenset(
            step.field
            for step in steps.reads
            if isinstance(step, Decode) or (isinstance(step, DecodeFollower) and step.as_images)
            for source in self.sources
            for column in columns_of(source)[step.field]
            if isinstance(column, Encoded) and not column.all_tiled
        )
        return Work(steps.reads, steps.changes, steps.spec, foreign, self.threads)

    @functools.cached_property
    def _addresses(self) -> Any:
        fields = dict.fromkeys(step.field for x in self.programs for step in x.steps.reads)
        return graph_module("memory").AddressTables(self.sources, fields)


def _with_held(source: Source, held: Held) -> Source:
    views = table_of(source).views.items()
    return replaced(source, views={k: v.holding(held) if v.is_fetched else v for k, v in views})
