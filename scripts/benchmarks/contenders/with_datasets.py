"""Hugging Face's `datasets`, streaming parquet, with the usual crop and flip done by Pillow."""

import itertools
import math
import multiprocessing
import random
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np
from PIL import Image


def _cropped(image: Image.Image) -> np.ndarray:
    """A random resized crop to 224 pixels, and a flip. The pixels stay uint8, as ours do."""
    width, height = image.size
    box = (0, 0, width, height)
    for _ in range(10):
        area = random.uniform(0.08, 1) * width * height
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            box = (left, top, left + across, top + down)
            break
    image = image if image.mode == "RGB" else image.convert("RGB")
    pixels = np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR, box))
    return pixels[:, ::-1] if random.random() < 0.5 else pixels


def _batches(
    files: list[str], server: dict, batch_size: int, worker: int = 0, workers: int = 1
) -> Iterator[dict[str, Any]]:
    """Shuffles a worker's files, and the rows in a buffer of 1,000, as is the library's default."""
    own = files[worker % len(files) :: workers]
    rows = datasets.load_dataset(
        "parquet", data_files=own, split="train", streaming=True, storage_options=server
    ).shuffle(seed=worker)
    endless = itertools.chain.from_iterable(itertools.repeat(rows))
    examples = ((_cropped(row["image"]), row["label"]) for row in endless)
    while True:
        images, labels = zip(*itertools.islice(examples, batch_size), strict=True)
        yield {"image": np.stack(images), "label": np.array(labels)}


def streamed(files: list[str], server: dict, batch_size: int, workers: int) -> Iterator[Any]:
    """Streams in this process, or in `workers` that share out the files as a DataLoader's do.

    Workers let one decode while another waits for the server.
    """
    if not workers:
        yield from _batches(files, server, batch_size)
    forking = multiprocessing.get_context("fork")
    ready = forking.Queue(2 * workers)

    def work(worker: int) -> None:
        for batch in _batches(files, server, batch_size, worker, workers):
            ready.put(batch)

    for worker in range(workers):
        forking.Process(target=work, args=(worker,), daemon=True).start()
    while True:
        yield ready.get(timeout=300)
