"""`ops.views` on the host, against Pillow, JAX and pinned draws."""

import pickle

import jax
import numpy as np
import pytest
from image_support import pillow, write
from PIL import Image
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.ops.nesting import copy_draws
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws
from jaxdata.writing.packing import pack

pytestmark = needs_tensorflow


@pytest.fixture
def files(tmp_path):
    """JPEGs in all eight EXIF orientations, and a PNG."""
    paths = []
    for code in range(9):
        exif = Image.Exif()
        exif[0x0112] = code
        paths.append(write(tmp_path / f"{code}.img", code, "JPEG" if code else "PNG", exif=exif))
    return paths


def in_jax(data, host, device=(), **options):
    pipeline = jd.Pipeline(data, device=[*host, *device], **options)
    return jax.device_get(pipeline.on_device(pipeline.batch_at(0)))


@pytest.mark.parametrize("packed", [False, True])
def test_each_crop_is_pillows_crop_of_the_whole_image(files, tmp_path, packed):
    data = jd.from_files(files)
    if packed:
        pack(data, tmp_path / "pack", max_side=500, quality=90)
        data = jd.load(tmp_path / "pack")
    crops = {
        "large": (2, [ops.random_resized_crop(24, scale=(0.1, 0.3))]),
        "small": (3, [ops.random_resized_crop((8, 12), scale=(0.02, 0.1))]),
    }
    pipeline = jd.Pipeline(data, batch_size=10, epochs=1, host=[ops.views(**crops)])
    batch = pipeline.batch_at(0)
    with pipeline.as_numpy() as stream:
        assert_same(next(stream), batch)
    assert "image" not in batch and not batch["large"][9].any()
    for name, (count, (op,)) in crops.items():
        for slot, index in enumerate(batch["_index"][:9]):
            whole = data[index]["image"] if packed else pillow(files[index])
            draws = copy_draws(Draws(NUMPY, batch["_key"][slot, None]), count)
            sizes = np.full((count, 2), whole.shape[:2], np.uint32).T
            table = op.kernel.table(draws.within(0).within(name).within(0), *sizes)
            assert len(np.unique(table, axis=0)) == count
            for found, (top, h, left, w) in zip(
                batch[name][slot], table[:, [0, 1, 4, 5]], strict=True
            ):
                box = Image.fromarray(whole[top : top + h, left : left + w])
                expected = np.asarray(box.resize(op.kernel.size[::-1], Image.Resampling.BILINEAR))
                assert np.abs(found.astype(int) - expected).max() <= 2


@pytest.mark.programs
def test_host_device_and_resident_agree_on_arrays():
    views = ops.views(
        plain=(2, []),
        image=(3, [ops.pad_crop(2), ops.flip(), ops.solarize(probability=0.5)]),
        small=(2, [ops.random_resized_crop(5), ops.only(1, ops.cutout(2))]),
    )
    host = [ops.vertical_flip(), views, ops.on("small", ops.flip()), ops.random_crop(7)]
    data = jd.mix([source(6), source(6, seed=1)], [1, 1])
    pipeline = jd.Pipeline(data, batch_size=8, host=host)
    batch = pipeline.batch_at(0)
    assert batch["image"].shape == (8, 3, 7, 7, 3) and batch["small"].shape == (8, 2, 5, 5, 3)
    assert (batch["plain"][:, 0] == batch["plain"][:, 1]).all()
    assert_same(in_jax(data, host, batch_size=8), batch)
    assert_same(pipeline.resident().batch_at(0), batch)


def test_batch_at_equals_the_stream_where_it_runs_in_jax():
    host = [ops.views(a=(2, [ops.pad_crop(2)]), b=(1, [ops.resize(4)]))]
    pipeline = jd.Pipeline(source(9), batch_size=4, host=host)
    with pipeline.as_numpy(start=3) as stream:
        assert_same(next(stream), pipeline.batch_at(3))


def test_device_ops_draw_for_each_copy_and_the_draws_are_pinned():
    def noise(key, example):
        return {"image": jax.random.key_data(key)[0] % 1000}

    data = jd.from_arrays(image=np.arange(25, dtype=np.uint8).reshape(1, 5, 5, 1).repeat(2, 0))
    host = [ops.views(a=(3, [ops.random_crop(1)]), b=(3, []), c=(2, []))]
    device = [ops.on("b", ops.random_crop(1)), ops.on("c", noise)]
    pipeline = jd.Pipeline(data, batch_size=2, seed=7, host=host, device=device)
    batch = pipeline.on_device(pipeline.batch_at(5))
    assert {name: np.ravel(batch[name]).tolist() for name in "abc"} == {
        "a": [21, 18, 17, 23, 17, 17],
        "b": [4, 14, 10, 7, 9, 7],
        "c": [167, 106, 75, 749],
    }


