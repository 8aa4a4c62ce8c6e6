"""A small Ray cluster that listens on 127.0.0.1 and contacts nothing else.

`ray start` and `ray.init` cannot make one. Even with the dashboard and usage reports switched
off, they start the dashboard's process, which asks three clouds' metadata servers where it runs.
So this file, run as a program, starts the cluster's other processes itself.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

CPUS = 2
ENVIRONMENT = {
    # Ray otherwise replaces 127.0.0.1 with the address from which it can reach a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # No stray call may start a cluster with Ray's own settings.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Other tests' memory must not get a worker killed.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
}


@pytest.fixture(scope="session")
def ray_address():
    """The address of the cluster. This process and its children can connect while it lasts."""
    # pytest's own temporary folders have paths that are too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray") as folder, pytest.MonkeyPatch.context() as patch:
        assert "ray" not in sys.modules, "Ray reads its settings when it is imported."
        patch.delenv("RAY_ADDRESS", raising=False)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        # Like another machine, the workers have their own cache and working folder.
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        own = {"JAXDATA_CACHE": f"{folder}/cache", "PYTHONPATH": paths}
        direct = {k: x for k, x in os.environ.items() if not k.lower().endswith("_proxy")}
        with subprocess.Popen(
            [sys.executable, __file__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=direct | own,
        ) as head:
            try:
                address = head.stdout.readline().strip()
                assert address.startswith("127.0.0.1:"), "The Ray cluster did not start."
                yield address
            finally:
                if ray := sys.modules.get("ray"):
                    ray.shutdown()


def die_once(marker):
    """Kills the worker that calls this, unless one has already left the file `marker`."""
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def serve(folder):
    """Prints the address of a new cluster, and ends the cluster when standard input closes."""
    from ray._private import accelerators, node, parameter

    node.Node.start_api_server = lambda *args, **kwargs: None
    # On a TPU machine, looking for accelerators also asks the metadata server.
    accelerators.get_all_accelerator_resource_names = set
    settings = parameter.RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=CPUS,
        num_gpus=0,
        object_store_memory=200 << 20,
        min_worker_port=0,
        max_worker_port=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        temp_dir=folder,
    )
    try:
        head = node.Node(settings, head=True, shutdown_at_exit=False, spawn_reaper=True)
        print(head.gcs_address, flush=True)
        sys.stdin.read()
    finally:
        processes = psutil.Process().children(recursive=True)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


if __name__ == "__main__":
    serve(sys.argv[1])
