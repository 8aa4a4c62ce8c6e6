"""Mixes with `rounding="step"`, in which each whole batch comes from one source."""

import dataclasses
import itertools
import json
import pickle
import resource

import jax
import numpy as np
import psutil
import pytest
from PIL import Image
from support import ROOT, assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops

SHAPES = [(4, 8, 3), (6, 6, 3), (8, 4, 3)]


def by_step(sources, weights=None, **arguments):
    data = jd.mix(sources, weights or [len(x) for x in sources], rounding="step")
    return jd.Pipeline(data, **({"batch_size": 8} | arguments))


def buckets():
    return [source(rows, shape, seed=rows) for rows, shape in zip((21, 40, 9), SHAPES, strict=True)]


def taken(stream, count):
    with stream:
        return list(itertools.islice(stream, count))


def planned(pipeline, steps, hosts=1):
    """The bookkeeping fields `[steps, slots]` of the global batches on that many hosts."""
    plan = pipeline._runner.plan(hosts)
    return plan.rows_between(steps.start, steps.stop, np.arange(pipeline.batch_size))


def random_pipeline(seed, **arguments):
    random = np.random.default_rng(seed)
    count = random.integers(1, 7)
    sources = [
        jd.from_arrays(value=np.zeros((random.integers(1, 90), n + 1), np.int32))
        for n in range(count)
    ]
    repeats = random.choice([1, 2, 4], count).tolist()
    if seed % 5 < 2:
        groups = random.integers(0, 9, len(sources[0]))
        sources = [x.with_fields(group=np.resize(groups, len(x))) for x in sources]
        sources[0], repeats[0] = sources[0].grouped("group", take=repeats[0]), 1
    weights = random.random(count) ** 2 * (random.random(count) > 0.2)
    weights[random.integers(count)] += 0.1
    shuffles = [True, False, *(jd.BlockShuffle(block=4, window=8, lanes=n) for n in (1, 4))]
    drawn = {
        "batch_size": 16,
        "seed": seed,
        "shuffle": shuffles[seed % 4],
        "repeat": repeats,
    }
    return by_step(sources, weights.tolist(), **(drawn | arguments))


def alone(pipeline, place):
    """The pipeline in which one source has every batch, through fixed quotas."""
    sources = [pipeline.data.sources[place]] * len(pipeline.data.sources)
    data = jd.mix(sources, np.eye(len(sources))[place], rounding="batch")
    return dataclasses.replace(pipeline, data=data, epochs=None)


