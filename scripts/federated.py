"""Trains a small CNN by federated averaging, and evaluates every test row once.

Examples:
  python scripts/federated.py --data=sample --alpha=0.5
  python scripts/federated.py --clients=fed_cifar100_train.h5 --eval_clients=fed_cifar100_test.h5
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from training import model

import jaxdata as jd
from jaxdata.cli import common
from jaxdata.recipes.small import federated_cifar100

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS, "sample")
flags.DEFINE_string("eval_data", None, "Data to evaluate on, whole. Default: --data's test split.")
flags.DEFINE_integer("num_clients", 50, "Clients to partition --data among.", lower_bound=1)
flags.DEFINE_enum("partition", "dirichlet", ["dirichlet", "iid", "class"], "How to partition it.")
flags.DEFINE_float("alpha", 0.5, "Dirichlet concentration: the lower, the more skewed.")
flags.DEFINE_string("clients", None, "An HDF5 file of training clients, in place of --data.")
flags.DEFINE_string("eval_clients", None, "The HDF5 file of test clients that goes with it.")
flags.DEFINE_integer("rounds", 40, "Rounds of averaging.", lower_bound=1)
flags.DEFINE_integer("clients_per_round", 10, "Clients in each round.", lower_bound=1)
flags.DEFINE_integer("local_steps", 5, "The most steps of a client in a round.", lower_bound=1)
flags.DEFINE_integer("batch_size", 20, "Rows in a local batch.", lower_bound=1)
flags.DEFINE_integer("crop", 24, "Side of the crop; 0 for no crop and no flip.", lower_bound=0)
flags.DEFINE_float("learning_rate", 0.02, "The clients' SGD rate.", lower_bound=0)
flags.DEFINE_integer("seed", 0, "Seed of the partition, the cohorts and the weights.")

Batch = dict[str, jax.Array]


def load_data() -> tuple[list[jd.Source], jd.Source, int]:
    """The training clients, the test rows and the number of classes."""
    if FLAGS.clients or FLAGS.eval_clients:
        names = ("clients", "eval_clients")
        files = [jd.federated.load_clients(common.required(FLAGS, name)) for name in names]
        train, test = (file.union for file in files)
    else:
        train = common.load_source(FLAGS)
        spec, split = (FLAGS.eval_data, None) if FLAGS.eval_data else (FLAGS.data, "test")
        test = jd.load(spec, split, **common.load_options(FLAGS))
    classes = 1 + max(int(source["label"].max()) for source in (train, test))
    clients = list(files[0].values()) if FLAGS.clients else partition(train, classes)
    return clients, test, classes


def partition(train: jd.Source, classes: int) -> list[jd.Source]:
    if FLAGS.partition == "class":
        return jd.splits.by_class(train, FLAGS.num_clients, num_classes=classes)
    if FLAGS.partition == "iid":
        return jd.splits.iid(train, FLAGS.num_clients, seed=FLAGS.seed)
    return jd.splits.dirichlet(train, FLAGS.num_clients, alpha=FLAGS.alpha, seed=FLAGS.seed)


def train_client(params: model.Params, batches: Batch) -> tuple[model.Params, jax.Array]:
    """SGD over `[steps, batch, ...]`, and the sum of the rows' losses. Padding has no gradient."""

    def step(params: model.Params, batch: Batch) -> tuple[model.Params, jax.Array]:
        loss, gradients = jax.value_and_grad(model.loss)(params, batch)
        params = jax.tree.map(lambda p, g: p - FLAGS.learning_rate * g, params, gradients)
        return params, loss * batch["_mask"].sum()

    # XLA's CPU convolutions are several times slower inside a loop.
    params, losses = jax.lax.scan(step, params, batches, unroll=jax.default_backend() == "cpu")
    return params, losses.sum()


def average_round(params: model.Params, cohort: Batch) -> tuple[model.Params, jax.Array]:
    """Moves `params` by the clients' mean change, weighted by their true sizes."""
    batches = {name: cohort[name] for name in ("image", "label", "_mask")}
    trained, losses = jax.vmap(train_client, in_axes=(None, 0))(params, batches)
    weights = cohort["_size"] / jnp.maximum(cohort["_size"].sum(), 1)
    params = jax.tree.map(lambda p, each: p + jnp.tensordot(weights, each - p, 1), params, trained)
    return params, losses.sum() / jnp.maximum(cohort["_mask"].sum(), 1)


def evaluate(test: jd.Source, params: model.Params) -> tuple[int, int]:
    """Correct rows and all rows."""
    parts = [test.subset(slice(start, start + 250)) for start in range(0, len(test), 250)]
    cohorts = federated_cifar100(
        parts, train=False, crop=FLAGS.crop or None, clients_per_round=1, batch_size=250
    )

    @jax.jit
    def score(params: model.Params, cohort: Batch) -> jax.Array:
        rows = cohorts.on_device(cohort)
        return model.score(params, {k: rows[k][0, 0] for k in ("image", "label", "_mask")})

    hits, rows = np.sum([score(params, cohorts.at(r)) for r in range(len(parts))], axis=0)
    return hits, rows


def run() -> None:
    clients, test, classes = load_data()
    sizes = [len(client) for client in clients]
    print(f"{len(sizes)} clients of {min(sizes)} to {max(sizes)} rows; {sizes.count(0)} are empty")
    cohorts = federated_cifar100(
        clients,
        crop=FLAGS.crop or None,
        clients_per_round=FLAGS.clients_per_round,
        batch_size=FLAGS.batch_size,
        steps=FLAGS.local_steps,
        seed=FLAGS.seed,
    )
    params = model.init(jax.random.key(FLAGS.seed), cohorts.at(0)["image"].shape[3:], classes)
    one_round = jax.jit(lambda p, cohort: average_round(p, cohorts.on_device(cohort)))
    began = time.perf_counter()
    with jd.prefetch(map(cohorts.at, range(FLAGS.rounds)), jax.local_devices()[0]) as stream:
        for done, cohort in enumerate(stream, 1):
            params, loss = one_round(params, cohort)
            if done % 10 == 0 or done == FLAGS.rounds:
                print(f"round {done}: loss {loss:.3f}", flush=True)
    rate = FLAGS.rounds / (time.perf_counter() - began)
    hits, rows = evaluate(test, params)
    print(f"Accuracy: {hits / rows:.1%} ({hits} of {rows} rows)")
    print(f"Throughput: {rate:,.1f} rounds/s, start-up included")


def main(_: list[str]) -> None:
    with common.reported("federated"):
        run()


if __name__ == "__main__":
    app.run(main)
