"""Trains a small network to segment scenes that are made of the sample's items.

The data is resident, and the masks follow a scale-jitter crop and a flip. The score is the mean
intersection over union (IoU) of the background and the ten classes, on scenes of held-out items.

Examples:
  python scripts/segment.py
  python scripts/segment.py --steps=20000 --scenes=20000
"""

import jax
import numpy as np
import optax
from absl import app, flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from training import scenes, segmenter

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli import common

FLAGS = flags.FLAGS
flags.DEFINE_integer(
    "scenes", 4000, "Training scenes. A tenth as many are scored.", lower_bound=100
)
flags.DEFINE_integer("steps", 3000, "Training steps.", lower_bound=1)
flags.DEFINE_integer("batch_size", 16, "Rows in a batch.", lower_bound=1)
flags.DEFINE_float("learning_rate", 0.03, "Adam's peak rate.", lower_bound=0)
flags.DEFINE_integer("seed", 0, "Seed of the scenes, the batches and the weights.")

CLASSES = 11


def make_pipelines() -> tuple[jd.Pipeline, jd.Pipeline]:
    """The training and evaluation pipelines."""
    scaled = [ops.to_float(), ops.normalize(*jd.stats.HALF)]
    train = jd.Pipeline(
        scenes.scenes("train", FLAGS.scenes, FLAGS.seed),
        batch_size=FLAGS.batch_size,
        seed=FLAGS.seed,
        masks=["mask"],
        device=[ops.scale_jitter(scenes.SIDE, scale=(0.8, 1.25)), ops.flip(), *scaled],
    )
    test = scenes.scenes("test", FLAGS.scenes // 10, FLAGS.seed + 1)
    return train, jd.Pipeline(
        test, batch_size=FLAGS.batch_size, shuffle=False, epochs=1, device=scaled
    )


def mean_iou(confusion: np.ndarray) -> float:
    """The mean over the classes, from pixel counts `[true class, given class]`."""
    both = np.diag(confusion)
    return float(np.mean(both / np.maximum(confusion.sum(0) + confusion.sum(1) - both, 1)))


def run() -> None:
    train, evaluation = make_pipelines()
    optimizer = optax.adam(optax.cosine_decay_schedule(FLAGS.learning_rate, FLAGS.steps))

    @jax.jit
    def update(state: tuple, data: jd.Resident, step: int) -> tuple[tuple, jax.Array]:
        loss, gradients = jax.value_and_grad(segmenter.loss)(state[0], data.batch_at(step))
        changes, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], changes), moments), loss

    params = segmenter.init(FLAGS.seed, CLASSES)
    mesh = Mesh(jax.devices(), "rows")
    data = train.resident(NamedSharding(mesh, PartitionSpec("rows")))
    state = jax.device_put(
        (params, jax.jit(optimizer.init)(params)), NamedSharding(mesh, PartitionSpec())
    )
    for step in range(1, FLAGS.steps + 1):
        state, loss = update(state, data, step - 1)
        if step % 250 == 0 or step == FLAGS.steps:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    count = jax.jit(segmenter.confusion)
    batches = (evaluation.batch_at(step) for step in range(evaluation.steps or 0))
    confusion = np.sum([count(state[0], evaluation.on_device(x)) for x in batches], axis=0)
    # Without looking at the image, the best answer is the background everywhere.
    chance = mean_iou(np.outer(confusion.sum(1), np.arange(CLASSES) == 0))
    print(f"Mean IoU: {mean_iou(confusion):.1%} (chance: {chance:.1%})")


def main(_: list[str]) -> None:
    with common.reported("segment"):
        run()


if __name__ == "__main__":
    app.run(main)