@pytest.mark.parametrize("seed", range(12))
def test_each_source_gives_the_batches_that_it_would_alone_in_exact_shares(seed):
    hosts = (1, 2, 4)[seed % 3]
    pipeline = random_pipeline(seed, per_host=("shard", "reseed", "replicate")[seed // 4])
    rows = planned(pipeline, range(400), hosts)
    owners = rows["_source"][:, 0]
    assert (rows["_source"] == owners[:, None]).all() and rows["_mask"].all()
    assert len(np.unique(rows["_key"].reshape(-1, 2), axis=0)) == 400 * 16
    for place, weight in enumerate(pipeline.data.weights):
        lead = np.cumsum([0, *(owners == place) - weight])
        assert np.ptp(lead) < 2.3 and (weight or place not in owners)
        own = rows["_index"][owners == place]
        assert (own == planned(alone(pipeline, place), range(len(own)), hosts)["_index"]).all()


@pytest.mark.parametrize("seed", range(16))
def test_every_source_makes_its_passes_whatever_the_weights(seed):
    epochs = 1 + seed % 3
    pipeline = random_pipeline(seed, epochs=epochs)
    rows = planned(pipeline, range(pipeline.steps + 3))
    assert rows["_mask"][: pipeline.steps].any(axis=1).all()
    assert not rows["_mask"][pipeline.steps :].any()
    ends = []
    for place, data in enumerate(pipeline.data.sources):
        own = (rows["_source"] == place) & rows["_mask"]
        is_grouped = "_group" in rows and place == 0
        examples = data["group"] if is_grouped else np.arange(len(data))
        slots = pipeline._runner.plan().repeats[place]
        times = epochs * slots * bool(pipeline.data.weights[place])
        expected = np.unique(examples).repeat(times)
        assert np.sort(examples[rows["_index"][own]]).tolist() == expected.tolist()
        assert (np.ptp(examples[rows["_index"][own]].reshape(-1, slots), axis=1) == 0).all()
        assert own.any(axis=1).sum() == -(-len(expected) // 16)
        ends += np.flatnonzero(own.any(axis=1))[-1:].tolist()
    endless = planned(dataclasses.replace(pipeline, epochs=None), range(min(ends)))
    assert (endless["_index"] == rows["_index"][: min(ends)]).all()


@pytest.mark.parametrize("seed", range(8))
def test_continuing_without_a_change_keeps_every_batch(seed):
    whole = random_pipeline(seed, epochs=3)
    pipeline = whole
    for step in sorted(np.random.default_rng(seed).integers(0, whole.steps + 1, 3).tolist()):
        state = json.loads(json.dumps(pipeline.state_at(step)))
        pipeline = whole.continued(state)
        assert pipeline.steps == whole.steps and state == whole.state_at(step)
        steps = range(step, whole.steps)
        assert_same(planned(pipeline, steps), planned(whole, steps))


@pytest.mark.parametrize("seed", range(6))
def test_continuing_through_changes_delivers_each_row_once_in_an_epoch(seed):
    random = np.random.default_rng(seed)
    sources, seen, state = [source(n) for n in (150, 201, 173)], [], None
    for rounding, steps in (("carry", 3), ("step", 4), ("batch", 2), ("step", None)):
        data = jd.mix(sources, 1 + random.random(3), rounding=rounding)
        pipeline = jd.Pipeline(data, batch_size=random.choice([8, 12, 20]), epochs=1, seed=seed)
        pipeline, first = (pipeline.continued(state), state["step"]) if state else (pipeline, 0)
        end = first + steps if steps else pipeline.steps
        rows, state = planned(pipeline, range(first, end)), pipeline.state_at(end)
        seen += zip(rows["_source"][rows["_mask"]], rows["_index"][rows["_mask"]], strict=True)
    assert sorted(seen) == [(n, row) for n, x in enumerate(sources) for row in range(len(x))]


def test_a_bucket_may_grow_and_a_run_that_has_ended_may_go_on():
    *others, last = buckets()
    early = by_step([*others, last.subset(slice(5))], [1, 1, 1], batch_size=2, epochs=1)
    late = by_step([*others, last], [1, 1, 1], batch_size=2, epochs=2)
    for step in (3, early.steps):
        later = late.continued(early.state_at(step))
        parts = planned(early, range(step)), planned(later, range(step, later.steps))
        rows = np.concatenate([x["_index"][(x["_source"] == 2) & x["_mask"]] for x in parts])
        assert sorted(rows[:5]) == list(range(5)) and sorted(rows[5:]) == list(range(9))


def test_a_late_step_is_planned_at_once():
    pipeline = by_step(buckets(), [1, 2, 1], shuffle=False)
    for step in range(2**31 - 8, 2**31 - 4):
        batch = pipeline.batch_at(step)
        place = batch["_source"][0]
        cursor = pipeline.state_at(step)["sources"][place]
        done = cursor["epoch"] * cursor["rows"] + cursor["position"]
        assert abs(done / 8 - step * pipeline.data.weights[place]) < 2
        assert (batch["_index"] == (done + np.arange(8)) % cursor["rows"]).all()


def test_a_state_keeps_its_structure_and_its_checks():
    sources = [source(20), source(30)]
    pipeline, plain = by_step(sources, [1, 1]), jd.Pipeline(jd.mix(sources, [1, 1]), batch_size=8)
    state = pipeline.state_at(0)
    assert jax.tree.structure(state) == jax.tree.structure(plain.state_at(0))
    for other in (
        plain,
        dataclasses.replace(plain, batch_size=16),
        by_step(sources, [1, 2]),
        by_step(sources, [1, 1], batch_size=4),
        by_step([sources[0], source(30, seed=1)], [1, 1]),
        by_step(sources, [1, 1], host=[ops.only(1, ops.center_crop(4))]),
    ):
        for one, saved in ((other, state), (pipeline, other.state_at(0))):
            with pytest.raises(ValueError, match="from a different pipeline"):
                one.state_at(saved)


@needs_tensorflow
@pytest.mark.parametrize("epochs", [pytest.param(None, marks=pytest.mark.programs), 2])
def test_streams_resume_on_any_host_count(epochs):
    sources = buckets()
    pipeline = by_step(sources, [3, 1, 2], epochs=epochs, host=[ops.flip()])
    state, step = 0, 0
    for hosts, count in ((2, 5), (4, 6), (1, 99 if epochs else 5)):
        streams = [
            pipeline.as_numpy(start=state, process_index=n, process_count=hosts)
            for n in range(hosts)
        ]
        for shares in zip(*(taken(stream, count) for stream in streams), strict=True):
            batch = {k: np.concatenate([share[k] for share in shares]) for k in shares[0]}
            assert_same(batch, pipeline.batch_at(step))
            stored = sources[batch["_source"][0]]["image"][batch["_index"]]
            for image, row, real in zip(batch["image"], stored, batch["_mask"], strict=True):
                assert any((image == x * real).all() for x in (row, row[:, ::-1]))
            step += 1
        state = streams[-1].state()
    assert step == state["step"] == (6 + 10 + 3 if epochs else 16)


@pytest.mark.programs
@needs_tensorflow
def test_photos_get_their_own_sizes_and_the_pixels_of_a_plain_pipeline():
    photos = jd.from_files(sorted((ROOT / "tests/photos").glob("*.jpg")))
    photos = photos.with_fields(caption=[f"photo {n}" for n in range(len(photos))])
    sources = [photos.subset([0, 1, 2]), photos.subset([3]), photos.subset([4, 5])]
    crops = [ops.random_resized_crop(size) for size in ((16, 32), (24, 24), (32, 16))]
    host = [*(ops.only(n, crop) for n, crop in enumerate(crops)), ops.flip()]
    pipeline = by_step(sources, [1, 1, 1], host=host)
    batches = taken(pickle.loads(pickle.dumps(pipeline)).as_numpy(), 6)
    for place, crop in enumerate(crops):
        same_size = [*(ops.only(n, crop) for n in range(3)), ops.flip()]
        step = next(n for n, batch in enumerate(batches) if batch["_source"][0] == place)
        rows = {k: x for k, x in batches[step].items() if k.startswith("_")}
        plain = jd.Pipeline(jd.mix(sources, [1, 1, 1]), batch_size=8, host=same_size)
        assert_same(batches[step], plain._runner.host.read(rows))
    assert_same(pipeline.batch_at(5), batches[5])


@pytest.mark.programs
@needs_tensorflow
def test_a_jpeg_that_tensorflow_decodes_gets_the_size_of_each_source(tmp_path):
    with Image.open(next((ROOT / "tests/photos").glob("*.jpg"))) as photo:
        photo.convert("RGB").resize((48, 40)).save(path := tmp_path / "rgb.jpg", keep_rgb=True)
    with Image.open(path) as saved:
        pixels = np.asarray(saved)
    sizes = [(16, 32), (24, 12)]
    host = [ops.only(n, ops.center_crop(size)) for n, size in enumerate(sizes)]
    batches = taken(by_step([jd.from_files([path])] * 2, host=host).as_numpy(), 4)
    assert {batch["_source"][0] for batch in batches} == {0, 1}
    for batch in batches:
        height, width = sizes[batch["_source"][0]]
        expected = pixels[(40 - height) // 2 :, (48 - width) // 2 :][:height, :width]
        np.testing.assert_array_equal(batch["image"], [expected] * 8)


@needs_tensorflow
def test_a_source_may_have_python_functions_and_lengths_of_its_own():
    def cut(random, example):
        return example | {"image": example["image"][: example["_source"] + 1]}

    sources = [x.with_fields(tokens=[[7] * (n % 3) for n in range(len(x))]) for x in buckets()]
    host = [ops.only(n, ops.pad_to("tokens", 2 + n)) for n in range(3)]
    pipeline = by_step(sources, host=[*host, ops.only(2, ops.numpy(cut))], epochs=1)
    shapes = {(x["image"].shape[1:], x["tokens"].shape[1]) for x in taken(pipeline.as_numpy(), 99)}
    assert shapes == {(SHAPES[0], 2), (SHAPES[1], 3), ((3, 4, 3), 4)}


@pytest.mark.programs
@needs_tensorflow
def test_the_devices_get_each_shape_with_its_own_ops():
    sources = [*buckets(), source(12, SHAPES[0])]
    device = [ops.only(3, ops.center_crop(2)), ops.only(1, ops.flip(probability=1)), ops.to_float()]
    pipeline = by_step(sources, [1] * 4, device=device)
    streams = pipeline.for_jit(), pipeline.for_pmap(), jd.prefetch(pipeline.as_numpy())
    for jitted, mapped, raw in zip(*(taken(stream, 5) for stream in streams), strict=True):
        place, image = int(raw["_source"][0]), np.asarray(raw["image"])
        image = {1: image[:, :, ::-1], 3: image[:, 1:3, 3:5]}.get(place, image)
        np.testing.assert_allclose(jitted["image"], image / 255, atol=1e-6)
        assert_same({k: x.reshape(jitted[k].shape) for k, x in mapped.items()}, jitted)
        assert_same(pipeline.on_device(raw), jitted)
        if place in (1, 2):
            assert_same(jax.jit(pipeline.on_device)(raw), jitted)
        else:
            with pytest.raises(ValueError, match="on_device cannot tell the shape"):
                jax.jit(pipeline.on_device)(raw)


@pytest.mark.programs
@needs_tensorflow
def test_one_shape_works_in_stacks_and_resident():
    host, device = [ops.only(0, ops.flip())], [ops.only(1, ops.pad_crop(1))]
    pipeline = by_step([source(9), source(50), source(20)], epochs=1, host=host, device=device)
    expected = [pipeline.on_device(pipeline.batch_at(step)) for step in range(pipeline.steps)]
    stacks, resident = taken(pipeline.for_jit(stack=5), 99), pipeline.resident()
    for step, batch in enumerate(expected):
        assert_same({k: x[step % 5] for k, x in stacks[step // 5].items()}, batch)
        assert_same(resident.batch_at(step), batch)
    assert len(expected) == 12 and not stacks[2]["_mask"][2:].any()


@needs_tensorflow
def test_a_dataset_leaves_the_lengths_that_vary_open():
    pipeline = by_step(buckets(), epochs=1)
    dataset = pipeline.as_dataset()
    assert dataset.element_spec["image"].shape.as_list() == [8, None, None, 3]
    for step, batch in zip(range(pipeline.steps), dataset, strict=True):
        assert_same(batch, pipeline.batch_at(step))


@pytest.mark.programs
@needs_tensorflow
def test_more_shapes_take_no_more_threads():
    def threads(count):
        sources = [source(8, (4, 1 + n, 3)) for n in range(count)]
        with by_step(sources, threads=4).as_numpy() as stream:
            shapes = {next(stream)["image"].shape for _ in range(2 * count)}
            assert len(shapes) == count
            return psutil.Process().num_threads()

    assert threads(2) + 4 > threads(12)


@pytest.mark.programs
@needs_tensorflow
def test_batches_of_unlike_sizes_use_the_same_memory_again():
    sources = [source(4, (64, 100 + n, 3)) for n in range(8)]
    with by_step(sources, batch_size=64, threads=1).as_numpy() as stream:
        faults = [
            resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in itertools.islice(stream, 200)
        ]
    assert np.median(np.diff(faults[::10])) < 300  # A single new batch has 300 pages.


@pytest.mark.programs
def test_an_aligned_field_follows_each_source_to_its_own_size():
    sources = [x.with_fields(target=x["image"].repeat(2, 1).repeat(2, 2)) for x in buckets()]
    host = [ops.only(n, ops.random_crop(2 + n)) for n in range(3)]
    pipeline = by_step(sources, [1, 1, 1], host=[*host, ops.flip()], aligned=["target"])
    for batch in map(pipeline.batch_at, range(3)):
        assert batch["image"].shape[1] == 2 + batch["_source"][0]
        assert (batch["target"][:, ::2, ::2] == batch["image"]).all()


def test_what_needs_one_shape_is_refused_by_name():
    late = by_step([source(9), source(9)], device=[ops.only(1, ops.center_crop(4))])
    for pipeline in (by_step(buckets()), late):
        for name, call in (("stack=2", pipeline.for_jit), ("stack=2", pipeline.for_pmap)):
            with pytest.raises(ValueError, match=f"{name} needs batches of one shape.*'image' is"):
                call(stack=2)
        with pytest.raises(ValueError, match=r"resident\(\) needs batches of one shape"):
            pipeline.resident()


def test_sources_that_do_not_fit_are_refused():
    first, second, _ = buckets()
    with pytest.raises(jd.DataError, match='rounding="step"'):
        jd.Pipeline(jd.mix([first, second], [1, 1]), batch_size=8)
    with pytest.raises(jd.DataError, match="has the fields"):
        by_step([first, second.select("image")])
    with pytest.raises(jd.DataError, match="'x' is float32.* in source 1, but int32"):
        by_step([first.with_fields(x=0), second.with_fields(x=0.5)])
    with pytest.raises(ValueError, match="In source 0 of the mix: center_crop"):
        by_step([first, second], host=[ops.center_crop(6)])
    with pytest.raises(ValueError, match="source 1 fill 3 slots each.*batch_size that 3 divides"):
        by_step([first, second], repeat=[1, 3])
