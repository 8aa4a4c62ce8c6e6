"""Defines `Pipeline`, which describes batches as a pure function of `(seed, step)`."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.data.combining import Mix
from jaxdata.data.source import Source, slots_of
from jaxdata.device.placement import row_sharding, split_over
from jaxdata.device.resident import Resident
from jaxdata.errors import checked_seed, one_of, whole_number, whole_or_none
from jaxdata.ops.alignment import aligned_argument, named_context
from jaxdata.ops.base import Batch
from jaxdata.ops.custom import as_ops
from jaxdata.plan.schedule import PER_HOST, Plan, host_share
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.run.runner import Runner, pickled_as_call
from jaxdata.state import Start
from jaxdata.stream import Stream

MAX_BATCH_SIZE = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """A frozen description of a stream of batches, checked in full when it is built.

    A batch is a dict of the source's fields, with four more: `_index` is each row's number in its
    source, `_source` that source's place in the mix, `_mask` is False on padding, and `_key` is
    what the row's ops draw from. With a grouped source there is also `_group`, the number of the
    row's group. A pipeline can be pickled, also after it has streamed.

    Attributes:
      data: A source, or a `mix` of sources.
      batch_size: The number of rows in the global batch, over all hosts.
      seed: Decides the order of the rows and every random draw.
      shuffle: True for a fresh permutation of all rows in each epoch, False, or a `BlockShuffle`.
      epochs: The number of passes over the first source, or None for no end. The last batch is
        padded to full size. In a mix with `rounding="step"`, every source makes that many passes.
      repeat: How many adjacent slots of a batch each example fills, each with its own
        augmentation. One number, or one for each source. In a group, each row gets these copies.
      per_host: How hosts divide a source: "shard", "reseed" or "replicate", as docs/hosts.md
        explains. One value, or one for each source.
      host: The ops that run on the host, in the tf.data graph.
      device: The ops that run on the accelerator, in JAX.
      masks: The integer fields `[H, W]` or `[H, W, 1]` that follow `image` through every geometric
        op. Padding gets the class 255. A dict from name to class chooses another fill.
      boxes: The float32 fields `[K, 4]` that follow `image` too, as `(ymin, xmin, ymax, xmax)` from
        0 to 1. Each gains a field `<name>_valid`, as docs/masks.md explains. Fields that
        the load knows to be masks or boxes follow without being named.
      aligned: The further images and maps `[H, W]` or `[H, W, C]` that follow `image`, and are
        resampled as it is. Their size may be a whole multiple of its size, as docs/aligned.md
        explains. A geometric op is refused if a field that is not named has the image's size or
        looks like boxes. `[]` says that no further field follows, and a dict from name to True or
        False says it of single fields.
      threads: How many threads do the host's work. The default is one for each core that this
        process may use, given its affinity and its cgroup's quota. It never changes a batch.
      ray_workers: How many Ray actors make this host's batches for `as_numpy`, `for_jit` and
        `for_pmap`, each with `threads` threads. It uses this process's Ray connection, or else
        RAY_ADDRESS, as docs/ray.md explains. It never changes a batch.
      _continues: The state that `continued` was given. Do not pass it yourself.
      _advice: What a recipe adds to the error for a state that does not fit. Do not pass it either.

    >>> import jaxdata as jd
    >>> train = Pipeline(jd.load("sample"), batch_size=64, host=[jd.ops.pad_crop(2)])
    >>> train.batch_at(10**9)["image"].shape
    (64, 28, 28, 1)
    """

    data: Source | Mix
    _: dataclasses.KW_ONLY
    batch_size: int
    seed: int = 0
    shuffle: bool | BlockShuffle = True
    epochs: int | None = None
    repeat: int | Sequence[int] = 1
    per_host: str | Sequence[str] = "shard"
    host: Sequence[Any] = ()
    device: Sequence[Any] = ()
    masks: Sequence[str] | Mapping[str, int] = ()
    boxes: Sequence[str] = ()
    aligned: Sequence[str] | Mapping[str, bool] | None = None
    threads: int | None = None
    ray_workers: int | None = None
    _continues: Any = dataclasses.field(default=None, repr=False)
    _advice: str = dataclasses.field(default="", repr=False)
    _runner: Runner = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.data, Source | Mix):
            raise TypeError(
                f"data must be a source or a mix, found {type(self.data).__name__}. "
                "Make one with jd.load, jd.from_arrays or jd.mix."
            )
        if not isinstance(self.shuffle, bool | np.bool_ | BlockShuffle):
            raise TypeError(
                f"shuffle must be True, False or a BlockShuffle; found {self.shuffle!r}."
            )
        data = self.data if isinstance(self.data, Mix) else Mix((self.data,), (1.0,))
        repeats = tuple(
            whole_number("repeat", r, 1, 4096) for r in _each("repeat", self.repeat, data)
        )
        modes = tuple(
            one_of("per_host", m, PER_HOST) for m in _each("per_host", self.per_host, data)
        )
        planning: dict[str, Any] = {
            "batch_size": whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE),
            "seed": checked_seed(self.seed),
            "epochs": whole_or_none("epochs", self.epochs, 1),
            "shuffle": self.shuffle,
        }
        host, device = as_ops("host", self.host), as_ops("device", self.device)
        slots = tuple(map(slots_of, data.sources, repeats))
        context = named_context(planning["batch_size"], slots, self.masks, self.boxes, self.aligned)
        runner = Runner(
            data.sources,
            host,
            device,
            context,
            whole_or_none("threads", self.threads, 1, 4096),
            whole_or_none("ray_workers", self.ray_workers, 1, 4096),
            self._continues,
            self._advice,
            weights=data.weights,
            rounding=data.rounding,
            repeats=slots,
            per_host=modes,
            **planning,
        )
        # The class is frozen, so the checked copies of its arguments are stored through `vars`.
        vars(self).update(planning, host=host, device=device, _runner=runner)
        vars(self).update(masks=dict(context.masks), boxes=context.boxes)
        vars(self).update(aligned=None if self.aligned is None else aligned_argument(context))
        vars(self).update(repeat=repeats if np.ndim(self.repeat) else repeats[0])
        vars(self).update(per_host=modes if np.ndim(self.per_host) else modes[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as_call(self)

    @property
    def quotas(self) -> tuple[float, ...]:
        """How many rows each source has in a global batch; on average, unless they are fixed."""
        return self._runner.plan().quotas

    @property
    def steps(self) -> int | None:
        """The number of the step after the last batch, or None if they never end."""
        return None if self.epochs is None else self._runner.plan().steps

    def continued(self, state: Mapping[str, Any]) -> "Pipeline":
        """Makes this pipeline go on where another one's stream stopped.

        Each source keeps its place in its epoch, whatever weights, batch size, repeats, ops or host
        count changed. A source may also have grown: its epoch then ends at the size that it began
        with, and the new rows join the next. If nothing changed, neither do the batches.

        Args:
          state: What `Stream.state` or `state_at` returned, of any version.

        Returns:
          A pipeline whose first step is the state's step. Its streams start there by default.

        Raises:
          ValueError: If the seed, the shuffle or the number of sources differs, or if the data has
            changed in another way than by growing.

        >>> import jaxdata as jd
        >>> data = jd.from_arrays(value=np.arange(10))
        >>> state = Pipeline(data, batch_size=2, shuffle=False).state_at(3)
        >>> larger = Pipeline(data, batch_size=3, shuffle=False).continued(state)
        >>> larger.batch_at(3)["value"].tolist()
        [6, 7, 8]
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"continued needs what stream.state() returned; found {state!r}.")
        return dataclasses.replace(self, _continues=copy.deepcopy(state))

    def as_numpy(
        self,
        batch_dims: Sequence[int] | None = None,
        *,
        start: Start = 0,
        process_index: int | None = None,
        process_count: int | None = None,
    ) -> Stream:
        """Streams this host's share of each batch as NumPy arrays, after the host ops.

        Args:
          batch_dims: The leading dimensions of each field. Their product is this host's share of
            `batch_size`, and by default they are that one number.
          start: The step to start at, or a state from `Stream.state`.
          process_index: Which host's share to read. The default is JAX's own index, and all hosts
            must then open the stream together.
          process_count: How many hosts share each batch. The default is JAX's count.

        Returns:
          A stream of dicts of arrays `[*batch_dims, ...]`. Text and ragged fields are arrays of
          objects.

        >>> import jaxdata as jd
        >>> with Pipeline(jd.load("sample"), batch_size=64).as_numpy((4, 16)) as stream:
        ...     next(stream)["image"].shape
        (4, 16, 28, 28, 1)
        """
        share = self._host_share(batch_dims, start, process_index, process_count)
        return self._runner.stream(*share)

    def as_dataset(
        self,
        batch_dims: Sequence[int] | None = None,
        *,
        start: Start = 0,
        process_index: int | None = None,
        process_count: int | None = None,
    ) -> Any:
        """Gives the batches of `as_numpy` as a `tf.data.Dataset`.

        The dataset reads this process's memory, so it cannot be sent to another one. It takes only
        numbers of a fixed shape, and no `ops.numpy`. Unlike a stream, it does not notice a file
        that is overwritten in place after this call.

        Args:
          batch_dims: The leading dimensions of each field, as in `as_numpy`.
          start: The step to start at, or a state from `Stream.state`.
          process_index: Which host's share to read. The default is JAX's own index.
          process_count: How many hosts share each batch. The default is JAX's count.

        Returns:
          A dataset of dicts of tensors `[*batch_dims, ...]`.
        """
        share = self._host_share(batch_dims, start, process_index, process_count)
        return self._runner.dataset(*share)

    def on_device(self, batch: Batch) -> Batch:
        """Applies the device ops. It is a pure function, for use under `jit`, `pmap` or `vmap`.

        Args:
          batch: A whole batch from `as_numpy` or `batch_at`, with its `_key`. Its fields are
            `[..., rows, ...]`, with any leading dimensions.

        Returns:
          A dict of JAX arrays with the same leading dimensions.

        >>> import jaxdata as jd
        >>> train = Pipeline(jd.load("sample"), batch_size=8, device=[jd.ops.to_float()])
        >>> train.on_device(train.batch_at(0))["image"].dtype
        dtype('float32')
        """
        return self._runner.device(batch)

    def for_pmap(self, *, start: Start = 0, stack: int | None = None) -> Stream:
        """Streams batches to this host's devices, in the form that `jax.pmap` takes.

        Args:
          start: The step to start at, or a state from `Stream.state`.
          stack: How many successive batches to give at once, as in `for_jit`.

        Returns:
          A stream of prefetched dicts of arrays `[local devices, rows per device, ...]`, with the
          device ops done. With `stack`, they are `[local devices, stack, rows per device, ...]`.
        """
        sharding = row_sharding(split_over(jax.devices()), self.batch_size)
        (rows,) = sharding.shard_shape((self.batch_size,))
        first = jax.process_index() * jax.local_device_count()
        starts = {device: place * rows for place, device in enumerate(jax.local_devices(), first)}
        return self._runner.deliver(starts, rows, start, None, stack)

    def for_jit(
        self, sharding: Any = None, *, start: Start = 0, stack: int | None = None
    ) -> Stream:
        """Streams global batches to the devices, in the form that `jax.jit` takes.

        Args:
          sharding: A `NamedSharding` that splits only the rows, or one device. By default the rows
            are split over all devices, on the mesh of `jax.set_mesh` if there is one.
          start: The step to start at, or a state from `Stream.state`.
          stack: How many successive batches to give at once, for `scan`. The state still counts
            steps, and batches of padding fill up the last stack of a pipeline that ends.

        Returns:
          A stream of prefetched dicts of arrays `[batch_size, ...]`, with the device ops done. With
          `stack`, they are `[stack, batch_size, ...]`.

        >>> import jaxdata as jd
        >>> with Pipeline(jd.load("sample"), batch_size=64).for_jit(start=1000) as stream:
        ...     next(stream)["image"].shape
        (64, 28, 28, 1)
        """
        sharding = row_sharding(sharding, self.batch_size)
        held = sharding.addressable_devices_indices_map((self.batch_size,))
        starts = {d: held[d][0].start or 0 for d in sharding.mesh.devices.flat if d in held}
        (rows,) = sharding.shard_shape((self.batch_size,))
        return self._runner.deliver(starts, rows, start, sharding, stack)

    def batch_at(self, step: int) -> Batch:
        """Makes the batch of any step at once, without a stream.

        Args:
          step: The batch's number: from 0, or from the step at which the pipeline was continued.

        Returns:
          The global batch after the host ops, as a dict of NumPy arrays `[batch_size, ...]`.
        """
        plan = self._runner.plan()
        step = whole_number("step", step, plan.first_step, plan.steps - 1)
        return self._runner.host.read(plan.rows_at(step, np.arange(self.batch_size)))

    def state_at(self, start: Start) -> dict[str, Any]:
        """Makes a stream's state without opening a stream, or checks a saved one.

        Args:
          start: The step that the stream would deliver next, or a state of any version.

        Returns:
          What `Stream.state` would return there.

        Raises:
          ValueError: If `start` is a state of another pipeline. The message says what differs.
        """
        plan = self._runner.plan(start=start)
        return self._runner.identity(plan).state_at(self._runner.begin(plan, start, False))

    def resident(
        self, sharding: Any = None, *, for_pmap: bool = False, seeds: Sequence[int] | None = None
    ) -> Resident:
        """Copies the data to every device, where `batch_at` then makes batches with no host work.

        Args:
          sharding: How the rows of those batches are split, as in `for_jit`.
          for_pmap: Whether to keep the data as this host's own arrays. On several hosts, `pmap`
            takes only those.
          seeds: One seed for each member of an ensemble, which all use the one copy of the data.
            `batch_at(step, member=i)` is then this pipeline's batch under the seed `seeds[i]`.

        Returns:
          A `Resident`, to pass to your function as an argument.

        Raises:
          MemoryError: If the data does not fit on each device.
        """
        if seeds is not None:
            if np.ndim(seeds) != 1 or not len(seeds):
                raise ValueError(f"seeds must be a list of one or more seeds, found {seeds!r}.")
            seeds = [checked_seed(seed, "Each of seeds") for seed in seeds]
        return self._runner.resident(row_sharding(sharding, self.batch_size), for_pmap, seeds)

    def _host_share(
        self, batch_dims: Sequence[int] | None, start: Start, index: int | None, count: int | None
    ) -> tuple[Plan, np.ndarray, tuple[int, ...], int]:
        """Works out the plan, the slots, the leading dimensions and the first step of one host."""
        together = index is None
        count = jax.process_count() if count is None else whole_number("process_count", count, 1)
        index = whole_number(
            "process_index", jax.process_index() if together else index, 0, count - 1
        )
        share, plan = host_share(self.batch_size, count), self._runner.plan(count, start)
        step = self._runner.begin(plan, start, together)
        slots = np.arange(index * share, (index + 1) * share)
        plan.warn_of_cut_lanes(slots)
        return plan, slots, _batch_dims(batch_dims, share), step


def runner_of(pipeline: Pipeline) -> Runner:
    """Returns what has been built from a pipeline, for benchmarks that time its parts."""
    return pipeline._runner


def _each(name: str, value: Any, data: Mix) -> list[Any]:
    """Turns an argument that is one value, or one for each source, into the latter."""
    values = list(value) if np.ndim(value) else [value] * len(data.sources)
    if len(values) != len(data.sources):
        raise ValueError(
            f"{name}={value} has {len(values)} entries for {len(data.sources)} source(s)."
        )
    return values


def _batch_dims(batch_dims: Sequence[int] | None, share: int) -> tuple[int, ...]:
    if batch_dims is None:
        return (share,)
    dims = tuple(whole_number("Each of batch_dims", n, 1) for n in np.atleast_1d(batch_dims))
    if not dims or math.prod(dims) != share:
        raise ValueError(
            f"batch_dims={dims} holds {math.prod(dims)} rows, but this host's share of the batch "
            f"is {share}. Make their product {share}."
        )
    return dims
