"""Trains a small CNN under pmap on real and generated images, and evaluates every test row once.

Examples:
  python scripts/train.py --data=sample --extra=extra.npz --workdir=runs/first
  python scripts/train.py --data=sample --extra=extra.npz --extra_schedule=0:0.9,200:0.5,300:0
  python scripts/train.py --data=sample --extra=generated --joined=scores,keep --cutmix
  python scripts/train.py --data=sample --resident
  python scripts/train.py --data=packs/train --eval_data=packs/val --size=128
  python scripts/train.py --flagfile=my_run.flags
"""

import hashlib
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags
from training import hosts, model, schedule
from training.checkpoints import Checkpoints

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli import choosing, common
from jaxdata.formats.loading import load_for

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS, "sample")
flags.DEFINE_string("eval_data", None, "Data to evaluate on. Default: --data.")
flags.DEFINE_string(
    "eval_split", None, "Its split. Default: validation or test, or else all of it."
)
flags.DEFINE_string("extra", None, "Generated data to mix in: a path, glob or URL.")
choosing.define_flags(FLAGS, "extra")
flags.DEFINE_bool(
    "cutmix", False, "Paste a patch of one image into another, and blend their labels."
)
flags.DEFINE_float("extra_share", 0.7, "Its share of each batch.", lower_bound=0, upper_bound=0.99)
flags.DEFINE_list("extra_schedule", [], "STEP:SHARE entries that change its share from STEP on.")
flags.DEFINE_integer("repeat", 1, "Augmented copies of each real example.", lower_bound=1)
flags.DEFINE_integer("pad", 2, "Padding before the random crop.", lower_bound=0)
flags.DEFINE_integer("size", 64, "The crop of images that vary in size.", lower_bound=1)
flags.DEFINE_integer("batch_size", 256, "Rows in the global batch.", lower_bound=1)
flags.DEFINE_integer("steps", 400, "The step to train up to.", lower_bound=1)
flags.DEFINE_float("learning_rate", 3e-3, "Adam's peak rate.", lower_bound=0)
flags.DEFINE_integer("seed", 0, "Seed of the data and the weights.")
flags.DEFINE_bool("resident", False, "Keep the data on the devices, and run whole epochs in scan.")
flags.DEFINE_string("workdir", None, "Where to keep checkpoints. A run resumes from the last one.")
flags.DEFINE_integer("checkpoint_every", 100, "Steps between checkpoints.", lower_bound=1)
flags.DEFINE_string("audit", None, "A file to append a hash of each device's streamed batch to.")
hosts.define_flags()

State = dict[str, Any]
Progress = Iterator[tuple[int, State, jax.Array]]
"""At each checkpoint: the steps done, and the replicated state and loss."""


def make_pipelines() -> tuple[jd.Pipeline, jd.Pipeline, int]:
    """The training and evaluation pipelines, and the number of classes."""
    spec, options = FLAGS.eval_data or FLAGS.data, common.load_options(FLAGS)
    real = common.load_source(FLAGS).select("image", "label")
    test = (
        jd.load(spec, FLAGS.eval_split, **options)
        if FLAGS.eval_split
        else load_for(spec, train=False, **options)
    )
    test = test.select("image", "label")
    print(f"Training on {real}\nEvaluating on {test}")
    sources, weights, repeat = [real], [1.0], [FLAGS.repeat]
    if FLAGS.extra:
        sources.append(choosing.chosen(FLAGS, jd.load(FLAGS.extra)).select("image", "label"))
        weights, repeat = [1 - FLAGS.extra_share, FLAGS.extra_share], [FLAGS.repeat, 1]
    elif FLAGS.extra_schedule or FLAGS.joined or FLAGS.top_k:
        raise ValueError(
            "--extra_schedule, --joined and --top_k need --extra, the data they are for."
        )
    crop, centre = ops.pad_crop(FLAGS.pad), []
    if any(None in source.spec["image"].shape for source in (real, test)):
        crop, centre = ops.random_resized_crop(FLAGS.size), [ops.resize_center_crop(FLAGS.size)]
    classes = 1 + max(int(s["label"].max()) for s in (*sources, test))
    scaled = [ops.to_float(), ops.normalize(*jd.stats.HALF)]
    train = jd.Pipeline(
        jd.mix(sources, weights),
        batch_size=FLAGS.batch_size,
        seed=FLAGS.seed,
        repeat=repeat,
        host=[crop, ops.flip()],
        device=scaled + [ops.cutmix(num_classes=classes)] * FLAGS.cutmix,
    )
    evaluation = jd.Pipeline(
        test, batch_size=FLAGS.batch_size, shuffle=False, epochs=1, host=centre, device=scaled
    )
    return train, evaluation, classes


def optimizer() -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(FLAGS.learning_rate, FLAGS.steps))


