"""Stacks of batches for `scan`, and resident data for ensembles."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops


def ranked(key, batch):
    return {**batch, "rank": batch["label"].argsort()}


TRAIN = jd.Pipeline(source(40), batch_size=8, device=[ops.flip(), ops.per_batch(ranked)])


def stacked(stream, count, axis):
    batches = [next(stream) for _ in range(count)]
    return {name: np.stack([batch[name] for batch in batches], axis) for name in batches[0]}


@needs_tensorflow
@pytest.mark.parametrize("kind", ["jit", "mesh", "pmap"])
@pytest.mark.four_devices
def test_a_stack_is_successive_batches_and_the_state_counts_steps(kind):
    mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2), ("model", "data"))
    options = {"sharding": NamedSharding(mesh, P("data"))} if kind == "mesh" else {}
    opened, axis = (TRAIN.for_pmap, 1) if kind == "pmap" else (TRAIN.for_jit, 0)
    with opened(start=2, stack=3, **options) as stacks, opened(start=2, **options) as single:
        for _ in range(2):
            assert_same(stack := next(stacks), stacked(single, 3, axis))
        assert stacks.state() == single.state() and stacks.stats()["batches"] == 6
    shard = {"jit": (3, 2), "mesh": (3, 4), "pmap": (1, 3, 2)}[kind]
    assert {s.data.shape for s in stack["label"].addressable_shards} == {shard}


@needs_tensorflow
def test_padding_fills_up_the_last_stack():
    pipeline = jd.Pipeline(source(36), batch_size=8, shuffle=False, epochs=1)
    with pipeline.for_jit(stack=3) as stream:
        _, last = stream
    assert stream.state() == pipeline.state_at(5)
    assert np.asarray(last["_index"]).ravel().tolist() == [*range(24, 36), *[-1] * 12]
    assert last["_mask"].sum() == 12 and not np.asarray(last["image"])[2].any()
    with pytest.raises(ValueError, match="stack must be from 1"):
        pipeline.for_jit(stack=0)


def test_each_member_gets_the_batches_of_its_seed_from_one_copy():
    data = jd.mix([source(300, (16, 16, 3)), source(9, (16, 16, 3)).weighted(range(9))], [3, 1])
    pipeline, seeds = jd.Pipeline(data, batch_size=8, host=[ops.flip()]), [5, 0, 2**40]
    resident = pipeline.resident(seeds=seeds)
    assert sum(x.nbytes for x in jax.tree.leaves(resident)) < 1.2 * 309 * 16 * 16 * 3
    members = jax.vmap(lambda data, i: data.batch_at(7, member=i), in_axes=(None, 0))
    batches = jax.device_get(jax.jit(members)(resident, np.arange(4)))
    for member, seed in enumerate(seeds):
        expected = dataclasses.replace(pipeline, seed=seed).batch_at(7)
        assert_same({name: x[member] for name, x in batches.items()}, expected)
    assert_same(resident.batch_at(7, member=2), expected)
    assert not batches["_mask"][3].any()


def test_members_and_seeds_must_go_together():
    pipeline = jd.Pipeline(source(8), batch_size=8)
    ensemble = pipeline.resident(seeds=[1, 2])
    for mistake, message in [
        (lambda: ensemble.batch_at(0), "needs member="),
        (lambda: pipeline.resident().batch_at(0, member=0), "for no seeds"),
        (lambda: ensemble.batch_at(0, member=2), "member must be from 0 to 1"),
        (lambda: ensemble.batch_at(0, member=np.arange(2)), "member must be one integer"),
        (lambda: pipeline.resident(seeds=3), "list of one or more"),
        (lambda: pipeline.resident(seeds=[0.5]), "whole number"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()
