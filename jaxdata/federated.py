"""Federated learning: loads clients, and draws the cohort of clients that trains in each round.

A cohort is a function of `(seed, round)`. Changing the order of the random draws here would change
what a seed gives.
"""

import dataclasses
import functools
import itertools
import math
import os
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.data.combining import concat
from jaxdata.data.source import Source, name_of, table_of
from jaxdata.device.program import DeviceBySource
from jaxdata.errors import DataError, checked_seed, true_or_false, whole_number, whole_or_none
from jaxdata.formats.arrays import hdf5
from jaxdata.formats.paths import nodes
from jaxdata.host.program import HostProgram
from jaxdata.io import remote
from jaxdata.ops.alignment import named_context
from jaxdata.ops.base import Batch, Context
from jaxdata.ops.custom import as_ops
from jaxdata.pipeline import MAX_BATCH_SIZE
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.dividing import random_state
from jaxdata.plan.draws import row_keys
from jaxdata.run.runner import compile_programs, pickled_as_call

__all__ = ["Clients", "Cohorts", "load_clients"]


class Clients(Mapping[str, Source]):
    """A read-only mapping from each client's id to its source. `load_clients` makes one."""

    def __init__(self, union: Source, sizes: Mapping[str, int]) -> None:
        self._union, self._sizes = union, dict(sizes)
        self._ends = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))

    @property
    def union(self) -> Source:
        """One source with the rows of all clients, in the order of their ids."""
        return self._union

    @property
    def sizes(self) -> Mapping[str, int]:
        """A read-only mapping from each client's id to its number of rows."""
        return types.MappingProxyType(self._sizes)

    def shuffled_ids(self, *, seed: int) -> list[str]:
        """Puts the clients' ids in one fixed random order.

        Args:
          seed: The integer that decides the result, which is the same in every release.

        Returns:
          A list that has every id once.
        """
        ids = list(self)
        return [ids[place] for place in random_state("clients", seed).permutation(len(ids))]

    def __getitem__(self, client: str) -> Source:
        if client not in self._sizes:
            raise KeyError(
                f"{name_of(self._union)} has no client {client!r}. Its ids are strings such as "
                f"{list(itertools.islice(self, 3))}."
            )
        end = self._ends[client]
        return self._union.subset(slice(end - self._sizes[client], end))

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __repr__(self) -> str:
        return f"Clients({len(self)} of {self._union})"


