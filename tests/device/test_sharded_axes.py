"""`on_device` under `jit`, on batches with several leading axes of which some are sharded."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, source

import jaxdata as jd
from jaxdata import ops

pytestmark = pytest.mark.four_devices
COMMUNICATION = r"all-gather|all-reduce|all-to-all|collective-permute"


def shifted(key, batch):
    """Depends on both the key and the neighbouring rows."""
    noise = jax.random.bits(key, batch["image"].shape, np.uint8)
    return {**batch, "image": jax.numpy.roll(batch["image"], 1, axis=0) ^ noise}


def run_sharded(device, leading, spec):
    """Checks the values against the flat batch and the sharding, and returns the program."""
    pipeline = jd.Pipeline(source(50), batch_size=32, device=device)
    flat = pipeline.batch_at(3)
    sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b")), spec)
    batch = jax.device_put({k: x.reshape(leading + x.shape[1:]) for k, x in flat.items()}, sharding)
    compiled = jax.jit(pipeline.on_device).lower(batch).compile()
    found, wanted = compiled(batch), jax.device_get(pipeline.on_device(flat))
    assert_same(found, {k: x.reshape(leading + x.shape[1:]) for k, x in wanted.items()})
    assert [k for k, x in found.items() if not x.sharding.is_equivalent_to(sharding, x.ndim)] == []
    return compiled.as_text()


@pytest.mark.parametrize(
    ("leading", "spec"),
    [
        ((2, 16), P(None, ("a", "b"))),
        ((2, 16), P("b", "a")),
        ((2, 8, 2), P(None, ("a", "b"))),  # A group of four spans the last two axes.
    ],
    ids=str,
)
def test_ops_that_combine_rows_need_no_communication(leading, spec):
    device = [
        ops.pad_crop(2),
        ops.only(0, ops.per_batch(shifted, group=4)),
        ops.cutmix(num_classes=10, mode="pair"),
    ]
    assert not re.search(COMMUNICATION, run_sharded(device, leading, spec))


@pytest.mark.programs
def test_policies_and_views_need_no_communication():
    device = [
        ops.resize(6),
        ops.rand_augment("rand-m9-n1"),
        ops.aug_splits(2, [ops.cutout(2), ops.per_batch(shifted, group=2)]),
    ]
    assert not re.search(COMMUNICATION, run_sharded(device, (2, 16), P(None, ("a", "b"))))


def test_a_function_of_the_whole_batch_still_sees_every_row_in_order():
    assert re.search(COMMUNICATION, run_sharded([ops.per_batch(shifted)], (2, 16), P(None, "a")))


def test_inside_a_stream_each_row_runs_only_its_own_op_of_a_policy():
    device = [ops.rand_augment("rand-m9-n1-t3a")]
    pipeline = jd.Pipeline(source(50), batch_size=16, device=device)
    batch = {k: x.reshape(4, 4, *x.shape[1:]) for k, x in pipeline.batch_at(0).items()}
    mesh = Mesh(np.array(jax.devices()), ("i",))
    mapped = jax.shard_map(
        pipeline.on_device, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False
    )
    # Under `vmap`, the switch would become a select, and every branch would run.
    assert " conditional(" in jax.jit(mapped).lower(batch).compile().as_text()
