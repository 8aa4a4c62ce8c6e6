"""Defines `Stream`, the iterator of batches that a pipeline and `prefetch` return."""

import contextlib
import ctypes
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

import numpy as np
from jax.profiler import TraceAnnotation

from jaxdata.errors import DataError
from jaxdata.io.requests import Traffic
from jaxdata.state import Identity

STAGES = ("read", "decode", "augment", "transfer")
Timed = tuple[Any, np.ndarray]
"""A batch, and the seconds that it spent in each of the first few STAGES."""

_ADVICE = {
    "fetch": "Use shuffle=BlockShuffle(lanes=...), which makes far fewer requests; raise "
    "cache_bytes; and keep the bucket in the hosts' region.",
    "read": "Keep the data on a local disk or in memory; for data larger than memory, use "
    "`jaxdata pack` and shuffle=BlockShuffle(); for small images, try Pipeline.resident().",
    "decode": "Give the job more cores, or run `jaxdata pack --max_side=500 --quality=90`.",
    "augment": "Give the job more cores, replace your own functions with built-in ops, or, on a "
    "GPU, move ops from host= to device=.",
    "transfer": "Send fewer bytes (smaller crops, source.select() of fewer fields), or try "
    "Pipeline.resident().",
}


@dataclasses.dataclass
class Tally:
    """The counters and callbacks that a stream shares with the stages that make its batches.

    Attributes:
      damaged: For each step that has been made and has damaged rows, how many. A stream empties it.
      traffic: What the fetch stage has asked of servers.
      fetch_seconds: How long the later stages have waited for it, after the first batch.
      on_decoding: Measures what a pack would give, and returns that as advice if it can.
    """

    damaged: dict[int, int] = dataclasses.field(default_factory=dict)
    traffic: Traffic = dataclasses.field(default_factory=Traffic)
    fetch_seconds: float = 0.0
    on_decoding: Callable[[], str | None] = lambda: None
    _closers: list[Callable[[], None]] | None = dataclasses.field(default_factory=list)

    def on_close(self, call: Callable[[], None]) -> None:
        """Has `call` run as soon as the stream is closed, to end a stage that may be waiting."""
        if (closers := self._closers) is not None:
            closers.append(call)
        if self._closers is None:
            call()

    def close(self) -> None:
        """Runs the functions that were given to `on_close`."""
        closers, self._closers = self._closers, None
        for call in closers or ():
            call()


