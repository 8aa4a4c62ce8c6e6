"""The device programs that are compiled, and the bounds that each must keep."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import train
from training import model

import jaxdata as jd
from compiling.targets import AXIS, Figures
from jaxdata import ops
from jaxdata.device.placement import each_step
from jaxdata.ops.base import Op
from jaxdata.ops.paper_variants import fixmatch_augment, pillow_blur

HOST_ONLY = {"numpy", "pad_to", "tensorflow"}
RESIDENT_ROWS = 50_000
Program = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function, and arguments of the right shapes."""


def streamed(pipeline: jd.Pipeline) -> Program:
    """The device ops, on a batch from the host."""
    return pipeline.on_device, (pipeline.batch_at(0),)


def resident(pipeline: jd.Pipeline) -> Program:
    """The plan, the gather of rows and the ops, on resident data."""
    return lambda data, step: data.batch_at(step, axis_name=AXIS), (_on_cpu(pipeline), np.int32(0))


def resident_mix(pipeline: jd.Pipeline) -> Program:
    """The same under the plan with the most parts: in lanes, carried, weighted, grown, seeded."""
    source = pipeline.data
    assert isinstance(source, jd.Source)

    def mixed(first: jd.Source) -> jd.Pipeline:
        data = jd.mix([first, source.weighted(np.arange(len(source)))], [3, 7], rounding="carry")
        blocks = jd.BlockShuffle(lanes=8)
        return dataclasses.replace(pipeline, data=data, repeat=(3, 1), shuffle=blocks)

    grown = mixed(source).continued(mixed(source.subset(slice(len(source) // 2))).state_at(1))
    data = grown.resident(jax.devices("cpu")[0], seeds=[0, 1])
    return lambda data, n: data.batch_at(n, member=n, axis_name=AXIS), (data, np.int32(0))


def ensemble(pipeline: jd.Pipeline) -> Program:
    """The batches of four seeds, from one copy of the data."""

    def batches(data: jd.Resident, step: jax.Array) -> Any:
        return jax.vmap(lambda n: data.batch_at(step, axis_name=AXIS, member=n))(jnp.arange(4))

    return batches, (pipeline.resident(jax.devices("cpu")[0], seeds=range(4)), np.int32(0))


def stack(pipeline: jd.Pipeline) -> Program:
    """The device ops, on a stack of four steps."""
    steps = jax.tree.map(lambda x: np.stack([x] * 4), pipeline.batch_at(0))
    return lambda steps: each_step(pipeline.on_device, 0, steps), (steps,)


def train_step(pipeline: jd.Pipeline) -> Program:
    """The step of `train.py`, with the device ops inside it."""
    batch = pipeline.batch_at(0)

    def first_state() -> train.State:
        params = model.init(jax.random.key(0), batch["image"].shape[1:], 1000)
        return {"params": params, "moments": train.optimizer().init(params)}

    state = jax.eval_shape(first_state)
    return lambda state, batch: train.update(state, pipeline.on_device(batch)), (state, batch)


def _on_cpu(pipeline: jd.Pipeline) -> jd.Resident:
    return pipeline.resident(jax.devices("cpu")[0])


@dataclasses.dataclass(frozen=True)
class Job:
    """A list of device ops on `rows` RGB images of `side` pixels, and its bounds.

    Attributes:
      scratch_mb: The most scratch memory on either device.
      tpu_slices: The most gathered and scattered slices for each image on a TPU. The default
        allows for an image's parameters, but not for one gather of its lines or pixels.
      gpu_slices: The same on a GPU, whose gathers are cheap.
      annotated: Whether each image has a uint16 mask and 100 boxes, which follow it.
    """

    device: Sequence[Op]
    scratch_mb: float
    tpu_slices: int = 40
    gpu_slices: int = 40
    side: int = 224
    rows: int = 128
    build: Callable[[jd.Pipeline], Program] = streamed
    annotated: bool = False

    def program(self) -> Program:
        """The function to compile."""
        count = RESIDENT_ROWS if self.build is resident else self.rows
        source = jd.from_arrays(
            image=np.zeros((count, self.side, self.side, 3), np.uint8),
            label=np.zeros(count, np.int32),
        )
        pipeline = jd.Pipeline(source, batch_size=self.rows, device=self.device)
        if self.annotated:
            source = source.with_fields(
                segments=np.zeros((count, self.side, self.side), np.uint16),
                objects=np.zeros((count, 100, 4), np.float32),
            )
            pipeline = dataclasses.replace(
                pipeline, data=source, masks=["segments"], boxes=["objects"]
            )
        return self.build(pipeline)

    def faults(self, target: str, found: Figures) -> list[str]:
        """Says which bounds the figures are past."""
        most = self.rows * (self.gpu_slices if target == "gpu" else self.tpu_slices)
        faults = []
        if found.slices > most:
            faults.append(f"gathers or scatters {found.slices:,} slices, and may move {most:,}")
        if found.scratch_mb is not None and found.scratch_mb > self.scratch_mb:
            faults.append(f"needs {found.scratch_mb:,.0f} MB, and may use {self.scratch_mb:,.0f}")
        return faults


def missing_ops(jobs: dict[str, Job]) -> list[str]:
    """The public device ops that no job has."""
    used = {op.make for job in jobs.values() for op in job.device}
    return [
        name for name in ops.__all__ if name not in HOST_ONLY and getattr(ops, name) not in used
    ]


def _centred(key: jax.Array, batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {**batch, "image": batch["image"] - batch["image"].mean(axis=0)}


PIXELS = 224 * 224
LINES = 2 * 256  # A GPU gathers a window's rows, and then its columns.
FLOAT = [ops.to_float(jnp.bfloat16), ops.normalize(*jd.stats.IMAGENET)]
CIFAR = [ops.pad_crop(4), ops.flip(), *FLOAT]
DEIT = "rand-m9-mstd0.5-inc1"


def _policy(op: Op, reads: int, layers: int = 2, scratch_mb: float = 400, **options: Any) -> Job:
    """A policy whose warps read this many pixels for each result. On a TPU, nothing else may.

    A GPU also gathers three table entries for each pixel, and scatters three counts.
    """
    on_tpu, on_gpu = (layers * n * PIXELS + 40 for n in (reads, reads + 7))
    return Job([op, *FLOAT], scratch_mb, on_tpu, on_gpu, **options)


JOBS = {
    "normalize": Job(FLOAT, 10),
    "flip": Job([ops.flip(), *FLOAT], 50, gpu_slices=LINES),
    "cifar": Job(CIFAR, 50, gpu_slices=80, side=32, rows=1024),
    "crops": Job(
        [ops.pad(4), ops.random_crop(240), ops.vertical_flip(), ops.center_crop(224), *FLOAT],
        200,
        gpu_slices=LINES,
        side=256,
    ),
    "reflect": Job([ops.pad_crop(4, mode="reflect"), *FLOAT], 200, gpu_slices=LINES),
    "bicubic_crop": Job(
        [ops.random_resized_crop(224, interpolation="bicubic"), *FLOAT], 400, side=256
    ),
    "resizes": Job(
        [ops.resize(240, interpolation="area"), ops.resize_center_crop(224), *FLOAT], 400, side=256
    ),
    "erasing": Job(
        [
            ops.solarize(probability=0.2),
            ops.cutout(56, fill=128),
            *FLOAT,
            ops.random_erasing(mode="pixel"),
        ],
        100,
    ),
    "standardize": Job([ops.to_float(), ops.standardize(), ops.one_hot(1000)], 200),
    "mixup": Job([*FLOAT, ops.mixup(num_classes=1000, alpha=0.8, cutmix_alpha=1.0)], 100),
    "cutmix": Job([*FLOAT, ops.cutmix(num_classes=1000)], 100),
    "jitter": Job([ops.color_jitter(0.4, 0.4, 0.4, 0.1), *FLOAT], 200, gpu_slices=9 * PIXELS),
    "blur": Job([ops.grayscale(probability=0.2), ops.blur(), *FLOAT], 400),
    "pillow_blur": Job([pillow_blur(probability=0.5), *FLOAT], 200),
    "fixmatch": _policy(fixmatch_augment(), 1),
    "rand_augment": _policy(ops.rand_augment(DEIT), 4),
    "rand_augment_bicubic": _policy(
        ops.rand_augment(DEIT, interpolation="bicubic"), 16, scratch_mb=450
    ),
    "big_vision": _policy(ops.rand_augment("rand-p1-tbigvision", interpolation="nearest"), 1),
    "three_augment": _policy(ops.auto_augment("3a"), 0, layers=1),
    "auto_augment": _policy(ops.auto_augment("cifar10"), 4),
    "augmix": _policy(ops.augmix(), 4, layers=9, rows=32),
    "wrappers": Job(
        [
            ops.on("image", ops.cutout(8)),
            ops.only(0, ops.cutout(8)),
            ops.aug_splits(2, [ops.cutout(8)]),
            *FLOAT,
            ops.per_batch(_centred, group=2),
        ],
        400,
    ),
    "masks_crops": Job(
        [ops.pad_crop(4), ops.flip(), *FLOAT], 100, gpu_slices=2 * LINES, annotated=True
    ),
    "masks_resizes": Job(
        [ops.adm_center_crop(240), ops.resize_pad(232), ops.scale_jitter(224), *FLOAT],
        400,
        gpu_slices=3 * LINES,
        side=256,
        annotated=True,
    ),
    "masks_warps": _policy(ops.rand_augment(DEIT), 5, annotated=True),
    "masks_cutmix": Job([*FLOAT, ops.cutmix(num_classes=1000)], 100, annotated=True),
    "masks_resident": Job(CIFAR, 100, 40, 160, side=32, rows=1024, build=resident, annotated=True),
    "views": Job([ops.views(a=(2, [ops.cutout(8), *FLOAT]))], 400),
    "resident": Job(CIFAR, 100, gpu_slices=100, side=32, rows=1024, build=resident),
    "resident_mix": Job(CIFAR, 100, gpu_slices=140, side=32, rows=1024, build=resident_mix),
    "ensemble": Job(CIFAR, 100, 160, 400, side=32, rows=1024, build=ensemble),
    "stack": Job(CIFAR, 100, gpu_slices=320, side=32, rows=1024, build=stack),
    "train_step": Job(CIFAR, 400, gpu_slices=80, side=32, rows=1024, build=train_step),
}
