"""Runs many range requests at a time on one thread, and tries slow and failed ones again."""

import asyncio
import atexit
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import random
import threading
import weakref
from collections.abc import AsyncIterator, Iterable
from typing import Any, Protocol

from jaxdata.io import remote_files
from jaxdata.io.remote_files import UnreachableError
from jaxdata.parallel import CPUS

AT_ONCE = min(max(32 * CPUS, 128), 512)
BYTES_AT_ONCE = min(max(CPUS, 2), 16) * (32 << 20)
ATTEMPTS = 8
# An attempt is given up after the longer of these two, and a second more for each 2 MB. Each
# further attempt gets twice as long, up to `remote_files.SILENCE_SECONDS` beside those seconds.
PATIENCE_SECONDS, _TIMES_THE_USUAL = 1.0, 5
_SLOWEST_BYTES_A_SECOND = 2e6
_TICK_SECONDS = 0.05


class Ranged(Protocol):
    """A remote object, as requests need it."""

    name: str

    def connect(self) -> None:
        """Makes the client. It may block, so it is never called on the requests' thread."""

    async def get(self, start: int, stop: int) -> memoryview:
        """Makes one attempt. Raises `UnreachableError` if another one could succeed."""


@dataclasses.dataclass
class Traffic:
    """What has been asked of servers. `requests` counts every attempt."""

    bytes: int = 0
    requests: int = 0
    retries: int = 0


class Request(concurrent.futures.Future[memoryview]):
    """The future bytes of an object from `start` to `stop`."""

    def __init__(self, file: Any, start: int, stop: int) -> None:
        super().__init__()
        self.file, self.start, self.stop = file, start, stop


class Requests:
    """A queue of requests that start in order. Closing it ends them all, also those under way."""

    def __init__(self, traffic: Traffic | None = None) -> None:
        self.traffic, self._loop = traffic or Traffic(), _loop()
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: dict[asyncio.Task[memoryview], Request] = {}
        self._bytes, self._usual_seconds, self._closed = 0, 0.0, False
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._clock, self._is_ticking = 0.0, False
        _open.add(self)

    def add(self, requests: Iterable[Request]) -> None:
        """Queues requests. Any thread may call this."""
        for request in requests:
            request.file.connect()
            self._waiting.append(request)
        self._loop.call_soon_threadsafe(self._start_more)

    def close(self) -> None:
        """Cancels every request that has not ended. None starts after this returns."""
        self._closed = True
        self._loop.call_soon_threadsafe(self._start_more)

    def __enter__(self) -> "Requests":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_more(self) -> None:
        if self._closed:
            for task in self._running:
                task.cancel()
            while self._waiting:
                self._waiting.popleft().cancel()
        while self._waiting and len(self._running) < AT_ONCE and self._bytes < BYTES_AT_ONCE:
            request = self._waiting.popleft()
            task = self._loop.create_task(self._fetch(request.file, request.start, request.stop))
            self._running[task] = request
            self._bytes += request.stop - request.start
            task.add_done_callback(self._finish)

    def _finish(self, task: "asyncio.Task[memoryview]") -> None:
        request = self._running.pop(task)
        self._bytes -= request.stop - request.start
        if task.cancelled():
            request.cancel()
        elif error := task.exception():
            request.set_exception(error)
        else:
            request.set_result(task.result())
        if not self._closed:
            self._start_more()

    async def _fetch(self, file: Ranged, start: int, stop: int) -> memoryview:
        for attempt in range(ATTEMPTS):
            if self._closed:
                raise asyncio.CancelledError
            patience = max(PATIENCE_SECONDS, _TIMES_THE_USUAL * self._usual_seconds)
            patience = min(patience * 2**attempt, max(patience, remote_files.SILENCE_SECONDS))
            patience += (stop - start) / _SLOWEST_BYTES_A_SECOND * 2**attempt
            self.traffic.requests += 1
            self.traffic.retries += attempt > 0
            began = self._clock
            try:
                async with self._timeout(patience):
                    data = await file.get(start, stop)
            except TimeoutError:
                cause = f"it did not arrive within {patience:.0f} s"
            except UnreachableError as error:
                cause = str(error)
                if attempt < ATTEMPTS - 1:
                    longest = remote_files.FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
                    await asyncio.sleep(random.uniform(0.5, 1) * longest)
            else:
                self._usual_seconds += (self._clock - began - self._usual_seconds) / 16
                self.traffic.bytes += len(data)
                return data
        raise UnreachableError(
            f"{file.name} cannot be read: {ATTEMPTS} requests for its bytes {start} to {stop} "
            f"failed (the last: {cause}). Check the server, the network and any proxy."
        )

    @contextlib.asynccontextmanager
    async def _timeout(self, seconds: float) -> AsyncIterator[None]:
        """Times out by a clock that stands still while this thread cannot run.

        Tracing a graph can hold the interpreter lock for seconds, which is not the server's fault.
        """
        async with asyncio.timeout(None) as timeout:
            self._deadlines[timeout] = self._clock + seconds
            if not self._is_ticking:
                self._is_ticking = True
                self._loop.call_later(_TICK_SECONDS, self._tick)
            try:
                yield
            finally:
                self._deadlines.pop(timeout, None)

    def _tick(self) -> None:
        self._clock += _TICK_SECONDS
        for timeout in [one for one, at in self._deadlines.items() if at < self._clock]:
            del self._deadlines[timeout]
            timeout.reschedule(self._loop.time())
        self._is_ticking = bool(self._deadlines)
        if self._is_ticking:
            self._loop.call_later(_TICK_SECONDS, self._tick)


_open: weakref.WeakSet[Requests] = weakref.WeakSet()
_starting = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        loop, process = _started()
    if process != os.getpid():
        raise RuntimeError(
            "This process was forked after its parent had read from a bucket, and the client's "
            'threads did not come along. Start processes with multiprocessing.get_context("spawn").'
        )
    return loop


@functools.cache
def _started() -> tuple[asyncio.AbstractEventLoop, int]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jaxdata requests", daemon=True).start()
    atexit.register(_end_requests, loop, os.getpid())
    return loop, os.getpid()


def _end_requests(loop: asyncio.AbstractEventLoop, process: int) -> None:
    """The client's threads call into Python when a request ends, which aborts during the exit."""
    if process == os.getpid():
        for requests in list(_open):
            requests.close()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.1), loop).result()
