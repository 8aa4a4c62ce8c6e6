"""Runs an iterator ahead of its consumer, in a thread."""

import queue
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Self

DEPTH = 3
_JOIN_SECONDS = 2.0


class Background:
    """Up to DEPTH items ahead. The thread ends when this is closed or dropped, or Python exits."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(DEPTH):
            self._permits.put(True)
        stopped = threading.Event()
        # The thread holds no reference to this object, so dropping it is enough to stop it.
        arguments = (items, self._ready, self._permits, stopped)
        thread = threading.Thread(target=_produce, args=arguments, name="jaxdata", daemon=True)
        self.close = weakref.finalize(self, _stop, thread, self._permits, stopped)
        thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item, error = self._ready.get()
        if error is not None:
            try:
                raise error
            finally:
                error = None  # Or the traceback and this frame keep each other alive.
        self._permits.put(True)
        return item


def _produce(
    items: Iterator[Any],
    ready: queue.SimpleQueue,
    permits: queue.SimpleQueue,
    stopped: threading.Event,
) -> None:
    try:
        while permits.get() and not stopped.is_set():
            ready.put((next(items), None))
    except BaseException as error:
        ready.put((None, error))
    finally:
        if close := getattr(items, "close", None):
            close()


def _stop(thread: threading.Thread, permits: queue.SimpleQueue, stopped: threading.Event) -> None:
    stopped.set()
    permits.put(False)
    # A thread that is still inside XLA or TensorFlow when Python exits aborts the process.
    if thread is not threading.current_thread():
        thread.join(_JOIN_SECONDS)
