"""Federated cohorts from a file in TFF's layout: jaxdata's, and a tf.data pipeline per client.

In each round both draw 10 clients, shuffle their rows, crop to 24 pixels at random, flip, and give
every field as NumPy `[clients, steps, batch, ...]` with uint8 images.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import jaxdata as jd
from jaxdata import lazy, ops

CLIENTS, ROWS_PER_CLIENT = 500, 100
STEPS, LOCAL_BATCH, CROP = 5, 20, 24


def tiled_clients(source: jd.Source, path: Path, clients: int = CLIENTS) -> str:
    """Writes the source over and over as clients of 100 rows, laid out like fed_cifar100."""
    source = source.select("image", "label")
    with h5py.File(path, "w") as file:
        for client in range(clients):
            rows = source[(client * ROWS_PER_CLIENT + np.arange(ROWS_PER_CLIENT)) % len(source)]
            group = file.create_group(f"examples/{client}")
            group["image"] = rows["image"]
            group["label"] = rows["label"].astype(np.int64)
            group["coarse_label"] = rows["label"].astype(np.int64) // 5
    return str(path)


def cohorts(path: str, batch_size: int) -> Iterable[Any]:
    """`batch_size` counts the images of a whole cohort."""
    rounds = jd.federated.Cohorts(
        jd.federated.load_clients(path),
        clients_per_round=_clients_per_round(batch_size),
        steps=STEPS,
        batch_size=LOCAL_BATCH,
        host=[ops.random_crop(CROP), ops.flip()],
    )
    return map(rounds.at, itertools.count())


def per_client_tfdata(path: str, batch_size: int) -> Iterable[Any]:
    """A dataset for each sampled client, built and read in one call of a graph traced once.

    That is several times as fast as the usual Python iterator for each client. The file is read
    into memory ahead of time, and a parallel map would only slow 100 examples down.
    """
    tf = lazy.tensorflow()
    count, random = _clients_per_round(batch_size), np.random.default_rng(0)
    with h5py.File(path, "r") as file:
        groups = file["examples"].values()
        clients = [{name: tf.constant(x[()]) for name, x in group.items()} for group in groups]

    def augment(example: dict[str, Any]) -> dict[str, Any]:
        image = tf.image.random_crop(example["image"], (CROP, CROP, example["image"].shape[-1]))
        return {**example, "image": tf.image.random_flip_left_right(image)}

    @tf.function(autograph=False)
    def local_batches(client: dict[str, Any]) -> dict[str, Any]:
        examples = tf.data.Dataset.from_tensor_slices(client).shuffle(ROWS_PER_CLIENT)
        examples = examples.map(tf.autograph.experimental.do_not_convert(augment))
        return examples.batch(LOCAL_BATCH).take(STEPS).batch(STEPS).get_single_element()

    while True:
        chosen = random.choice(len(clients), count, replace=False)
        cohort = [local_batches(clients[place]) for place in chosen]
        yield {name: np.stack([client[name] for client in cohort]) for name in cohort[0]}


def _clients_per_round(batch_size: int) -> int:
    if batch_size % (STEPS * LOCAL_BATCH):
        raise ValueError(f"batch_size={batch_size} must be a multiple of {STEPS * LOCAL_BATCH}.")
    return batch_size // (STEPS * LOCAL_BATCH)
