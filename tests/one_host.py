"""One of the two processes of `test_hosts.py`."""

import dataclasses
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, source

import jaxdata as jd
from jaxdata import ops


def check_shards(batch, expected):
    for name, array in batch.items():
        assert array.shape == expected[name].shape
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, expected[name][shard.index])


def check_groups_and_buckets(me):
    """Every host takes the same shape at each step, through a pass, a resume and growth."""

    def buckets(rows, **arguments):
        wide, tall = source(21, (4, 8, 3)), source(50, (8, 4, 3), seed=1).subset(slice(rows))
        tall = tall.with_fields(label=np.arange(rows) // 5).grouped("label", take=4)
        data = jd.mix([wide, tall], [1, 1], rounding="step")
        device = [ops.only(1, ops.random_crop(3)), ops.flip()]
        return jd.Pipeline(data, batch_size=16, device=device, **arguments)

    def expected(pipeline, step):
        return jax.device_get(pipeline.on_device(pipeline.batch_at(step)))

    once, count = buckets(30, epochs=1), jax.jit(lambda batch: batch["_mask"].sum())
    with once.for_jit() as stream, once.for_pmap() as mapped:
        counts, states = [], []
        for step, (batch, own) in enumerate(zip(stream, mapped, strict=True)):
            check_shards(batch, whole := expected(once, step))
            assert_same(own, {k: x.reshape(2, 2, 4, *x.shape[1:])[me] for k, x in whole.items()})
            counts.append(int(count(batch)))
            states.append(stream.state())
    assert sorted(counts) == [5, 8, 16, 16]
    with once.for_jit(start=states[1]) as stream:
        check_shards(next(stream), expected(once, 2))
    grown = buckets(50).continued(states[0])
    with grown.for_jit() as stream:
        for step in range(1, 6):
            check_shards(next(stream), expected(grown, step))

    classes = source(40).with_fields(label=np.arange(40) % 8)
    groups = jd.Pipeline(classes.grouped("label", take=4), batch_size=16)
    check_shards(jax.jit(lambda r: r.batch_at(3))(groups.resident()), groups.batch_at(3))
    for data in (
        classes.with_fields(label=np.arange(40) // (5 + me)).grouped("label", take=4),
        jd.mix([classes, source(9)], [1, 1 + me], rounding="step"),
    ):
        with pytest.raises(ValueError, match="disagrees"):
            jd.Pipeline(data, batch_size=16).for_jit()


def main(me):
    check_groups_and_buckets(me)
    data = jd.mix([source(50), source(70, seed=1)], [0.3, 0.7])
    on_host = jd.Pipeline(data, batch_size=16, repeat=(2, 1), host=[ops.pad_crop(2), ops.flip()])
    pipeline = dataclasses.replace(on_host, host=on_host.host[:1], device=on_host.host[1:])
    expected = on_host.batch_at(5)

    mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2), ("a", "b"))
    for spec, rows_read in [(P("a"), 16), (P("b"), 8), (P(("a", "b")), 8)]:
        sharding, fresh = NamedSharding(mesh, spec), dataclasses.replace(pipeline)
        with fresh.for_jit(sharding, start=5) as stream:
            batch = next(stream)
        check_shards(batch, expected)
        with jd.prefetch(on_host.as_numpy(start=5), sharding) as stream:
            check_shards(next(stream), expected)
            assert stream.state() == on_host.state_at(6)
        assert jax.jit(lambda b: b["label"].sum())(batch) == expected["label"].sum()
        assert [
            len(kept.slots) for kept in fresh._runner._kept.values() if hasattr(kept, "slots")
        ] == [rows_read]
    check_shards(jax.jit(lambda r: r.batch_at(5))(pipeline.resident(sharding)), expected)
    with pipeline.for_jit(sharding, start=4, stack=2) as stream:
        check_shards(jax.jit(lambda s: jax.tree.map(lambda x: x[1], s))(next(stream)), expected)
    ensemble = pipeline.resident(sharding, seeds=[9, 0])
    check_shards(jax.jit(lambda r: r.batch_at(5, member=1))(ensemble), expected)

    mine = {name: x.reshape(2, 2, 4, *x.shape[1:])[me] for name, x in expected.items()}
    assert_same(next(pipeline.for_pmap(start=5)), mine)
    mapped = jax.pmap(lambda _, r: r.batch_at(5), in_axes=(0, None))
    assert_same(mapped(np.zeros(2), pipeline.resident(for_pmap=True)), mine)
    check_shards(next(jd.prefetch(on_host.as_numpy(start=5))), expected)

    replicated, same = NamedSharding(mesh, P("a")), np.arange(8)
    check_shards(next(jd.prefetch([{"x": same}], replicated)), {"x": same})
    with pytest.raises(ValueError, match="same rows, but their batches differ"):
        jd.prefetch([{"x": same + me}], replicated)
    with jd.prefetch(on_host.as_numpy((2, 4), start=5), replicated) as stream:
        check_shards(next(stream), {k: x.reshape(4, 4, *x.shape[1:]) for k, x in expected.items()})

    count = jax.pmap(lambda b: jax.lax.psum(jax.nn.one_hot(b["_index"], 19).sum(0), "i"), "i")
    evaluation = jd.Pipeline(source(19), batch_size=16, shuffle=False, epochs=1)
    assert sum(np.asarray(count(batch))[0] for batch in evaluation.for_pmap()).tolist() == [1] * 19

    for changes, start, named in [
        ({"seed": me}, 0, "seed"),
        ({"data": source(9, seed=me), "repeat": 1}, 0, "data"),
        ({}, me, "start"),
    ]:
        with pytest.raises(ValueError, match=f"disagrees .* on {named}"):
            dataclasses.replace(pipeline, **changes).for_jit(start=start)
    print("all checks passed")


if __name__ == "__main__":
    address, count, number = (argument.partition("=")[2] for argument in sys.argv[1:])
    jax.distributed.initialize(
        address,
        int(count),
        int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    main(int(number))
