"""Measures how fast a data set streams: shuffled, cropped and flipped on the host, then normalized.

Examples:
  jaxdata bench --data=sample
  jaxdata bench --data='generated/part-*.npz' --batch_size=4096 --json
"""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import psutil
from absl import flags

from jaxdata import lazy, ops, stats
from jaxdata.cli import common
from jaxdata.cli.measure import measure
from jaxdata.errors import number_between
from jaxdata.pipeline import Pipeline
from jaxdata.stream import Stream

_COLUMNS = {
    "images_per_second": ("images/s", ",.0f"),
    "images_per_cpu_second": ("images/CPU-s", ",.0f"),
    "first_batch_seconds": ("first batch (s)", ".2f"),
    "peak_memory_mb": ("peak memory (MB)", ",.0f"),
    "private_memory_mb": ("private (MB)", ",.0f"),
}


def define_flags(values: flags.FlagValues) -> None:
    common.define_data_flags(values)
    flags.DEFINE_integer("batch_size", 1024, "Rows in a batch.", flag_values=values)
    flags.DEFINE_float("seconds", 2.0, "How long to time each stage.", flag_values=values)
    step = "Length of a pretend training step, to see how long such a loop would wait."
    flags.DEFINE_float("step_ms", 10.0, step, flag_values=values)
    flags.DEFINE_bool("json", False, "Print JSON.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    seconds = number_between("--seconds", values.seconds, 0.01, 3600)
    step_ms = number_between("--step_ms", values.step_ms, 0, 60_000)
    began = time.perf_counter()
    source = common.load_source(values)
    report: dict[str, Any] = {"data": repr(source), "open_seconds": time.perf_counter() - began}
    images = "image" in source.spec
    pipeline = Pipeline(
        source,
        batch_size=values.batch_size,
        host=[ops.pad_crop(4), ops.flip()] if images else [],
        device=[ops.to_float(), ops.normalize(*stats.HALF)] if images else [],
    )
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    report |= {"batch_size": values.batch_size, "devices": devices}
    lazy.tensorflow()  # The import is not part of any stage.
    stages: dict[str, Any] = {
        "host": pipeline.as_numpy,
        "device": lambda: map(jax.block_until_ready, pipeline.for_jit()),
    }
    report["stages"] = {
        name: _stage(make, values.batch_size, seconds) for name, make in stages.items()
    }
    report["loop"] = {"step_ms": step_ms, **_loop(pipeline.for_jit(), step_ms, seconds)}
    print(json.dumps(report, indent=1) if values.json else _table(report))


def _stage(make: Callable[[], Iterator[Any]], batch_size: int, seconds: float) -> dict[str, float]:
    began = time.perf_counter()
    batches = make()
    next(batches)
    first = time.perf_counter() - began
    result = measure(batches, batch_size, seconds)
    memory = psutil.Process().memory_info()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return result | {
        "first_batch_seconds": first,
        "peak_memory_mb": peak / 1e6,
        "private_memory_mb": (memory.rss - getattr(memory, "shared", 0)) / 1e6,
    }


def _loop(stream: Stream, step_ms: float, seconds: float) -> dict[str, Any]:
    with stream:
        next(stream)
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            time.sleep(step_ms / 1000)
            next(stream)
    return stream.stats()


def _table(report: dict[str, Any]) -> str:
    loop = report["loop"]
    lines = [
        report["data"],
        f"Opened in {report['open_seconds']:.2f} s. Batch {report['batch_size']} on {report['devices']}.\n",
        " " * 8 + "".join(f"{title:>18}" for title, _ in _COLUMNS.values()),
    ]
    for name, stage in report["stages"].items():
        lines.append(
            f"{name:8}" + "".join(f"{stage[k]:>18{form}}" for k, (_, form) in _COLUMNS.items())
        )
    lines.append(
        f"\nA loop of {loop['step_ms']:g} ms steps waits {loop['wait_share']:.1%} of the time. "
        f"Slowest stage: {loop['slowest_stage']}.\n{loop['advice']}"
    )
    return "\n".join(lines)
