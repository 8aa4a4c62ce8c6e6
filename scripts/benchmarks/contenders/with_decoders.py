"""mlx-data, SPDL and Pillow, from class folders to a random resized crop of 224 and a flip.

Each has a thread for each core, and gives uint8 `[N, 224, 224, 3]` with labels. SPDL and Pillow can
decode a JPEG at a reduced size. They do so as long as the crop keeps the size of the result, which
is coarser and faster than jaxdata's rule of twice that size.
"""

import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SIZE, SCALE, RATIO = 224, (0.08, 1.0), (3 / 4, 4 / 3)
THREADS = len(os.sched_getaffinity(0))


def mlx(path: str, batch_size: int) -> Iterable[Any]:
    import mlx.data

    samples = [{"image": bytes(file), "label": label} for file, label in _examples(path)]
    return (
        mlx.data.buffer_from_vector(samples)
        .shuffle()
        .to_stream()
        .repeat(-1)
        .load_image("image")
        .image_random_area_crop("image", SCALE, RATIO)
        .image_resize("image", SIZE, SIZE)
        .image_random_h_flip("image", 0.5)
        .batch(batch_size)
        .prefetch(THREADS, THREADS)
    )


def pillow(path: str, batch_size: int) -> Iterable[Any]:
    def load(file: Path) -> np.ndarray:
        image: Image.Image = Image.open(file)
        width, height = image.size
        left, top, w, h = _crop(width, height)
        wanted = math.ceil(width * SIZE / w), math.ceil(height * SIZE / h)
        _, whole = image.draft("RGB", wanted) or (None, (0, 0, width, height))
        box: Any = tuple(x * whole[2] / width for x in (left, top, left + w, top + h))
        image = image if image.mode == "RGB" else image.convert("RGB")
        pixels = np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box))
        return pixels[:, ::-1] if random.random() < 0.5 else pixels

    return _in_threads(load, path, batch_size)


def spdl(path: str, batch_size: int) -> Iterable[Any]:
    import spdl.io

    def load(file: Path) -> np.ndarray:
        packets = spdl.io.demux_image(data := file.read_bytes())
        left, top, w, h = _crop(packets.width, packets.height)
        shift = min(max((min(w, h) // SIZE).bit_length() - 1, 0), 3) * data.startswith(b"\xff\xd8")
        filters = [
            f"crop={w >> shift}:{h >> shift}:{left >> shift}:{top >> shift}",
            f"scale={SIZE}:{SIZE}:flags=bilinear",
            *["hflip"] * (random.random() < 0.5),
            "format=pix_fmts=rgb24",
        ]
        config = spdl.io.decode_config(decoder_options={"lowres": str(shift)})
        frames = spdl.io.decode_packets(
            packets, decode_config=config, filter_desc=",".join(filters)
        )
        return spdl.io.to_numpy(spdl.io.convert_frames(frames))

    return _in_threads(load, path, batch_size)


def _examples(path: str) -> list[tuple[Path, int]]:
    folders = sorted(Path(path).iterdir())
    return [(file, label) for label, folder in enumerate(folders) for file in folder.iterdir()]


def _crop(width: int, height: int) -> tuple[int, int, int, int]:
    """The left, top, width and height of a random box, as torchvision draws it."""
    for _ in range(10):
        area = width * height * random.uniform(*SCALE)
        ratio = math.exp(random.uniform(*map(math.log, RATIO)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            return random.randint(0, width - w), random.randint(0, height - h), w, h
    w, h = min(width, round(height * RATIO[1])), min(height, round(width / RATIO[0]))
    return (width - w) // 2, (height - h) // 2, w, h


def _in_threads(load: Callable[[Path], np.ndarray], path: str, batch_size: int) -> Iterator[Any]:
    """Both libraries let go of the interpreter lock while they decode and resize."""
    examples = _examples(path)
    shuffled = (x for _ in itertools.count() for x in random.sample(examples, len(examples)))
    with ThreadPoolExecutor(THREADS) as pool:
        while True:
            files, labels = zip(*itertools.islice(shuffled, batch_size), strict=True)
            images = np.stack(list(pool.map(load, files)))
            assert images.shape == (batch_size, SIZE, SIZE, 3)
            yield images, np.array(labels)
