"""The federated CIFAR-100 recipe, which users import from `jaxdata.recipes`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from jaxdata import ops
from jaxdata.data.source import Source
from jaxdata.federated.clients import load_clients
from jaxdata.federated.cohorts import Cohorts
from jaxdata.ops.arguments import Following, only_following


def federated_cifar100(
    clients: str | os.PathLike[str] | Mapping[Any, Source] | Sequence[Source],
    *,
    train: bool = True,
    crop: int | None = 24,
    clients_per_round: int = 10,
    batch_size: int = 20,
    steps: int | None = None,
    epochs: int | None = 1,
    seed: int = 0,
    **following: Unpack[Following],
) -> Cohorts:
    """Builds federated CIFAR-100 cohorts, whose images are cropped, flipped and standardized.

    Args:
      clients: The HDF5 file of one split, or a mapping or list of sources.
      train: True draws clients at random, and crops and flips at random. False takes each client
        once, in order, and crops the centre.
      crop: The side of the crop in pixels. None turns off both the crop and the flip.
      clients_per_round: The number of different clients in each cohort.
      batch_size: The number of rows in one local batch of a client.
      steps: The number of local batches for each client, by default enough for the largest.
      epochs: The largest number of passes over a client's rows in a round. None fills all steps.
      seed: Decides the clients, their rows and every random draw.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      `Cohorts`. After `on_device`, `image` is float32 `[clients_per_round, steps, batch_size, crop,
      crop, C]`, and each image has mean 0 and standard deviation 1.
    """
    host = []
    if crop is not None:
        host = [ops.random_crop(crop), ops.flip()] if train else [ops.center_crop(crop)]
    return Cohorts(
        load_clients(clients) if isinstance(clients, str | os.PathLike) else clients,
        clients_per_round=clients_per_round,
        batch_size=batch_size,
        steps=steps,
        epochs=epochs,
        seed=seed,
        shuffle=train,
        host=host,
        device=[ops.to_float(), ops.standardize()],
        **only_following(following),
    )
