"""Attacks a small CNN with shadow models, to tell which examples it was trained on.

The target and each shadow model train on about half of one pool. An example is called a member
if the target is surer of its label than halfway between the shadow models that saw it and those
that did not. The attack never sees the target's membership, which only scores it.

Examples:
  python scripts/shadow_models.py
  python scripts/shadow_models.py --data=tfds:cifar10 --pool=10000 --shadows=16 --shelf=runs/mia
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from training import model

import jaxdata as jd
from jaxdata import splits
from jaxdata.cli import common
from jaxdata.errors import NoSuchSplitError
from jaxdata.writing.shelf import Shelf

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS, "sample")
FLAGS["split"].help = "The split to draw from. Default: train and test together."
flags.DEFINE_integer("pool", 1000, "Examples in the experiment.", lower_bound=20)
flags.DEFINE_integer("shadows", 4, "Shadow models, an even number.", lower_bound=2)
flags.DEFINE_integer("steps", 300, "Training steps of each model.", lower_bound=1)
flags.DEFINE_integer("batch_size", 64, "Rows in a batch.", lower_bound=1)
flags.DEFINE_float("learning_rate", 5e-3, "Adam's peak rate.", lower_bound=0)
flags.DEFINE_integer("seed", 0, "Seed of the splits, the batches and the weights.")
flags.DEFINE_string("shelf", None, "A folder to keep the pool and the attack's arrays in.")

Batch = dict[str, Any]


def load_pool() -> jd.Source:
    options = common.load_options(FLAGS)
    try:
        names = [FLAGS.split] if FLAGS.split else ["train", "test"]
        whole = jd.concat([jd.load(FLAGS.data, name, **options) for name in names])
    except NoSuchSplitError:
        whole = common.load_source(FLAGS)
    shuffled = splits.shuffled(whole.select("image", "label"), seed=FLAGS.seed)
    return shuffled.subset(slice(FLAGS.pool))


def scaled(batch: Batch) -> Batch:
    return batch | {"image": batch["image"] / 127.5 - 1}


def optimizer() -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(FLAGS.learning_rate, FLAGS.steps))


@jax.jit
def update(
    params: model.Params, moments: optax.OptState, batch: Batch
) -> tuple[optax.Params, optax.OptState]:
    changes, moments = optimizer().update(jax.grad(model.loss)(params, scaled(batch)), moments)
    return optax.apply_updates(params, changes), moments


@jax.jit
def observe(params: model.Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """For each row, the log-odds of its label, and whether the model is right."""
    logits = model.logits(params, scaled(batch)["image"])
    true = jax.nn.one_hot(batch["label"], logits.shape[-1], dtype=bool)
    odds = jnp.where(true, logits, 0).sum(-1) - jax.nn.logsumexp(logits, -1, where=~true)
    return odds, logits.argmax(-1) == batch["label"]


def train(members: jd.Source, classes: int, seed: int) -> model.Params:
    pipeline = jd.Pipeline(members, batch_size=FLAGS.batch_size, seed=seed)
    params = model.init(jax.random.key(seed), pipeline.batch_at(0)["image"].shape[1:], classes)
    moments = optimizer().init(params)
    # Runs this short are over sooner than a stream starts, so each batch is read directly.
    for step in range(FLAGS.steps):
        params, moments = update(params, moments, pipeline.batch_at(step))
    return params


def guess_members(target: np.ndarray, shadows: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """bool `[N]`, from the target's log-odds `[N]` and the shadow models' `[S, N]`."""
    return target > (shadows.mean(0, where=masks) + shadows.mean(0, where=~masks)) / 2


def run() -> None:
    pool = load_pool()
    classes = 1 + int(pool["label"].max())
    masks = splits.shadow_masks(pool, FLAGS.shadows, seed=FLAGS.seed)
    member = np.arange(len(pool)) < len(pool) // 2  # The pool is shuffled.
    everyone = jd.Pipeline(pool, batch_size=FLAGS.batch_size, shuffle=False, epochs=1)
    odds = []
    for number, mask in enumerate([member, *masks]):
        params = train(pool.subset(mask), classes, FLAGS.seed * (FLAGS.shadows + 1) + number)
        seen = (observe(params, everyone.batch_at(step)) for step in range(everyone.steps or 0))
        sure, right = (np.concatenate(parts)[: len(pool)] for parts in zip(*seen, strict=True))
        odds.append(sure)
        name = f"Shadow {number}" if number else "Target"
        scores = f"{right[mask].mean():.1%} on members, {right[~mask].mean():.1%} on the rest"
        print(f"{name}: {scores}", flush=True)
    guess = guess_members(odds[0], np.stack(odds[1:]), masks)
    print(f"Attack accuracy: {(guess == member).mean():.1%} of {len(pool)} examples (chance: 50%)")
    if FLAGS.shelf:
        shelf = Shelf(FLAGS.shelf)
        shelf.save("pool", pool)
        shelf.save("attack", {"member": member, "masks": masks, "odds": odds, "guess": guess})


def main(_: list[str]) -> None:
    with common.reported("shadow_models"):
        run()


if __name__ == "__main__":
    app.run(main)
