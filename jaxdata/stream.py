"""`Stream`: the iterator that every way out of a pipeline returns."""

import time
from collections.abc import Generator, Iterator
from typing import Any, Self

import numpy as np
from jax.profiler import TraceAnnotation

from jaxdata.state import Fingerprint, make_state

STAGES = ("read", "decode", "augment", "transfer")
Timed = tuple[Any, np.ndarray]
"""A batch, and the seconds that it spent in each of the first few STAGES."""

_ADVICE = {
    "read": "Keep the data on a local disk or in memory; for data larger than memory, use "
    "`jaxdata pack` and shuffle=BlockShuffle(); for small images, try Pipeline.resident().",
    "decode": "Give the job more cores, or, if the data is not in tiles yet, run "
    "`jaxdata pack --max_side=500 --quality=90`.",
    "augment": "Move ops from host= to device=, replace ops.tensorflow() functions with built-in "
    "ops, or use lighter device ops.",
    "transfer": "Send fewer bytes (smaller crops, source.select() of fewer fields), or try "
    "Pipeline.resident().",
}


class Stream:
    """An iterator of batches, and a context manager that stops its threads."""

    def __init__(
        self, batches: Iterator[Timed], step: int = 0, fingerprint: Fingerprint | None = None
    ) -> None:
        self._batches: Iterator[Timed] | None = batches
        self._step, self._first_step = step, step
        self._fingerprint = fingerprint
        self._failure: str | None = None
        self._stage_seconds = np.zeros(len(STAGES))
        self._opened = self._first_at = self._last_at = time.perf_counter()
        self._waited = 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._failure:
            raise RuntimeError(
                f"The stream stopped at step {self._step} with {self._failure}. "
                "Open a new one with start=stream.state()."
            )
        if self._batches is None:
            raise StopIteration
        asked = time.perf_counter()
        try:
            with TraceAnnotation("jaxdata/wait"):
                batch, seconds = next(self._batches)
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
        self._step += 1
        return batch

    def state(self) -> dict[str, Any]:
        """Where to resume: small and JSON-safe. It counts only the batches that were taken."""
        if self._fingerprint is None:
            raise TypeError("This stream wraps an iterable that has no state. Count its batches.")
        return make_state(self._step, self._fingerprint)

    def stats(self) -> dict[str, Any]:
        """How long the loop has waited for batches after the first, and on which stage."""
        batches = self._step - self._first_step
        elapsed = self._last_at - self._first_at
        share = self._waited / elapsed if elapsed else 0.0
        stages = dict(zip(STAGES, self._stage_seconds.tolist(), strict=True))
        slowest = max(stages, key=stages.__getitem__) if any(stages.values()) else None
        return {
            "batches": batches,
            "first_batch_seconds": self._first_at - self._opened,
            "wait_seconds": self._waited,
            "wait_share": share,
            "stage_seconds": stages,
            "slowest_stage": slowest,
            "advice": _ADVICE[slowest] if slowest and share > 0.02 else "The input keeps up.",
        }

    def close(self) -> None:
        """Stops the threads and frees the prefetched batches. `state` and `stats` still work."""
        batches, self._batches = self._batches, None
        if close := getattr(batches, "close", None):
            close()

    def _with_seconds(self) -> Generator[Timed, None, None]:
        """The remaining batches, for a stream that takes this one over."""
        with self:
            before = self._stage_seconds.copy()
            for batch in self:
                yield batch, self._stage_seconds - before
                before = self._stage_seconds.copy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