class Stream:
    """An iterator of batches, and a context manager that stops its threads.

    Several threads may take batches from one stream, and each batch then goes to one of them.
    A stream belongs to the process that opened it.

    >>> import jaxdata as jd
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=64)
    >>> with train.as_numpy() as stream:
    ...     batch, state = next(stream), stream.state()
    >>> batch["image"].shape, state["step"]
    ((64, 28, 28, 1), 1)
    """

    def __init__(
        self,
        batches: Iterator[Timed],
        step: int = 0,
        identity: Identity | None = None,
        tally: Tally | None = None,
        stack: int = 1,
    ) -> None:
        self._batches: Iterator[Timed] | None = batches
        self._step, self._first_step = step, step
        self._identity, self._stack = identity, stack
        self._tally, self._damaged_rows = tally or Tally(), 0
        self._damaged = self._tally.damaged
        self._lock, self._process = threading.RLock(), os.getpid()
        self._failure: str | None = None
        self._stage_seconds = np.zeros(len(STAGES))
        self._opened = self._first_at = self._last_at = time.perf_counter()
        self._waited = 0.0
        _streams.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if os.getpid() != self._process:
            raise RuntimeError(
                "This stream was opened before a fork, and its threads did not come along. Start "
                'processes with multiprocessing.get_context("spawn"), and open a stream in each.'
            )
        with self._lock:
            return self._next()

    def _next(self) -> Any:
        if self._failure:
            raise RuntimeError(
                f"The stream stopped at step {self._step} with {self._failure}. "
                "Open a new one with start=stream.state()."
            )
        if (batches := self._batches) is None:
            raise StopIteration
        asked = time.perf_counter()
        try:
            with TraceAnnotation("jaxdata/wait"):
                batch, seconds = next(batches)
        except BaseException as error:
            # A failed stream must not look like a finished one, nor go on after a lost batch.
            self._failure = None if isinstance(error, StopIteration) else repr(error)
            self.close()
            raise
        if self._step > self._first_step:
            self._stage_seconds[: len(seconds)] += seconds
            self._last_at = time.perf_counter()
            self._waited += self._last_at - asked
        else:
            self._first_at = self._last_at = time.perf_counter()
        for _ in range(self._stack):
            self._damaged_rows += self._damaged.pop(self._step, 0)
            self._step += 1
        if self._identity:  # The padding that fills up the last stack does not count.
            self._step = min(self._step, self._identity.plan.steps)
        return batch

    def state(self) -> dict[str, Any]:
        """Says where to resume. Only the batches that were taken count, not prefetched ones.

        Returns:
          A small dict to pass as `start=`. It holds only integers, so both JSON and Orbax can save
          it. `state["step"]` is the number of the next batch.
        """
        if self._identity is None:
            raise TypeError("This stream wraps an iterable that has no state. Count its batches.")
        return self._identity.state_at(self._step)

    def stats(self) -> dict[str, Any]:
        """Tells how long the loop has waited for batches after the first, and on which stage.

        Returns:
          A dict of `batches`, `first_batch_seconds`, `wait_seconds`, `wait_share` (of the time
          since the first batch), `stage_seconds` (by stage), `slowest_stage` and `advice`. It also
          has `damaged_rows`, the number of rows of this host's batches that were masked as damaged.
          For data in a bucket, `fetched_bytes`, `requests` and `retries` count what has been
          fetched so far, rows of later batches included. If the loop waits for decoding, `advice`
          names the kind of file, and says how much faster a pack of a few of the images was. The
          first such call takes up to a second or two to measure that.
        """
        batches = self._step - self._first_step
        elapsed = self._last_at - self._first_at
        share = self._waited / elapsed if elapsed else 0.0
        stages = dict(zip(STAGES, self._stage_seconds.tolist(), strict=True))
        slowest = max(stages, key=stages.__getitem__) if any(stages.values()) else None
        # The other stages add up the time of all threads, so they cannot be compared with this one.
        stages["fetch"], traffic = self._tally.fetch_seconds, self._tally.traffic
        slowest = "fetch" if stages["fetch"] > elapsed / 2 > 0 else slowest
        advice = _ADVICE[slowest] if slowest and share > 0.02 else "The input keeps up."
        if advice is _ADVICE["decode"]:
            with contextlib.suppress(DataError, OSError):  # The stream itself reports bad files.
                advice = self._tally.on_decoding() or advice
        return {
            "batches": batches,
            "first_batch_seconds": self._first_at - self._opened,
            "wait_seconds": self._waited,
            "wait_share": share,
            "stage_seconds": stages,
            "slowest_stage": slowest,
            "advice": advice,
            "damaged_rows": self._damaged_rows,
            "fetched_bytes": traffic.bytes,
            "requests": traffic.requests,
            "retries": traffic.retries,
        }

    def close(self) -> None:
        """Stops the threads and frees the prefetched batches. `state` and `stats` still work.

        Any thread may call it. Other threads that are reading the stream then see its end.

        Returns:
          None.
        """
        if os.getpid() != self._process:
            return  # The threads are the parent's, and waiting for them here would never end.
        batches, self._batches = self._batches, None
        self._tally.close()
        # A generator cannot be closed while another thread runs it. A prefetching iterator can,
        # and closing it is what wakes the thread that holds the lock.
        with self._lock if isinstance(batches, Generator) else contextlib.nullcontext():
            if close := getattr(batches, "close", None):
                close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


def _leak_inherited_streams() -> None:
    """Keeps a forked child from ever freeing its parent's streams, even as Python exits.

    Freeing a tf.data iterator waits for its threads, which do not exist in the child.
    """
    for stream in _streams:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))


os.register_at_fork(after_in_child=_leak_inherited_streams)


def continued_through(
    stream: Stream, stage: Callable[[Generator[Timed, None, None]], Iterator[Timed]]
) -> Stream:
    """Makes a stream that takes over `stream` and its state, and adds one more stage to it."""

    def timed() -> Generator[Timed, None, None]:
        with stream:
            before = stream._stage_seconds.copy()
            for batch in stream:
                yield batch, stream._stage_seconds - before
                before = stream._stage_seconds.copy()

    step = stream._step  # The stage may start to take batches at once.
    stream._damaged = {}  # The new stream counts the damaged rows, as it delivers them.
    return Stream(stage(timed()), step, stream._identity, stream._tally, stream._stack)
