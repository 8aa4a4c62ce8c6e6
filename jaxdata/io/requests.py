"""Runs all requests to servers on one thread, under one policy for trying them again.

`retried` is that policy, and a `Gate` is what it remembers of a busy server. `Requests` is the
queue through which ranges are read. docs/cache.md describes the behaviour that users see.
"""

import asyncio
import atexit
import collections
import concurrent.futures
import dataclasses
import math
import os
import random
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from jaxdata.errors import MissingFileError
from jaxdata.parallel import CPUS

AT_ONCE = min(max(32 * CPUS, 128), 512)
BYTES_AT_ONCE = min(max(CPUS, 2), 16) * (32 << 20)
FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
# A busy server is waited for this long if it says how long to pause. If it does not say, this many
# pauses take about as long.
BUSY_SECONDS, _BUSY_ATTEMPTS = 900, 45
# A range has stalled if less than `_SOME_BYTES` of it arrive within the longer of these two, and a
# second more for each 2 MB. Each stall doubles that time, up to the client's timeout.
PATIENCE_SECONDS, _TIMES_THE_USUAL = 1.0, 5
_SOME_BYTES, _SLOWEST_BYTES_A_SECOND, _TICK_SECONDS = 4096, 2e6, 0.05

_T = TypeVar("_T")


class UnreachableError(MissingFileError):
    """A failure that may pass: no connection, silence, a cut body or an overloaded server.

    Attributes:
        is_busy: Whether the server works, and wants fewer requests.
        retry_after: The seconds that the server asked us to wait, or 0.
    """

    is_busy, retry_after = False, 0.0


