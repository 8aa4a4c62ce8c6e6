"""Gets an object's rows in other processes, if that is slow enough to pay and can be done.

A fork would copy the locks that threads of JAX or TensorFlow hold, and share the position of each
open file. `multiprocessing`'s other methods run the user's script again. So a worker is a fresh
Python that is sent the pickled object. Whatever a worker cannot do is done by this process, one
row at a time, since nothing says that `__getitem__` is safe to call from several threads.
"""

import concurrent.futures
import contextlib
import functools
import io
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata import parallel
from jaxdata.errors import DataError, warn_once
from jaxdata.indexable import rows

# Workers pay off if a row takes longer than sending it, and the rest longer than starting them.
ROW_SECONDS, START_SECONDS = 3e-4, 1.0
NUMBER = 0  # A key that no field can have.
_WARNED_SECONDS = 30
_PROBED_ROWS = 4
_MOST_PICKLED, _MOST_IN_ARRAYS = 256 << 20, 32 << 20
_WORKER_BYTES = 512 << 20  # About what a Python takes that has imported torch.
# What the object prints must not end up among the rows.
_PROGRAM = """
import os, pickle, sys
requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0), os.dup2(2, 1)
try:
    sys.path[:] = pickle.load(requests)
    function = pickle.loads(pickle.load(requests))
    while True:
        pickle.dump(function(pickle.load(requests)), replies, 5)
        replies.flush()
finally:
    os._exit(0)
"""
_ONE_CORE = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class RowWorkers:
    """Gets the rows of an object, as `rows.row_of` makes them. It must be closed.

    Attributes:
      ended: Once this is set, as after Ctrl-C, no worker is asked for another row.
    """

    def __init__(self, title: str, dataset: Any) -> None:
        self._title, self._dataset, self._count = title, dataset, len(dataset)
        self._started: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._has_workers, self._own_turn = threading.Event(), threading.Lock()
        self.ended, self._seconds_left = threading.Event(), 0.0

    def numbered(self) -> Iterator[dict[Any, Any]]:
        """Yields each row with its NUMBER, or only that where `row` is to have a worker get it."""
        probes: dict[int, Any] = {}
        spent, may_start = 0.0, parallel.CPUS > 1
        for number in range(self._count):
            if self._has_workers.is_set():
                yield {NUMBER: number}
                continue
            start = time.perf_counter()
            row = self.own_row(number)
            spent += time.perf_counter() - start
            if number < _PROBED_ROWS:
                probes[number] = row
            elif may_start and spent > ROW_SECONDS * number:
                self._seconds_left = spent / number * (self._count - number)
                if self._seconds_left > START_SECONDS:
                    may_start = False
                    self._start(probes)
            yield {NUMBER: number, **row}

    def own_row(self, number: int) -> dict[str, Any]:
        """Gets a row in this process."""
        try:
            return rows.row_of(self._dataset, number)
        except Exception as error:
            raise DataError(
                f"{self._title}, row {number} cannot be read ({type(error).__name__}: {error}). "
                "Mend it, or leave it out."
            ) from error

    def row(self, number: int) -> dict[str, Any]:
        """Has a worker get a row. Any thread may call this."""
        if self.ended.is_set():
            raise concurrent.futures.CancelledError
        worker = self._idle.get()
        try:
            row = _ask(worker, number)
        finally:
            self._idle.put(worker)
        if row is not None:
            return row
        with self._own_turn:  # A bad row ends its worker, and raises its error here.
            return self.own_row(number)

    def close(self) -> None:
        """Ends the workers."""
        self.ended.set()
        for worker, thread in self._started:
            worker.kill()
            thread.join()
            with contextlib.suppress(OSError), worker:  # This closes its pipes, and waits for it.
                pass

    def _start(self, probes: dict[int, Any]) -> None:
        import psutil

        def prepare(worker: subprocess.Popen[bytes]) -> None:
            _ask(worker, sys.path, answered=False)
            _ask(worker, pickled, answered=False)
            try:
                np.testing.assert_equal({number: _ask(worker, number) for number in probes}, probes)
            except AssertionError:
                self._warn("another process gets other rows or none, as with a random transform")
            else:
                self._idle.put(worker)
                self._has_workers.set()

        try:
            pickled = _pickled(functools.partial(rows.row_of, self._dataset))
            room = psutil.virtual_memory().available // (2 * (_WORKER_BYTES + 8 * len(pickled)))
            for _ in range(min(parallel.CPUS, max(room, 2))):
                worker = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | _ONE_CORE,
                    start_new_session=True,  # Ctrl-C is for this process, which ends the others.
                )
                thread = threading.Thread(target=prepare, args=[worker], daemon=True)
                thread.start()
                self._started.append((worker, thread))
        except Exception as error:  # An object can refuse to pickle with any kind of error.
            self._warn(f"it cannot be sent to other processes ({error})")

    def _warn(self, cause: str) -> None:
        if self._seconds_left > _WARNED_SECONDS and not self.ended.is_set():
            warn_once(f"The rows of {self._title} are read on one core, since {cause}.")


def _ask(worker: Any, request: Any, answered: bool = True) -> Any:
    """Sends a request, and returns the reply, or None if the worker has ended."""
    try:
        pickle.dump(request, worker.stdin)
        worker.stdin.flush()
        return pickle.load(worker.stdout) if answered else None
    except (OSError, EOFError, pickle.UnpicklingError):
        return None


def _pickled(function: Any) -> bytes:
    """Pickles also what a script or a notebook defines, but raises before it copies much data."""
    import cloudpickle

    class File(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > _MOST_PICKLED:
                raise MemoryError("it holds its data in memory")
            return super().write(data)

    class Pickler(cloudpickle.Pickler):
        in_arrays = 0

        def reducer_override(self, value: Any) -> Any:
            # A mapped array or a tensor is copied whole before any of it is written.
            self.in_arrays += (
                getattr(value, "nbytes", 0) if hasattr(type(value), "__array__") else 0
            )
            if self.in_arrays > _MOST_IN_ARRAYS:
                raise MemoryError("it holds large arrays")
            return super().reducer_override(value)

    cloudpickle.register_pickle_by_value(rows)
    Pickler(file := File()).dump(function)
    return file.getvalue()
