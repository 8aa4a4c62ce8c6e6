"""Measures how fast a data set streams: shuffled, cropped and flipped on the host, then normalized.

Examples:
  jaxdata bench --data=sample
  jaxdata bench --data='generated/part-*.npz' --batch_size=4096 --json
  jaxdata bench --data=packs/train --step_ms=100
"""

import collections
import importlib.util
import itertools
import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import psutil
from absl import flags

from jaxdata import lazy, ops, stats
from jaxdata.cli import example
from jaxdata.cli.measure import measure
from jaxdata.errors import number_between
from jaxdata.host.program import graph_module
from jaxdata.pipeline import Pipeline, runner_of
from jaxdata.stream import Stream

_COLUMNS = {
    "images_per_second": ("images/s", ",.0f"),
    "images_per_cpu_second": ("images/CPU-s", ",.0f"),
    "first_batch_seconds": ("first batch (s)", ".2f"),
    "peak_memory_mb": ("peak memory (MB)", ",.0f"),
    "private_memory_mb": ("private (MB)", ",.0f"),
}


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `jaxdata bench`."""
    example.define_flags(values, "1024, or 256 for images that vary in size")
    resident = "Also time Pipeline.resident(), where the data allows it."
    flags.DEFINE_bool("resident", True, resident, flag_values=values)
    flags.DEFINE_float("seconds", 2.0, "How long to time each stage.", flag_values=values)
    step = "Length of a pretend training step, to see how long such a loop would wait."
    flags.DEFINE_float("step_ms", 10.0, step, flag_values=values)
    flags.DEFINE_bool("json", False, "Print JSON.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    """Times each stage of the pipeline that the flags describe, and prints the report."""
    seconds = number_between("--seconds", values.seconds, 0.01, 3600)
    step_ms = number_between("--step_ms", values.step_ms, 0, 60_000)
    began = time.perf_counter()
    data = example.load_data(values)
    report: dict[str, Any] = {"open_seconds": time.perf_counter() - began}
    encoded = any(map(example.varies, data.sources))
    normalized = [ops.to_float(), ops.normalize(*stats.HALF)]
    pipeline = example.make_pipeline(values, data, 256 if encoded else 1024, normalized)
    size = pipeline.batch_size
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    report |= {"data": " + ".join(map(repr, data.sources)), "batch_size": size, "devices": devices}
    stages = report["stages"] = {}
    notes = report["notes"] = []
    if importlib.util.find_spec("tensorflow"):
        lazy.tensorflow()  # Import it now, so that no stage's time includes the import.
        stages["host"] = _stage(pipeline.as_numpy, size, seconds)
        stages["device"] = _stage(
            lambda: map(jax.block_until_ready, pipeline.for_jit()), size, seconds
        )
        report["loop"] = {"step_ms": step_ms, **_loop(pipeline.for_jit(), step_ms, seconds)}
        if runner_of(pipeline).host.prepares:
            notes.append(
                "The serial CPU time is not measured for rows that are fetched or unchecked."
            )
        else:
            report["serial"] = serial_figures(pipeline, seconds)
    else:
        notes.append("Streams are not measured: TensorFlow is not installed.")
    if values.resident and not encoded:
        try:
            stages["resident"] = _stage(lambda: resident_batches(pipeline), size, seconds)
        except MemoryError as error:
            notes.append(str(error))
    print(json.dumps(report, indent=1) if values.json else _table(report))


def _stage(make: Callable[[], Iterator[Any]], batch_size: int, seconds: float) -> dict[str, float]:
    """Measures the iterator that `make` returns: its start-up time, throughput and memory."""
    began = time.perf_counter()
    batches = make()
    next(batches)
    first = time.perf_counter() - began
    result = measure(batches, batch_size, seconds)
    memory = psutil.Process().memory_info()
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return result | {
        "first_batch_seconds": first,
        "peak_memory_mb": peak / 1e6,
        "private_memory_mb": (memory.rss - getattr(memory, "shared", 0)) / 1e6,
    }


def serial_figures(pipeline: Pipeline, seconds: float) -> dict[str, float]:
    """Measures the CPU time for each row that further cores cannot share, and the rate it allows.

    It runs the pipeline's graph without the reading, decoding and augmenting, which all threads do.
    That leaves planning, drawing, handing out pieces and delivering batches. These run on several
    threads too, so their sum gives a cautious ceiling.
    """
    runner, size = runner_of(pipeline), pipeline.batch_size
    plan, slots = runner.plan(1), np.arange(size)
    batches = graph_module("running").stream(
        runner.host.dataset(plan, slots, (size,), 0, idle=True),
        lambda step, message: runner.host.explain(plan.rows_at(step, slots), message),
    )
    next(batches)
    ceiling = measure(batches, size, seconds)["images_per_cpu_second"]
    return {"microseconds_per_row": 1e6 / ceiling, "ceiling_images_per_second": ceiling}


def resident_batches(pipeline: Pipeline) -> Iterator[Any]:
    """Yields finished batches of `pipeline.resident()`, with two more queued on the device.

    The queue keeps the device busy while Python handles a batch.
    """
    resident, batch_at = pipeline.resident(), jax.jit(lambda data, step: data.batch_at(step))
    pending = collections.deque(batch_at(resident, step) for step in range(2))
    for step in itertools.count(len(pending)):
        pending.append(batch_at(resident, step))
        yield jax.block_until_ready(pending.popleft())


def _loop(stream: Stream, step_ms: float, seconds: float) -> dict[str, Any]:
    """Returns the stream's statistics after a training loop whose steps only sleep."""
    with stream:
        next(stream)
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            time.sleep(step_ms / 1000)
            next(stream)
    return stream.stats()


def _table(report: dict[str, Any]) -> str:
    """Formats the report as text."""
    lines = [
        report["data"],
        f"Opened in {report['open_seconds']:.2f} s. "
        f"Batch {report['batch_size']} on {report['devices']}.\n",
        " " * 8 + "".join(f"{title:>18}" for title, _ in _COLUMNS.values()),
    ]
    for name, stage in report["stages"].items():
        lines.append(
            f"{name:8}" + "".join(f"{stage[k]:>18{form}}" for k, (_, form) in _COLUMNS.items())
        )
    if serial := report.get("serial"):
        lines.append(
            f"\nThe graph's serial CPU time is {serial['microseconds_per_row']:.2f} us a row, so "
            f"more cores can give up to {serial['ceiling_images_per_second']:,.0f} images/s."
        )
    if loop := report.get("loop"):
        total = sum(loop["stage_seconds"].values()) or 1
        shares = ", ".join(f"{k} {x / total:.0%}" for k, x in loop["stage_seconds"].items())
        lines += [
            f"\nA loop of {loop['step_ms']:g} ms steps waits {loop['wait_share']:.1%} of the time.",
            f"Slowest stage: {loop['slowest_stage']} ({shares}).",
            loop["advice"],
        ]
    return "\n".join(lines + report["notes"])