class Gate:
    """Holds requests back from a busy server. It is entered for each attempt.

    A refusal halves the number of requests that may be under way, and a success adds one. A pause
    that the server asks for applies to all requests.

    Attributes:
        paused_seconds: The sum of all pauses so far.
    """

    def __init__(self) -> None:
        self.paused_seconds, self._running, self._limit = 0.0, 0, 4 * AT_ONCE
        self._pause: asyncio.Task[None] | None = None
        self._turns: collections.deque[asyncio.Future[None]] = collections.deque()

    async def __aenter__(self) -> None:
        if self._running < self._limit and not (self._pause or self._turns):
            self._running += 1
            return
        self._turns.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            self._running -= not turn.cancelled()
            self._admit()
            raise

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._limit += 1
        elif isinstance(error, UnreachableError) and error.is_busy:
            self._limit = max(min(self._limit, self._running) // 2, 1)
            if 0 < error.retry_after <= BUSY_SECONDS and not self._pause:
                self._pause = asyncio.create_task(self._wait(error.retry_after))
        self._running -= 1
        self._admit()

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self.paused_seconds, self._pause = self.paused_seconds + seconds, None
        self._admit()

    def _admit(self) -> None:
        while self._turns and self._running < self._limit and not self._pause:
            if not (turn := self._turns.popleft()).cancelled():
                self._running += 1
                turn.set_result(None)


async def retried(
    attempt: Callable[[], Awaitable[_T]],
    server: str,
    attempts: int,
    *,
    progress: Callable[[], int] = int,
    hurry: bool = False,
) -> _T:
    """The result of `attempt`, which is made again after each `UnreachableError`.

    Args:
        attempt: Makes one request.
        server: Names the server. All requests to it pass one `Gate`.
        attempts: How many failures in a row end it. Those of a busy server do not count.
        progress: How many bytes have arrived. Counting starts again whenever that has grown.
        hurry: Whether to treat a busy server as one that fails.
    """
    gate = _thread().gates[server]
    failures, refusals, furthest, paused = 0, 0, progress(), gate.paused_seconds
    while True:
        try:
            async with Gate() if hurry else gate:
                return await attempt()
        except UnreachableError as error:
            if progress() > furthest:
                failures, refusals, furthest, paused = -1, 0, progress(), gate.paused_seconds
            if hurry or not error.is_busy:
                failures += 1
            elif not error.retry_after:
                refusals += 1
            elif gate.paused_seconds - paused + error.retry_after <= BUSY_SECONDS:
                continue  # The gate makes the pause.
            else:
                raise
            if failures >= attempts or refusals >= _BUSY_ATTEMPTS:
                raise
        longest = min(FIRST_PAUSE_SECONDS * 2 ** (failures + refusals - 1), _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(random.uniform(0.5, 1) * longest)


def run(work: Coroutine[Any, Any, _T]) -> _T:
    """Waits for `work`, which runs on the requests' thread. Ctrl-C cancels it."""
    future = asyncio.run_coroutine_threadsafe(work, _thread().loop)
    try:
        return future.result()
    finally:
        future.cancel()


@dataclasses.dataclass
class Traffic:
    """What has been asked of servers. `requests` counts every attempt."""

    bytes: int = 0
    requests: int = 0
    retries: int = 0


class Request(concurrent.futures.Future[memoryview]):
    """The future bytes of `file`, a `RemoteObject`, from `start` to `stop`."""

    def __init__(self, file: Any, start: int, stop: int) -> None:
        super().__init__()
        self.file, self.start, self.stop = file, start, stop


@dataclasses.dataclass(eq=False, slots=True)
class _Transfer:
    """A range that is under way. `since` is when `arrived` had last grown well, to `noted`."""

    size: int
    timeout: float
    chunks: list[bytes] = dataclasses.field(default_factory=list)
    arrived: int = 0
    noted: int = 0
    since: float = 0.0
    attempts: int = 0
    stalls: int = 0

    def take(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.arrived += len(chunk)


class Requests:
    """A queue of requests that start in order. Closing it ends them all, also those under way.

    A range that stalls is dropped long before the server's timeout, since a batch waits for its
    slowest row. The next attempt asks only for the bytes that have not arrived.
    """

    def __init__(self, traffic: Traffic | None = None) -> None:
        self.traffic, self._loop = traffic or Traffic(), _thread().loop
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: dict[asyncio.Task[memoryview], Request] = {}
        self._watched: dict[_Transfer, asyncio.Timeout] = {}
        self._bytes, self._usual_seconds, self._closed = 0, 0.0, False
        self._clock, self._is_ticking = 0.0, False
        _thread().queues.add(self)

    def add(self, requests: Iterable[Request]) -> None:
        """Queues requests. Any thread may call this."""
        for request in requests:
            request.file.client.connect()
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

    async def _fetch(self, file: Any, start: int, stop: int) -> memoryview:
        client = file.client
        transfer = _Transfer(stop - start, client.timeout or math.inf)

        async def attempt() -> None:
            if self._closed:
                raise asyncio.CancelledError
            self.traffic.requests += 1
            self.traffic.retries += transfer.attempts > 0
            transfer.attempts += 1
            began = transfer.since = self._clock
            if not self._is_ticking:
                self._is_ticking = True
                self._loop.call_later(_TICK_SECONDS, self._tick)
            try:
                async with asyncio.timeout(None) as self._watched[transfer]:
                    rest = start + transfer.arrived
                    await client.fetch(file.path, file.listed, rest, stop, transfer.take)
            except TimeoutError:
                transfer.stalls += 1
                silence = min(round(self._clock - transfer.since, 2), transfer.timeout)
                raise client.silent(file.path, silence) from None
            finally:
                self._watched.pop(transfer, None)
            self._usual_seconds += (self._clock - began - self._usual_seconds) / 16

        # A job in progress has more to lose than a load, so it tries for longer.
        attempts = client.attempts * 8 // 5
        await retried(attempt, client.server, attempts, progress=lambda: transfer.arrived)
        self.traffic.bytes += transfer.size
        return memoryview(b"".join(transfer.chunks))

    def _tick(self) -> None:
        """Drops the ranges that have stalled.

        The clock stands still while this thread cannot run. Tracing a graph can hold the
        interpreter lock for seconds, which is not the server's fault.
        """
        self._clock += _TICK_SECONDS
        usual = max(PATIENCE_SECONDS, _TIMES_THE_USUAL * self._usual_seconds)
        for transfer in list(self._watched):
            patience = (usual + transfer.size / _SLOWEST_BYTES_A_SECOND) * 2**transfer.stalls
            if transfer.arrived >= transfer.noted + _SOME_BYTES:
                transfer.noted, transfer.since = transfer.arrived, self._clock
            elif self._clock - transfer.since > min(patience, transfer.timeout):
                self._watched.pop(transfer).reschedule(self._loop.time())
        self._is_ticking = bool(self._watched)
        if self._is_ticking:
            self._loop.call_later(_TICK_SECONDS, self._tick)


class _Thread:
    """The event loop of one process, and what may only be used on it."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.gates: dict[str, Gate] = collections.defaultdict(Gate)
        self.queues: weakref.WeakSet[Requests] = weakref.WeakSet()
        self.session: Any = None
        threading.Thread(target=self.loop.run_forever, name="jaxdata requests", daemon=True).start()


# A forked child starts a thread of its own. It keeps its parent's, since closing those connections
# would close them for the parent too.
_threads: dict[int, _Thread] = {}


def _thread() -> _Thread:
    process = os.getpid()
    if process not in _threads and _threads.setdefault(process, new := _Thread()) is not new:
        new.loop.call_soon_threadsafe(new.loop.stop)  # Another thread was quicker.
    return _threads[process]


def session(make: Callable[[], _T]) -> _T:
    """The pool of connections that all clients of this process share. `make` is called once."""
    thread = _thread()
    thread.session = thread.session or make()
    return thread.session


@atexit.register
def _end_requests() -> None:
    """Ends what is under way, which would otherwise be reported as destroyed during the exit."""

    async def end(thread: _Thread) -> None:
        for queue in list(thread.queues):
            queue.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.01)
        if pool := thread.session:
            thread.session = None
            await pool.close()

    if os.getpid() in _threads:
        run(end(_thread()))
