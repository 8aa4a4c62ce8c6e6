"""Real processes on 127.0.0.1, under JAX's distributed runtime."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time

from support import ROOT, needs_tensorflow, python, source

import jaxdata as jd

pytestmark = needs_tensorflow


@contextlib.contextmanager
def two_hosts(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                *map(str, arguments),
                f"--coordinator_address={address}",
                "--num_processes=2",
                f"--process_id={n}",
            ],
            env=env | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for n in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stdout.close()


def outputs(processes):
    texts = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], "\n".join(
        t[-2500:] for t in texts
    )
    return texts


def test_meshes_pmap_resident_data_and_disagreement_across_processes():
    with two_hosts(ROOT / "tests/one_host.py") as processes:
        assert all("all checks passed" in text for text in outputs(processes))


def test_a_job_killed_on_two_hosts_resumes_on_one_with_the_same_batches(tmp_path):
    python("scripts/make_extra.py", "--rows=500", "--rank=8", f"--out={tmp_path}/extra.npz")
    train = [
        "scripts/train.py",
        f"--extra={tmp_path}/extra.npz",
        "--batch_size=48",
        "--repeat=2",
        "--checkpoint_every=10",
    ]
    broken = [*train, f"--workdir={tmp_path}/run", f"--audit={tmp_path}/broken"]
    with two_hosts(*broken, "--steps=100000") as processes:
        seen = []
        for line in processes[0].stdout:
            seen.append(line)
            if line.startswith("step 20:"):
                break
        assert seen[-1].startswith("step 20:"), "".join(seen)
        time.sleep(0.05)
    reached = max(int(line.split()[0]) for line in (tmp_path / "broken").read_text().splitlines())
    four, steps = {"JAX_NUM_CPU_DEVICES": "4"}, f"--steps={reached + 30}"
    resumed = python(*broken, steps, env=four).stdout
    python(*train, steps, f"--audit={tmp_path}/unbroken", env=four)
    assert int(re.search(r"Resumed at step (\d+)", resumed)[1]) >= 20 and "of 1000 rows" in resumed
    logs = [set((tmp_path / name).read_text().splitlines()) for name in ("broken", "unbroken")]
    assert logs[0] == logs[1] and len(logs[1]) == 4 * (reached + 30)


ANNOTATING = """
import os, sys, time
import jax, numpy as np, jaxdata as jd

folder, address, count, me = (x.split("=")[-1] for x in sys.argv[1:])
jax.distributed.initialize(address, int(count), int(me), cluster_detection_method="deactivate")

def function(batch):
    time.sleep(0.05 if os.path.exists(f"{folder}/slowly") else 0)
    return {"copy": batch["image"][:, 0], "host": np.full(len(batch["_mask"]), int(me))}

print("rows:", len(jd.annotate(jd.load(f"{folder}/data"), function, f"{folder}/r", batch_size=8)))
"""


def test_annotating_that_is_killed_on_two_hosts_goes_on_after_growth(tmp_path):
    def grow(part, rows, seed):
        with jd.writer(tmp_path / "data", part=part) as out:
            out.append(**source(rows, (4, 4, 3), seed=seed)[:])

    def stored():
        with contextlib.suppress(jd.DataError):
            return jd.load(tmp_path / "r")["host"]
        return []

    grow(1, 4000, seed=0)
    (tmp_path / "slowly").touch()
    with two_hosts("-c", ANNOTATING, tmp_path) as processes:
        while set(stored()) != {0, 1}:
            assert all(process.poll() is None for process in processes)
            time.sleep(0.1)
    (tmp_path / "slowly").unlink()
    assert len(stored()) < 4000
    grow(0, 101, seed=1)
    with two_hosts("-c", ANNOTATING, tmp_path) as processes:
        assert all("rows: 4101" in text for text in outputs(processes))
    joined = jd.load(tmp_path / "data").joined(tmp_path / "r")
    assert len(stored()) == 4101 and (joined["copy"] == joined["image"][:, 0]).all()
