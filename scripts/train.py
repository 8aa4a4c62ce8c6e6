"""Trains a small CNN under pmap on real and generated images, and evaluates every test row once.

Examples:
  python scripts/train.py --data=sample --extra=extra.npz --workdir=runs/first
  python scripts/train.py --flagfile=my_run.flags
"""

import hashlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import model
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, flags

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli import common
from jaxdata.errors import NoSuchSplitError

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS, "sample")
flags.DEFINE_string("eval_data", None, "Data to evaluate on. Default: --data.")
flags.DEFINE_string("eval_split", None, "Its split. Default: test or val; if neither, all of it.")
flags.DEFINE_string("extra", None, "Generated data to mix in: a path, glob or URL.")
flags.DEFINE_float("extra_share", 0.7, "Its share of each batch.", lower_bound=0, upper_bound=0.99)
flags.DEFINE_integer("repeat", 1, "Augmented copies of each real example.", lower_bound=1)
flags.DEFINE_integer("pad", 2, "Padding before the random crop.", lower_bound=0)
flags.DEFINE_integer("batch_size", 256, "Rows in the global batch.", lower_bound=1)
flags.DEFINE_integer("steps", 400, "The step to train up to.", lower_bound=1)
flags.DEFINE_float("learning_rate", 3e-3, "Adam's peak rate.", lower_bound=0)
flags.DEFINE_integer("seed", 0, "Seed of the data and the weights.")
flags.DEFINE_string("workdir", None, "Where to keep checkpoints. A run resumes from the last one.")
flags.DEFINE_integer("checkpoint_every", 100, "Steps between checkpoints.", lower_bound=1)
flags.DEFINE_string("audit", None, "A file to append a hash of each device's batch to, each step.")

State = dict[str, Any]


def load_eval() -> jd.Source:
    spec, options = FLAGS.eval_data or FLAGS.data, common.load_options(FLAGS)
    *guesses, last = [FLAGS.eval_split] if FLAGS.eval_split else ["test", "val", None]
    for split in guesses:
        try:
            return jd.load(spec, split, **options)
        except NoSuchSplitError:
            continue
    if last is None and not FLAGS.eval_data:
        print("There is no test split and no --eval_data, so the accuracy is on the training data.")
    return jd.load(spec, last, **options)


def make_pipelines() -> tuple[jd.Pipeline, jd.Pipeline, int]:
    """The training and evaluation pipelines, and the number of classes."""
    real, test = (s.select("image", "label") for s in (common.load_source(FLAGS), load_eval()))
    sources, weights, repeat = [real], [1.0], [FLAGS.repeat]
    if FLAGS.extra:
        sources.append(jd.load(FLAGS.extra).select("image", "label"))
        weights, repeat = [1 - FLAGS.extra_share, FLAGS.extra_share], [FLAGS.repeat, 1]
    device = [ops.to_float(), ops.normalize(*jd.stats.HALF)]
    train = jd.Pipeline(
        jd.mix(sources, weights),
        batch_size=FLAGS.batch_size,
        seed=FLAGS.seed,
        repeat=repeat,
        host=[ops.pad_crop(FLAGS.pad), ops.flip()],
        device=device,
    )
    evaluation = jd.Pipeline(
        test, batch_size=FLAGS.batch_size, shuffle=False, epochs=1, device=device
    )
    return train, evaluation, 1 + max(int(s["label"].max()) for s in (*sources, test))


def optimizer() -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(FLAGS.learning_rate, FLAGS.steps))


def update(state: State, batch: dict[str, jax.Array]) -> tuple[State, jax.Array]:
    """One step on one device's rows."""
    loss, gradients = jax.lax.pmean(jax.value_and_grad(model.loss)(state["params"], batch), "i")
    changes, moments = optimizer().update(gradients, state["moments"])
    return {"params": optax.apply_updates(state["params"], changes), "moments": moments}, loss


def train_streamed(
    train: jd.Pipeline, state: State, start: Any
) -> Iterator[tuple[State, Any, Any]]:
    """Yields the replicated state, the loss and the stream's state at each checkpoint."""
    step_fn = jax.pmap(update, axis_name="i")
    with train.for_pmap(start=start) as stream:
        for step in range(stream.state()["step"], FLAGS.steps):
            batch = next(stream)
            if FLAGS.audit:
                audit(step, batch)
            previous, (state, loss) = state, step_fn(state, batch)
            # Staying one step ahead of the devices keeps them busy, and the wait share truthful.
            jax.block_until_ready(previous)
            if (step + 1) % FLAGS.checkpoint_every == 0 or step + 1 == FLAGS.steps:
                yield state, loss, stream.state()
    print(f"The loop waited for input {stream.stats()['wait_share']:.1%} of the time.")


def audit(step: int, batch: dict[str, jax.Array]) -> None:
    local, first = jax.device_get(batch), jax.process_index() * jax.local_device_count()
    with open(FLAGS.audit, "a", encoding="utf-8") as log:
        for device in range(jax.local_device_count()):
            content = b"".join(local[name][device].tobytes() for name in sorted(local))
            log.write(f"{step} {first + device} {hashlib.sha256(content).hexdigest()}\n")


def evaluate(evaluation: jd.Pipeline, params: model.Params) -> tuple[int, int]:
    """Correct rows and all rows, over all hosts."""
    score = jax.pmap(lambda p, batch: jax.lax.psum(model.score(p, batch), "i"), axis_name="i")
    hits, rows = sum(np.asarray(score(params, batch))[0] for batch in evaluation.for_pmap())
    return hits, rows


def run() -> None:
    train, evaluation, classes = make_pipelines()
    params = model.init(jax.random.key(FLAGS.seed), train.batch_at(0)["image"].shape[1:], classes)
    state = jax.device_get({"params": params, "moments": optimizer().init(params)})
    start: Any = 0
    first = 0
    manager = None
    if FLAGS.workdir:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
        manager = ocp.CheckpointManager(Path(FLAGS.workdir).absolute(), options=options)
        if first := manager.latest_step() or 0:
            wanted = {"state": ocp.args.StandardRestore(state), "stream": ocp.args.JsonRestore()}
            saved = manager.restore(first, args=ocp.args.Composite(**wanted))
            state, start = saved["state"], saved["stream"]
            print(f"Resumed at step {first}")

    replicated = jax.pmap(lambda _, x: x, in_axes=(0, None))(
        np.zeros(jax.local_device_count()), state
    )
    began = time.perf_counter()
    for replicated, loss, position in train_streamed(train, replicated, start):  # noqa: B020
        step = position["step"]
        print(f"step {step}: loss {np.asarray(loss)[0]:.3f}", flush=True)
        if manager:
            state = jax.tree.map(lambda x: np.asarray(x)[0, ...], replicated)
            items = {"state": ocp.args.StandardSave(state), "stream": ocp.args.JsonSave(position)}
            manager.save(step, args=ocp.args.Composite(**items))
    rate = max(FLAGS.steps - first, 0) * FLAGS.batch_size / (time.perf_counter() - began)
    hits, rows = evaluate(evaluation, replicated["params"])
    print(f"Accuracy: {hits / rows:.1%} ({hits} of {rows} rows)")
    print(f"Throughput: {rate:,.0f} images/s of training, start-up included")


def main(_: list[str]) -> None:
    with common.reported("train"):
        run()


if __name__ == "__main__":
    app.run(main)
