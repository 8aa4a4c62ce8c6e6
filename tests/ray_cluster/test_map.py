"""Running a function on the cluster, and connecting to it."""

import itertools
import os
import signal
import socket
import sys

import numpy as np
import psutil
import pytest
from ray_support import CPUS
from support import python

from jaxdata import cluster
from jaxdata.errors import NoSuchSplitError


def test_results_come_in_order_and_few_items_are_taken_ahead(ray_address):
    items = itertools.count()
    results = cluster.ordered_map(ray_address, lambda n: np.full(50_000, n), items)
    first = list(itertools.islice(results, 20))
    results.close()
    assert [array[0] for array in first] == list(range(20))
    assert all(array.flags.writeable for array in first)
    assert next(items) <= 20 + 2 * CPUS


def test_a_worker_unpickles_the_function_once_and_has_no_accelerator(ray_address):
    calls = []

    def count(_):
        calls.append(None)
        return os.getpid(), len(calls), os.environ["CUDA_VISIBLE_DEVICES"]

    results = list(cluster.ordered_map(ray_address, count, range(12)))
    assert len(set(results)) == 12
    assert {devices for *_, devices in results} == {""}


@pytest.mark.parametrize("kind", [NoSuchSplitError, ZeroDivisionError])
def test_an_error_keeps_its_type_and_message(ray_address, kind):
    def refuse(n):
        if n == 2:
            raise kind("no such split")
        return n

    results = cluster.ordered_map(ray_address, refuse, range(5))
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(kind, match=r"^no such split$") as caught:
        next(results)
    assert type(caught.value) is kind


def test_bad_data_in_later_items_is_not_printed(ray_address):
    program = """if True:
        import sys, time
        from jaxdata import DataError, cluster
        def refuse(n):
            raise DataError(f"item {n}")
        try:
            list(cluster.ordered_map(sys.argv[1], refuse, range(9)))
        except DataError as error:
            print(error)
        list(cluster.ordered_map(sys.argv[1], time.sleep, [0.2] * 4))  # The others end meanwhile.
    """
    done = python("-c", program, ray_address)
    assert done.stdout == "item 0\n" and "DataError" not in done.stderr


def test_stopping_with_items_under_way_never_ends_the_process(ray_address):
    # Cancelling those items makes Ray abort about once in a hundred stops.
    for _ in range(300):
        results = cluster.ordered_map(ray_address, abs, range(0, -9, -1))
        assert list(itertools.islice(results, 3)) == [0, 1, 2]
        results.close()


def test_the_cluster_uses_only_the_loopback_address(ray_address):
    assert list(cluster.ordered_map(ray_address, abs, [-1])) == [1]
    (head,) = [p for p in psutil.Process().children() if "ray_support" in " ".join(p.cmdline())]
    ours = {process.pid for process in head.children(recursive=True)}
    ends = [e for c in psutil.net_connections() if c.pid in ours for e in (c.laddr, c.raddr) if e]
    assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}


def test_connecting_keeps_the_programs_handler_for_termination(ray_address):
    cluster.connect(ray_address).shutdown()
    before = signal.signal(signal.SIGTERM, print)
    try:
        cluster.connect(ray_address)
        assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("address", ["local", "", "127.0.0.1", "127.0.0.1:99999"])
def test_what_is_not_an_address_is_refused(ray_address, address):
    with pytest.raises(ValueError, match="HOST:PORT or 'auto'"):
        cluster.connect(address)


def test_an_address_where_nothing_listens_is_refused(ray_address):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="No Ray cluster answers at 127.0.0.1"):
            cluster.connect(f"127.0.0.1:{unused.getsockname()[1]}")


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[ray\]'"):
        cluster.ordered_map("auto", abs, [1])
