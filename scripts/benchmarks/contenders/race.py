"""Measures contenders in turn, round after round, so that a noisy machine treats them alike."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import psutil


@dataclasses.dataclass(frozen=True)
class Contender:
    """A function of this folder that returns endless batches, and what it needs to run."""

    name: str
    module: str
    function: str
    options: dict[str, Any]
    python: str = sys.executable
    needs: str = "numpy"

    def installed(self) -> bool:
        check = f"import importlib.util as u; assert u.find_spec({self.needs!r})"
        return not subprocess.run([self.python, "-c", check], capture_output=True).returncode


def race(
    contenders: Sequence[Contender], seconds: float, rounds: int, before_round: Callable[[], None]
) -> dict[str, dict[str, float]]:
    """Median images per second and per CPU-second of each contender that is installed."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for contender in contenders:
            if not contender.installed():
                print(f"{contender.name}: {contender.needs} is not installed", file=sys.stderr)
                continue
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            workers[contender.name] = (stack.enter_context(_start(contender, log)), log)
            _answer(contender.name, *workers[contender.name])
        rates: dict[str, list[list[float]]] = {name: [] for name in workers}
        for _ in range(rounds):
            before_round()
            for name, (process, log) in workers.items():
                _wait_for_quiet([worker for worker, _ in workers.values()])
                print(seconds, file=process.stdin, flush=True)
                rates[name].append(json.loads(_answer(name, process, log)))
    keys = ("per_second", "per_cpu_second")
    return {
        name: dict(zip(keys, map(statistics.median, zip(*rows, strict=True)), strict=True))
        for name, rows in rates.items()
    }


def _start(contender: Contender, log: IO[str]) -> subprocess.Popen:
    worker = Path(__file__).with_name("worker.py")
    command = [contender.python, str(worker), contender.module, contender.function]
    return subprocess.Popen(
        [*command, json.dumps(contender.options)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        env={"JAX_PLATFORMS": "cpu", **os.environ},
    )


def _answer(name: str, process: subprocess.Popen, log: IO[str]) -> str:
    assert process.stdout
    if line := process.stdout.readline():
        return line
    log.seek(0)
    raise RuntimeError(f"{name} failed:\n{log.read()[-3000:]}")


def _wait_for_quiet(workers: Sequence[subprocess.Popen]) -> None:
    """Lets the last contender finish prefetching, so that it takes no time from the next.

    That can take long, since tf.data's autotuning lets its buffers grow to gigabytes.
    """
    processes = [psutil.Process(worker.pid) for worker in workers]
    used = -1.0
    for _ in range(1200):
        before, used = used, sum(sum(process.cpu_times()[:2]) for process in processes)
        if used - before < 0.015:
            return
        time.sleep(0.1)
    raise RuntimeError("A contender is still busy after two minutes, and would slow the next one.")
