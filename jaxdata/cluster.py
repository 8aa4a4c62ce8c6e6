"""Runs a function on a Ray cluster, and returns its results in order.

Ray is an extra. It is imported only when a cluster is asked for, and no cluster is ever started.
"""

import collections
import contextlib
import functools
import logging
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxdata import lazy
from jaxdata.errors import DataError

RETRIES = 3
"""How many times a piece of work is started again after its worker is lost."""

WORKER_ENVIRONMENT = {
    "env_vars": {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2"}
}
"""Keeps workers off their machine's accelerators, which belong to the training job."""

_CONNECT_SECONDS = 5.0
_HOW_TO_START = "Start one with `ray start --head`, and give the HOST:PORT that it prints."


def connect(address: str | None = None) -> Any:
    """Returns the `ray` module, connected to a cluster.

    A connection that this process already has is kept. Without one, `address` is used, or else the
    environment variable RAY_ADDRESS.
    """
    ray = lazy.optional("ray", "ray")
    if address is None and ray.is_initialized():
        return ray
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or address
    if address is None:
        raise ConnectionError(
            "This process is not connected to a Ray cluster. Call ray.init(...) first, or set "
            "RAY_ADDRESS to a running cluster's HOST:PORT."
        )
    if address != "auto" and not address.startswith("ray://"):
        _check_reachable(address)
    if not ray.is_initialized():
        on_termination = signal.getsignal(signal.SIGTERM)
        ray.init(address, logging_level=logging.ERROR)
        # Ray installs a handler that exits, in place of one that may save a checkpoint.
        if on_termination is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)
    return ray


def _check_reachable(address: str) -> None:
    """Fails at once where Ray would keep trying for minutes, or would start a cluster."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(
            f"A Ray cluster's address is HOST:PORT or 'auto', found {address!r}. {_HOW_TO_START}"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(
            f"No Ray cluster answers at {address} ({error}). {_HOW_TO_START}"
        ) from None


def ordered_map(
    address: str | None, function: Callable[[Any], Any], items: Iterable[Any]
) -> Iterator[Any]:
    """Connects to a cluster, and returns an iterator of `function(item)` for each item, in order.

    `function` is sent once, and each worker unpickles it once. Each item is a task that takes one
    of the cluster's CPUs, so it should be worth a tenth of a second or more. Two for each CPU are
    under way at most. An item whose worker is lost runs again, so running it twice must be safe.
    An error that `function` raises is raised here with its own type and message. After an error,
    or when the iterator is dropped, the items that are under way still run unless the process ends.
    """
    ray = connect(address)
    return _results(ray, send(function), items)


def _results(ray: Any, function: Any, items: Iterable[Any]) -> Iterator[Any]:
    task = ray.remote(max_retries=RETRIES, runtime_env=WORKER_ENVIRONMENT)(_call)
    pending: collections.deque[Any] = collections.deque()

    def oldest() -> Any:
        with plain_errors(ray):
            result, error = pickle.loads(ray.get(pending.popleft()))
        if error:
            raise error
        return result

    # No task is cancelled: if one is just starting or ending, `ray.cancel` can abort this process.
    for item in items:
        pending.append(task.remote([function], item))
        # The CPUs are counted each time, since a cluster can grow and shrink.
        while len(pending) >= 2 * max(1, ray.cluster_resources().get("CPU", 0)):
            yield oldest()
    while pending:
        yield oldest()


def _call(function: list[Any], item: Any) -> bytes:
    outcome: tuple[Any, DataError | None]
    try:
        outcome = fetch(function[0])(item), None
    except DataError as error:
        # Bad data often fails several tasks, and Ray prints a traceback for each that is not read.
        outcome = None, error
    # Ray's own serializer would return read-only arrays, which hold on to its shared memory.
    return pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)


def send(value: Any) -> Any:
    """Puts `value` on the cluster, and returns a reference for `fetch`.

    Lambdas and the main script's functions are sent as code. Pass the reference inside a list, or
    Ray fetches the value again for every call.
    """
    return connect().put(lazy.optional("ray.cloudpickle", "ray").dumps(value))


@functools.lru_cache(maxsize=1)
def fetch(reference: Any) -> Any:
    """Returns on a worker what was sent. Every source in it is loaded again, and compared."""
    data = connect().get(reference)
    try:
        return pickle.loads(data)
    except (DataError, OSError) as error:
        raise DataError(
            f"The Ray worker on {socket.gethostname()} does not see the data that this process "
            "sees. Every machine of the cluster needs the same files at the same path, or access "
            f"to the same URL. The worker found: {error}"
        ) from error


@contextlib.contextmanager
def plain_errors(ray: Any) -> Iterator[None]:
    """Takes Ray's wrapper off a worker's error, and explains the loss of a worker."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise ChildProcessError(
            f"A Ray worker was lost, and so was each that took over its work ({RETRIES} at most). "
            f"See whether the cluster is still up, and has enough memory. Ray says: {error}"
        ) from error
