"""Runs an iterator in a thread, ahead of its consumer, and ends that thread safely."""

import atexit
import contextlib
import queue
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Self

import jax

DEPTH = 3
_CLOSE_SECONDS = 2.0  # How long `close` waits for the thread.
_QUIET_SECONDS = 1.0  # How long the exit waits for a thread that is not at work in a library.
_EXIT_SECONDS = 300.0  # How long the exit waits at most.

# JAX keeps `with` settings for each thread. These decide what a computation gives, so the new
# thread inherits them. Debugging aids, such as `jax.no_tracing`, stay with the code that they wrap.
_INHERITED = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


class Background:
    """An iterator that stays up to DEPTH items ahead of its consumer.

    The thread ends when this is closed or dropped, or when Python exits. Any thread may call
    `close`, and a consumer that is waiting then sees the end of the items.
    """

    def __init__(self, items: Iterator[Any]) -> None:
        # The thread holds no reference to this object, so dropping it is enough to stop it.
        self._producer = _Producer(items)
        self.close = weakref.finalize(self, self._producer.close)
        self.close.atexit = False
        self._producer.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item, error = self._producer.ready.get()
        if error is not None:
            # The thread has ended, so a later call would otherwise wait for ever.
            self._producer.ready.put((None, StopIteration()))
            try:
                raise error
            finally:
                error = None  # Otherwise the traceback and this frame keep each other alive.
        self._producer.permits.put(True)
        return item


class _Producer(threading.Thread):
    """Makes one item for each permit, and puts it or the error that it raised in `ready`."""

    def __init__(self, items: Iterator[Any]) -> None:
        # It is a daemon so that an iterable that never returns cannot keep Python from exiting.
        super().__init__(name="jaxdata", daemon=True)
        self.ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(DEPTH):
            self.permits.put(True)
        self._items, self._wanted = items, True
        self._settings = [(setting, setting.value) for setting in _INHERITED]

    def run(self) -> None:
        items, self._items = self._items, iter(())
        with contextlib.ExitStack() as stack:
            for setting, value in self._settings:
                stack.enter_context(setting(value))
            # A transfer guard looks for accidental transfers, and this thread exists to make them.
            stack.enter_context(jax.transfer_guard("allow"))
            if close := getattr(items, "close", None):
                stack.callback(close)
            try:
                while self.permits.get() and self._wanted:
                    self.ready.put((next(items), None))
            except BaseException as error:
                self.ready.put((None, error))

    def stop(self) -> None:
        """Tells the thread to end after its current item, and wakes a consumer that is waiting."""
        self._wanted = False
        self.permits.put(False)
        self.ready.put((None, StopIteration()))

    def close(self) -> None:
        """Stops the thread, and waits briefly for it to end."""
        self.stop()
        if self is not threading.current_thread() and self.is_alive():
            self.join(_CLOSE_SECONDS)


@atexit.register
def _end_threads() -> None:
    """Waits for threads that are inside JAX or TensorFlow, since exiting under them aborts.

    A thread that is anywhere else, such as in a user's iterable that blocks, is left behind. So is
    every thread after Ctrl-C, when the user does not want to wait for a compilation.
    """
    producers = [thread for thread in threading.enumerate() if isinstance(thread, _Producer)]
    for producer in producers:
        producer.stop()
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    last_at_work = time.monotonic()
    deadline = last_at_work + (_QUIET_SECONDS if interrupted else _EXIT_SECONDS)
    while producers and time.monotonic() < min(deadline, last_at_work + _QUIET_SECONDS):
        cpu_before = time.process_time()
        producers[0].join(0.05)
        computing = time.process_time() - cpu_before > 0.005
        producers = [producer for producer in producers if producer.is_alive()]
        packages = {_running_package(producer) for producer in producers}
        # JAX may be waiting for a compiler in another process. TensorFlow may be waiting for input
        # that never comes, so it counts only while this process is using the CPU.
        if packages & {"jax", "jaxlib"} or ("tensorflow" in packages and computing):
            last_at_work = time.monotonic()


def _running_package(thread: threading.Thread) -> str:
    """Returns the top-level package of the innermost Python function that a thread is running."""
    frame = sys._current_frames().get(thread.ident or 0)
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""