def update(state: State, batch: dict[str, jax.Array]) -> tuple[State, jax.Array]:
    """One step on one device's rows."""
    loss, gradients = jax.lax.pmean(jax.value_and_grad(model.loss)(state["params"], batch), "i")
    changes, moments = optimizer().update(gradients, state["moments"])
    return {"params": optax.apply_updates(state["params"], changes), "moments": moments}, loss


def train_streamed(train: jd.Pipeline, state: State, steps: range) -> Progress:
    step_fn = jax.pmap(update, axis_name="i")
    with train.for_pmap(start=steps.start) as stream:
        for step, batch in zip(range(steps.start + 1, steps.stop + 1), stream, strict=False):
            if FLAGS.audit:
                audit(step - 1, batch)
            previous, (state, loss) = state, step_fn(state, batch)
            # Staying one step ahead of the devices keeps them busy, and the wait share truthful.
            jax.block_until_ready(previous)
            if step % FLAGS.checkpoint_every == 0 or step == steps.stop:
                yield step, state, loss
    print(f"The loop waited for input {stream.stats()['wait_share']:.1%} of the time.")


def scan_steps(state: State, data: jd.Resident, steps: jax.Array) -> tuple[State, jax.Array]:
    state, losses = jax.lax.scan(lambda s, step: update(s, data.batch_at(step)), state, steps)
    return state, losses[-1]


def train_resident(train: jd.Pipeline, state: State, steps: range) -> Progress:
    run_epochs = jax.pmap(scan_steps, axis_name="i", in_axes=(0, None, None))
    data = train.resident(for_pmap=True)
    assert not isinstance(train.data, jd.Source)
    per_epoch = math.ceil(len(train.data.sources[0]) * FLAGS.repeat / train.quotas[0])
    stride = per_epoch * max(FLAGS.checkpoint_every // per_epoch, 1)
    for start in steps[::stride]:
        stop = min(start + stride, steps.stop)
        state, loss = run_epochs(state, data, np.arange(start, stop, dtype=np.int32))
        yield stop, state, loss


def audit(step: int, batch: dict[str, jax.Array]) -> None:
    local, first = jax.device_get(batch), jax.process_index() * jax.local_device_count()
    with open(FLAGS.audit, "a", encoding="utf-8") as log:
        for device in range(jax.local_device_count()):
            content = b"".join(local[name][device].tobytes() for name in sorted(local))
            log.write(f"{step} {first + device} {hashlib.sha256(content).hexdigest()}\n")


def evaluate(evaluation: jd.Pipeline, params: model.Params) -> np.ndarray:
    """Correct rows and all rows, over all hosts."""

    def score(params: model.Params, batch: dict[str, jax.Array]) -> jax.Array:
        return jax.lax.psum(model.score(params, batch), "i")

    if FLAGS.resident:
        data = evaluation.resident(for_pmap=True)
        at = jax.pmap(lambda p, d, step: score(p, d.batch_at(step)), "i", in_axes=(0, None, None))
        scores = [at(params, data, step) for step in range(evaluation.steps or 0)]
    else:
        mapped = jax.pmap(score, "i")
        scores = [np.asarray(mapped(params, batch)) for batch in evaluation.for_pmap()]
    return np.sum(scores, axis=0)[0]


def run() -> None:
    shares = {0: FLAGS.extra_share} | schedule.parse(FLAGS.extra_schedule)
    hosts.join()
    train, evaluation, classes = make_pipelines()
    params = model.init(jax.random.key(FLAGS.seed), train.batch_at(0)["image"].shape[1:], classes)
    checkpoints = Checkpoints(FLAGS.workdir)
    state, saved = checkpoints.restore({"params": params, "moments": optimizer().init(params)})
    first = saved["step"] if saved else 0
    if FLAGS.extra_schedule:
        phases = schedule.phases(train, shares, saved, FLAGS.steps)
    else:
        train.state_at(saved or 0)  # This refuses the checkpoint of a run with other flags.
        phases = iter([(train.continued(saved) if saved else train, range(first, FLAGS.steps))])
    if saved:
        print(f"Resumed at step {first}")
    state = jax.pmap(lambda _, x: x, in_axes=(0, None))(np.zeros(jax.local_device_count()), state)
    began = time.perf_counter()
    run_phase = train_resident if FLAGS.resident else train_streamed
    for pipeline, steps in phases:
        for step, latest, loss in run_phase(pipeline, state, steps):
            state, own = latest, jax.tree.map(lambda x: np.asarray(x)[0, ...], latest)
            checkpoints.save(step, own, pipeline.state_at(step))
            print(f"step {step}: loss {np.asarray(loss)[0]:.3f}", flush=True)
    rate = max(FLAGS.steps - first, 0) * FLAGS.batch_size / (time.perf_counter() - began)
    hits, rows = evaluate(evaluation, state["params"])
    print(f"Accuracy: {hits / rows:.1%} ({hits} of {rows} rows)")
    print(f"Throughput: {rate:,.0f} images/s of training, start-up included")


def main(_: list[str]) -> None:
    with common.reported("train"):
        run()


if __name__ == "__main__":
    app.run(main)
