"""jaxdata's entries."""

import ctypes
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli.bench import resident_batches
from jaxdata.data.source import columns_of, make_source


def small(paths: list[str], weights: list[float], batch_size: int) -> Iterable[Any]:
    data = jd.mix([jd.load(path) for path in paths], weights)
    return jd.Pipeline(data, batch_size=batch_size, host=[ops.pad_crop(4), ops.flip()]).as_numpy()


def load_extra(path: str, batch_size: int) -> Iterable[Any]:
    return jd.datasets.load_extra([8, batch_size // 8], path).as_numpy_iterator()


def resident(path: str, batch_size: int) -> Iterable[Any]:
    pipeline = jd.Pipeline(jd.load(path), batch_size=batch_size, host=[ops.pad_crop(4), ops.flip()])
    return resident_batches(pipeline)


def jpeg(path: str, antialias: bool, batch_size: int, checksums: bool = True) -> Iterable[Any]:
    """Without `checksums`, it shows what checking each image as it is read costs."""
    source = jd.load(path)
    if not checksums:
        columns: dict[str, Any] = {field: parts[0] for field, parts in columns_of(source).items()}
        columns["image"] = dataclasses.replace(columns["image"], checksums=None)
        source = make_source(path, columns)
    host = [ops.random_resized_crop(224, antialias=antialias), ops.flip()]
    return jd.Pipeline(source, batch_size=batch_size, host=host).as_numpy()


def jpeg_with_avx2(path: str, batch_size: int) -> Iterable[Any]:
    """Runs the kernels as on a processor that has no AVX-512."""
    from jaxdata.host import runtime

    kernels = ctypes.CDLL(str(Path(runtime.__file__).with_name("libkernels.so")))
    ctypes.c_bool.in_dll(kernels, "jaxdata_use_avx512").value = False
    return jpeg(path, True, batch_size)


def augmented(path: str, policy: str | None, batch_size: int) -> Iterable[Any]:
    """timm's bicubic crop and flip, and perhaps its RandAugment, all on the host."""
    host = [ops.random_resized_crop(224, interpolation="bicubic"), ops.flip()]
    if policy:
        host.append(ops.rand_augment(policy, interpolation="bicubic", fill=(124, 116, 104)))
    return jd.Pipeline(jd.load(path), batch_size=batch_size, host=host).as_numpy()


def streamed(
    spec: str, options: dict, blocks: dict | None, batch_size: int, host: dict | None = None
) -> Iterable[Any]:
    """The usual crop and flip. With `host`, which has arguments of `as_numpy`, it is one epoch."""
    pipeline = jd.Pipeline(
        jd.load(spec, **options),
        batch_size=batch_size,
        shuffle=jd.BlockShuffle(**blocks) if blocks else True,
        epochs=None if host is None else 1,
        host=[ops.random_resized_crop(224), ops.flip()],
    )
    return pipeline.as_numpy(**host or {})
