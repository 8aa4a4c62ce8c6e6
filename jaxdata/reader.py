"""`Reader`: sources and host ops, checked together. It turns planned rows into NumPy batches."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.errors import DataError
from jaxdata.ops.base import Batch, Context, Op
from jaxdata.ops.chain import blamed_on, run_ops, runs
from jaxdata.sources.source import Source, require_same_spec
from jaxdata.sources.table import FieldSpec

Spec = dict[str, FieldSpec]
_BOOKKEEPING = {
    "_index": FieldSpec((), np.dtype(np.int32)),
    "_source": FieldSpec((), np.dtype(np.int32)),
    "_mask": FieldSpec((), np.dtype(bool)),
    "_key": FieldSpec((2,), np.dtype(np.uint32)),
}


def host_module(name: str) -> Any:
    """A module of `jaxdata.host`. This is where TensorFlow gets loaded."""
    return importlib.import_module(f"jaxdata.host.{name}")


class Reader:
    """Checks, when it is built, that the rows can share a batch and that every op fits them."""

    def __init__(
        self, sources: Sequence[Source], host: Sequence[Op], device: Sequence[Op], context: Context
    ) -> None:
        self.sources, self.host, self.device, self.context = sources, host, device, context
        _check_placement(host, device)
        for source in sources:
            if not len(source):
                raise DataError(f"{source._name} is empty: it has 0 rows. Give it at least one.")
            require_same_spec(sources[0]._name, sources[0].spec, source._name, source.spec)
        self.runs = list(runs(host))
        self.specs = [sources[0].spec]
        for run in self.runs:
            self.specs.append(self._after(run, self.specs[-1]))
        self.on_device = jax.jit(lambda batch: run_ops(device, batch, context, len(host)))
        self.check_device_share(context.batch_size)

    def check_device_share(self, rows: int) -> None:
        """Raises unless the device ops work on this many rows at a time."""
        jax.eval_shape(self.on_device, self.abstract_batch(rows))

    @property
    def needs_graph(self) -> bool:
        """Whether only TensorFlow can do the host's work."""
        return any(op.tensorflow for op in self.host)

    @functools.cached_property
    def stages(self) -> Any:
        """The host's work as TensorFlow ops."""
        return host_module("stages").Stages(self.sources, self.runs, self.specs)

    def abstract_batch(self, rows: int, spec: Spec | None = None) -> Batch:
        """Shapes and dtypes of a batch; by default, one after the host ops."""
        fields = (spec or self.specs[-1]) | _BOOKKEEPING
        return {
            k: jax.ShapeDtypeStruct((rows, *shape), dtype) for k, (shape, dtype) in fields.items()
        }

    def read(self, rows: Batch) -> Batch:
        """The batch for the bookkeeping fields of `[N]` rows, at once and with no stream."""
        if self.needs_graph:
            return self._read_in_graph(rows)
        size = len(rows["_index"])
        batch = {k: np.zeros((size, *shape), dtype) for k, (shape, dtype) in self.specs[0].items()}  # type: ignore[arg-type]
        for place, source in enumerate(self.sources):
            here = np.flatnonzero(rows["_mask"] & (rows["_source"] == place))
            for name, values in source[rows["_index"][here]].items():
                batch[name][here] = values
        if self.host:
            batch["image"] = np.array(self._host_twins(batch["image"], rows["_key"]))
        return batch | rows

    @functools.cached_property
    def _host_twins(self) -> Any:
        return jax.jit(
            lambda image, key: run_ops(self.host, {"image": image, "_key": key}, self.context)[
                "image"
            ]
        )

    @functools.cached_property
    def _read_in_graph(self) -> Any:
        return host_module("graph").reader(self.stages)

    def _after(self, run: Any, spec: Spec) -> Spec:
        ops = [op for _, op in run]
        if ops[0].tensorflow:
            with blamed_on(run):
                return host_module("stages").result_spec(ops[0], spec)
        image = spec.get("image")
        if image and (image.dtype != np.uint8 or len(image.shape) != 3):
            raise ValueError(
                f"On the host, {ops[0]} needs uint8 [H, W, C]; found {image}. Move it to device=."
            )
        batch = jax.eval_shape(
            lambda b: run_ops(ops, b, self.context), self.abstract_batch(1, spec)
        )
        return {name: FieldSpec(batch[name].shape[1:], batch[name].dtype) for name in spec}


def _check_placement(host: Sequence[Op], device: Sequence[Op]) -> None:
    for op in host:
        if op.apply:
            raise ValueError(
                f"{op} runs in JAX, so it cannot be in host=. Move it to device=, or write it in "
                "TensorFlow and wrap it in ops.tensorflow()."
            )
    for op in device:
        if op.tensorflow:
            raise ValueError(
                f"{op} runs in TensorFlow, so it cannot be in device=. Move it to host=."
            )