def test_functions_get_each_copy_with_a_seed_of_its_own(files):
    import tensorflow as tf

    def in_graph(seed, example):
        shift = tf.random.stateless_uniform((), seed)
        return {"image": tf.cast(example["image"][:2], tf.float32) + shift}

    def in_python(rng, example):
        assert set(example) == {"image", "_index", "_source"}
        return {"image": example["image"][:2] + rng.random(dtype=np.float32)}

    small = ops.resize(4)
    views = ops.views(
        a=(3, [small, ops.numpy(in_python)]),
        b=(3, [small, ops.tensorflow(in_graph)]),
        c=(1, [small]),
    )
    pipeline = jd.Pipeline(jd.from_files(files, label=np.arange(9)), batch_size=4, host=[views])
    batch = pipeline.batch_at(0)
    with pipeline.as_numpy() as stream:
        assert_same(next(stream), batch)
    assert (batch["label"] == batch["_index"]).all()
    for name in "ab":
        shifts = (batch[name] - batch["c"][:, :, :2]).reshape(12, -1)
        assert np.ptp(shifts, axis=1).max() < 1e-4 and len(np.unique(shifts[:, 0].round(4))) == 12


def test_views_pickle_and_enter_the_state():
    inner = [ops.flip()]
    op = ops.views(a=(2, inner), b=(1, []))
    inner.append(ops.pad(1))
    assert repr(op) == "views(a=(2, (flip())), b=(1, ()))"
    assert pickle.loads(pickle.dumps(op)) == op != ops.views(a=(3, [ops.flip()]), b=(1, []))
    state = jd.Pipeline(source(4), batch_size=2, host=[op]).state_at(1)
    other = ops.views(a=(2, [ops.vertical_flip()]), b=(1, []))
    with pytest.raises(ValueError, match="vertical_flip"):
        jd.Pipeline(source(4), batch_size=2, host=[other]).state_at(state)


def keep(rng, example):
    return example


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.views(), "no views"),
        (lambda: ops.views(a=[ops.flip(), ops.flip()]), r"must be \(count, ops\)"),
        (lambda: ops.views(a=(0, [])), "count of a"),
        (lambda: ops.views(_a=(1, [])), "start with _"),
        (lambda: ops.views(label=(1, [])), "already has a field 'label'"),
        (lambda: ops.views(a=(1, [ops.to_float()])), "cannot be in host="),
        (lambda: ops.views(a=(1, [ops.mixup(num_classes=10)])), "changes the label"),
        (lambda: ops.views(a=(1, [ops.views(b=(1, []))])), "makes views"),
        (lambda: ops.views(a=(1, [ops.on("label", ops.flip())])), "is in the view 'a'"),
        (lambda: ops.views(a=(1, [ops.numpy(keep), ops.flip()])), "last in its view"),
        (lambda: ops.views(a=(1, [ops.numpy(lambda r, e: e | {"x": 1})])), "'image' alone"),
        (lambda: ops.only(0, ops.views(a=(1, []))), "the same views"),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.Pipeline(source(4), batch_size=2, host=[make()])


def test_a_view_of_images_of_any_size_must_start_with_a_resize(files):
    views = ops.views(a=(1, [ops.resize(4)]), b=(1, [ops.flip()]))
    with pytest.raises(ValueError, match="first op of the view 'b'"):
        jd.Pipeline(jd.from_files(files), batch_size=2, host=[views])


def test_batch_at_does_not_give_each_copy_of_a_large_image_to_jax(monkeypatch):
    image = np.random.RandomState(0).randint(0, 256, (2, 900, 1200, 3), np.uint8)
    crops = ops.views(tiny=(16, [ops.random_resized_crop(5, scale=(1e-4, 2e-4))]))
    pipeline = jd.Pipeline(jd.from_arrays(image=image), batch_size=2, host=[crops])
    monkeypatch.delattr("jaxdata.host.program.HostProgram._read_in_numpy")
    with pipeline.as_numpy() as stream:
        assert np.array_equal(pipeline.batch_at(0)["tiny"], next(stream)["tiny"])
