import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, python, source

import jaxdata as jd
from jaxdata import ops

pytest.importorskip("optax")


@pytest.fixture
def targets(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("compiling.targets")


@pytest.fixture
def jobs(targets):
    return importlib.import_module("compiling.jobs")


def twice(x, at):
    return jnp.take(x, at, axis=0) + jnp.take(x + 1, at, axis=0)


def in_a_loop(x, at):
    return jax.lax.fori_loop(0, 9, lambda _, rows: x[rows[:, 0].astype(int)], x[:7])


def in_branches(x, at):
    return jax.lax.switch(at[0], [lambda: x[at], lambda: x[:7], lambda: x[at, :1] + x[:7]])


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x, at: x[::-1] + 1, 0),
        (lambda x, at: x[at], 7),
        (lambda x, at: x[at[:, None], at], 49),
        (lambda x, at: x.at[at].add(1), 7),
        (lambda x, at: x.at[at[:, None], at].add(1), 49),
        (twice, 14),
        (in_a_loop, 63),
        (in_branches, 14),
    ],
)
def test_slices_are_counted(targets, function, expected):
    arguments = np.zeros((10, 5), np.float32), np.zeros(7, np.int32)
    assert targets.figures("tpu_lowered", function, arguments).slices == expected


def test_every_public_op_is_compiled_or_cannot_run_on_a_device(jobs):
    assert jobs.missing_ops(jobs.JOBS) == []
    others = {name: job for name, job in jobs.JOBS.items() if "cutmix" not in name}
    assert jobs.missing_ops(others) == ["cutmix"]
    on_host = [ops.numpy(print), ops.tensorflow(print), ops.pad_to("label", 2)]
    assert {op.make.__name__ for op in on_host} == jobs.HOST_ONLY
    for op in on_host:
        with pytest.raises(ValueError, match="cannot be in device="):
            jd.Pipeline(source(2), batch_size=2, device=[op])


def test_a_gather_of_lines_or_too_much_scratch_memory_is_a_fault(targets, jobs):
    def mirrored(key, example):
        return {"image": example["image"][jax.random.permutation(key, 224)]}

    job = dataclasses.replace(jobs.JOBS["flip"], device=[mirrored], rows=2)
    (fault,) = job.faults("tpu_lowered", targets.figures("tpu_lowered", *job.program()))
    assert "gathers or scatters 448 slices" in fault
    assert job.faults("tpu", targets.Figures(0, job.scratch_mb)) == []
    assert "needs 3,351 MB" in job.faults("tpu", targets.Figures(0, 3351.0))[0]


def test_the_command_prints_a_table():
    printed = python("scripts/compile_check.py", "--jobs=cifar").stdout
    assert "cifar - - - 0" in " ".join(printed.split())
