"""DALI on the CPU, with a thread for each core and NumPy out."""

import os
from collections.abc import Iterable
from typing import Any

from nvidia.dali import fn, pipeline_def


def jpeg(path: str, batch_size: int) -> Iterable[Any]:
    @pipeline_def(batch_size=batch_size, num_threads=len(os.sched_getaffinity(0)), device_id=None)
    def build() -> Any:
        files, labels = fn.readers.file(file_root=path, random_shuffle=True)
        crops = fn.decoders.image_random_crop(
            files, device="cpu", random_area=[0.08, 1.0], num_attempts=10
        )
        images = fn.resize(crops, size=[224, 224], antialias=True)
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    pipeline = build()
    pipeline.build()
    while True:
        yield [output.as_array() for output in pipeline.run()]