def load_clients(path: str | os.PathLike[str]) -> Clients:
    """Loads the clients of an HDF5 file in TensorFlow Federated's layout, such as fed_cifar100.

    The file is converted once, into the cache. Training and test clients are in separate files, and
    the same id in both names two different clients.

    Args:
      path: One file with the arrays `/examples/<client id>/<field>`.

    Returns:
      A mapping from client id to source. The ids are sorted as strings, as TFF sorts them.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"load_clients needs the path of one HDF5 file, found {path!r}.")
    with remote.downloading() as tree:
        if len(paths := nodes(path, tree)) != 1:
            raise DataError(
                f"{path} names {len(paths)} files: {[file.name for file in paths[:4]]}. Each has "
                "clients of its own, so load one at a time."
            )
        return Clients(*hdf5.load_clients(paths[0]))


@dataclasses.dataclass(frozen=True, eq=False)
class RoundPlan:
    """Decides which client, and which of its rows, fills each entry of a cohort.

    Attributes:
      sizes: The number of rows of each client, `[all clients]`.
      shape: `(clients, steps, batch)`, the leading dimensions of a cohort.
      seed: As in `Cohorts`.
      shuffle: As in `Cohorts`.
      epochs: As in `Cohorts`.
    """

    sizes: np.ndarray
    shape: tuple[int, int, int]
    seed: int
    shuffle: bool
    epochs: int | None

    def draw(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the clients and rows of the round with this number.

        The clients are int32 `[clients]` indices into `sizes`. The rows are int32 `[clients, steps
        * batch]`, one epoch after another. In both, -1 is padding.
        """
        random = random_state("cohort", self.seed, number)
        count, total = self.shape[0], len(self.sizes)
        if self.shuffle:
            places = _sample(random, total, count)
        else:
            places = np.arange(number * count, (number + 1) * count)
        clients = np.where(places < total, places, -1).astype(np.int32)
        return clients, self._rows(clients, random)

    def _rows(self, clients: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        slots = self.shape[1] * self.shape[2]
        rows = np.full((len(clients), slots), -1, np.int32)
        for filled, client in zip(rows, clients, strict=True):
            size = int(self.sizes[client]) if client >= 0 else 0
            used = slots if self.epochs is None else min(slots, size * self.epochs)
            for start in range(0, used, size) if size else ():
                count = min(size, used - start)
                epoch = _sample(random, size, count) if self.shuffle else np.arange(count)
                filled[start : start + count] = epoch
        return rows

    def keys(self, number: int) -> np.ndarray:
        """Returns the rows' random keys, as uint32 `[clients * steps, batch, 2]`.

        Each local batch gets its own step number, so ops treat it as a batch of a pipeline.
        """
        clients, steps, batch = self.shape
        step = np.arange(clients * steps, dtype=np.uint32)[:, None]
        # The round goes in the seed, since counting local batches over all rounds would overflow.
        return row_keys(NUMPY, self.seed << 32 | number, step, np.arange(batch, dtype=np.uint32))


def _sample(random: np.random.RandomState, size: int, count: int) -> np.ndarray:
    """Draws `count` different numbers below `size`, in time that does not grow with `size`."""
    if size <= max(16 * count, 1024):
        return random.permutation(size)[:count]
    drawn = np.empty(0, np.int64)
    while len(drawn) < count:
        drawn = np.concatenate([drawn, random.randint(size, size=count + 16, dtype=np.int64)])
        drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
    return drawn[:count]


_PER_CLIENT = ("_client", "_size")


@dataclasses.dataclass(frozen=True, eq=False)
class Cohorts:
    """An immutable description of federated rounds, which is checked in full when it is built.

    A cohort is the data of the clients that take part in one round. A local batch is the batch of
    one client for one of its training steps.

    Attributes:
      clients: A mapping from id to source, or a list of sources. Some may be empty.
      clients_per_round: The number of different clients in each cohort.
      batch_size: The number of rows in a local batch.
      steps: The number of local batches for each client. The default is enough for the largest
        client to finish its `epochs`.
      epochs: The largest number of passes over a client's rows in a round. The remaining steps are
        padding. None repeats the rows until all steps are full.
      seed: Decides the clients, their rows and every random draw.
      shuffle: True draws clients and rows anew in each round. False takes each client once, in
        order, and pads the last cohort with the client -1.
      host: The ops that `at` applies.
      device: The ops that `on_device` applies.
      masks: The masks that follow `image` beside those that the load knows, as in `Pipeline`.
      boxes: Likewise, the fields of boxes.
      aligned: The further images and maps that follow `image`, as in `Pipeline`.

    >>> import jaxdata as jd
    >>> clients = jd.splits.iid(jd.load("sample"), 50, seed=0)
    >>> Cohorts(clients, clients_per_round=10, steps=5, batch_size=20).at(7)["image"].shape
    (10, 5, 20, 28, 28, 1)
    """

    clients: Mapping[Any, Source] | Sequence[Source] = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    clients_per_round: int
    batch_size: int
    steps: int | None = None
    epochs: int | None = 1
    seed: int = 0
    shuffle: bool = True
    host: Sequence[Any] = ()
    device: Sequence[Any] = ()
    masks: Sequence[str] | Mapping[str, int] = ()
    boxes: Sequence[str] = ()
    aligned: Sequence[str] | Mapping[str, bool] | None = None
    _ids: tuple[Any, ...] = dataclasses.field(init=False, repr=False)
    _plan: RoundPlan = dataclasses.field(init=False, repr=False)
    _programs: tuple[HostProgram, DeviceBySource, Context] = dataclasses.field(
        init=False, repr=False
    )

    def __post_init__(self) -> None:
        true_or_false("shuffle", self.shuffle)
        checked = {
            "clients_per_round": whole_number("clients_per_round", self.clients_per_round, 1),
            "batch_size": whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE),
            "steps": whole_or_none("steps", self.steps, 1),
            "epochs": whole_or_none("epochs", self.epochs, 1),
            "seed": checked_seed(self.seed),
            "host": as_ops("host", self.host),
            "device": as_ops("device", self.device),
        }
        vars(self).update(checked)  # The dataclass is frozen, so plain assignment would raise.
        sources = _by_id(self.clients)
        union = concat(list(sources.values()))
        context = named_context(self.batch_size, (1,), self.masks, self.boxes, self.aligned)
        programs = compile_programs([union], self.host, self.device, context)
        plan = self._planned(np.array(list(map(len, sources.values())), np.int32))
        vars(self).update(_ids=tuple(sources), _plan=plan, _programs=programs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as_call(self)

    @property
    def ids(self) -> tuple[Any, ...]:
        """The ids that `_client` indexes: the keys of a mapping of clients, or a list's indices."""
        return self._ids

    @property
    def rounds(self) -> int | None:
        """The number of rounds that cover every client once if `shuffle=False`, and else None."""
        return None if self.shuffle else math.ceil(len(self._ids) / self.clients_per_round)

    def at(self, round: int) -> Batch:
        """Computes the cohort of any round, and applies the host ops.

        Args:
          round: The round's number, from 0. With `shuffle=False` it must be below `rounds`.

        Returns:
          A dict of NumPy arrays. The clients' fields are `[clients_per_round, steps, batch_size,
          ...]`, and so are `_index` (the row within its client), `_source` (always 0), `_mask`
          (false on padding) and `_key`. `_client` (an index into `ids`) and `_size` (the client's
          number of rows) are `[clients_per_round]`.
        """
        plan = self._plan
        number = whole_number("round", round, 0, (self.rounds or 2**31) - 1)
        clients, index = plan.draw(number)
        mask = index >= 0
        rows = {
            "_index": np.where(mask, index + self._starts[clients, None], -1).ravel(),
            "_source": np.zeros(index.size, np.int32),
            "_mask": mask.ravel(),
            "_key": plan.keys(number).reshape(-1, 2),
        }
        flat = self._programs[0].read(rows) | {"_index": index.ravel()}
        cohort = {name: x.reshape(plan.shape + x.shape[1:]) for name, x in flat.items()}
        return cohort | {"_client": clients, "_size": np.where(clients < 0, 0, plan.sizes[clients])}

    def on_device(self, cohort: Batch) -> Batch:
        """Applies the device ops. It is a pure function, so it works in `jit`, `vmap` and `pmap`.

        The ops see one local batch at a time, so those that combine rows never pair two clients.

        Args:
          cohort: A result of `at`, `[clients, steps, batch, ...]`. It may also be one client of
            that, `[steps, batch, ...]`, or one local batch, `[batch, ...]`.

        Returns:
          A dict of the fields after the ops, with the same leading dimensions.
        """
        rows = {name: values for name, values in cohort.items() if name not in _PER_CLIENT}
        return {**cohort, **self._on_local_batches(rows)}

    @functools.cached_property
    def _on_local_batches(self) -> Any:
        def apply(rows: Batch) -> Batch:
            run: Any = self._programs[1]
            for _ in range(np.ndim(rows.get("_key", ())) - 2):
                run = jax.vmap(run)
            return run(rows)

        return jax.jit(apply)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """The index of each client's first row in the concatenation of all clients."""
        return np.cumsum(self._plan.sizes, dtype=np.int32) - self._plan.sizes

    def _planned(self, sizes: np.ndarray) -> RoundPlan:
        if self.shuffle and self.clients_per_round > len(sizes):
            raise ValueError(
                f"clients_per_round={self.clients_per_round}, but there are {len(sizes)} clients "
                "and none is drawn twice in a round. Ask for fewer."
            )
        if self.steps is None and self.epochs is None:
            raise ValueError("With epochs=None a client never runs out of rows, so give steps=.")
        steps = self.steps or math.ceil(int(sizes.max()) * (self.epochs or 1) / self.batch_size)
        shape = (self.clients_per_round, steps, self.batch_size)
        if math.prod(shape) > MAX_BATCH_SIZE:
            raise ValueError(
                f"A cohort of [clients_per_round, steps, batch_size] = {list(shape)} has over "
                f"{MAX_BATCH_SIZE} rows. Lower one of the three."
            )
        return RoundPlan(sizes, shape, self.seed, self.shuffle, self.epochs)


def _by_id(clients: Any) -> dict[Any, Source]:
    """Checks the `clients` of `Cohorts`, and returns each one's source under its id."""
    listed = enumerate(clients) if isinstance(clients, list | tuple) else ()
    sources = dict(clients.items() if isinstance(clients, Mapping) else listed)
    if not sources or not all(isinstance(source, Source) for source in sources.values()):
        raise TypeError(
            f"clients must be a list or a mapping of one or more sources, found {clients!r:.200}. "
            "Make one with jd.federated.load_clients or a function of jd.splits."
        )
    if any(table_of(client).weights is not None for client in sources.values()):
        raise ValueError(
            "A client is weighted, but cohorts take each client's rows in whole epochs. Keep "
            "the weights in a field with source.with_fields, and use them in the loss."
        )
    if any(table_of(client).groups for client in sources.values()):
        raise ValueError(
            "A client is grouped, but cohorts take each client's rows in whole epochs. Make the "
            "clients from the source before it is grouped, or give a client its own Pipeline."
        )
    return sources
