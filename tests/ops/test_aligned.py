"""Further images and maps take the image's geometry, at any whole multiple of its size."""

import dataclasses
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from annotation_support import PLACES, assert_follows, run, smooth
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import ops

SIZE, ROWS = (14, 18), 6
FIELDS = {
    "target": (4, 3, np.uint8),
    "grey": (2, None, np.uint8),
    "depth": (1, None, np.float32),
    "flow": (3, 2, np.float32),
    "range": (2, 1, np.uint16),
}
MIRROR = ops.flip(probability=1)
SLOW = pytest.mark.programs  # These compile many resizes or a policy.


def scene(fields=FIELDS, rows=ROWS):
    random = np.random.default_rng(0)
    made = {
        name: np.stack([smooth(random, np.multiply(SIZE, scale), *form) for _ in range(rows)])
        for name, (scale, *form) in {"image": (1, 3, np.uint8), **fields}.items()
    }
    return jd.from_arrays(**made)


DATA = scene()
PAIRS = DATA.select("image", "target")


def random_ops(seed):
    """Windows, a resize and, for two seeds, a policy, which is slow to compile."""
    random, filters = np.random.default_rng(seed), ("bilinear", "bicubic")
    size, how = tuple(random.integers(9, 24, 2).tolist()), {"interpolation": filters[seed % 2]}
    windows = [
        [ops.pad_crop(3), ops.flip()],
        [ops.vertical_flip(), ops.random_crop(8), ops.pad(2)],
        [ops.flip(), ops.pad(1), ops.center_crop((9, 7)), ops.flip()],
    ]
    resizes = [
        ops.random_resized_crop(size, **how),
        ops.scale_jitter(size, scale=(0.5, 1.5), fill=(10, 20, 30), **how),
        ops.resize_center_crop(size, mode="border", fill=99, **how),
    ]
    policy = ops.rand_augment("rand-m7-p1-n3", fill=(40, 50, 60), **how)
    parts = [windows[seed % 3], [resizes[seed % 3]], [policy] * (seed < 2)]
    return [op for part in parts[seed % 3 :] + parts[: seed % 3] for op in part]


@pytest.mark.parametrize(
    "place, seed",
    [
        pytest.param("device", 1, marks=SLOW),
        pytest.param("resident", 2, marks=SLOW),
        *(pytest.param("host", seed, marks=[needs_tensorflow, SLOW]) for seed in (0, 1)),
        pytest.param("host", 5, marks=needs_tensorflow),
    ],
)
def test_random_ops_match_pillow(place, seed):
    names = list(FIELDS) if place == "host" else ["target", "flow", "range"]
    data, chosen = DATA.select("image", *names), random_ops(seed)
    batch = run(place, data, chosen, aligned=names, seed=seed)
    assert_follows(batch, data, chosen, names)
    if seed >= 2:  # Without a policy's colour ops, the reference serves for the image too.
        assert_follows(batch, data, chosen, ["image"])


@needs_tensorflow
@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_hosts_and_resumes_give_the_same_batches(hosts):
    chosen = [ops.random_resized_crop(8), ops.flip()]
    data = DATA.select("image", "target", "depth")
    pipeline = jd.Pipeline(data, batch_size=4, epochs=3, aligned=["target", "depth"], host=chosen)
    shares = []
    for index in range(hosts):
        where = {"process_index": index, "process_count": hosts}
        with pipeline.as_numpy(**where) as stream:
            first, state = list(itertools.islice(stream, 2)), stream.state()
        with pickle.loads(pickle.dumps(pipeline)).as_numpy(start=state, **where) as stream:
            shares.append(first + list(stream))
    assert len(shares[0]) == 5
    for step, parts in enumerate(zip(*shares, strict=True)):
        batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        assert_same(batch, pipeline.batch_at(step))
        assert_follows(batch, data, chosen, ["target", "depth"])
    assert not batch["target"][~batch["_mask"]].any() and not batch["_mask"].all()


@SLOW
@needs_tensorflow
def test_host_and_device_resize_every_dtype_alike():
    dtypes = {"a": np.int16, "b": np.uint16, "c": np.float16, "d": jnp.bfloat16}
    signed = DATA["flow"][..., 0] * 3000 - 15000
    fields = {k: (abs(signed) if k == "b" else signed).astype(t) for k, t in dtypes.items()}
    data = PAIRS.with_fields(**fields, flat=np.full((ROWS, *SIZE), 60001, np.uint16))
    chosen = [ops.flip(), ops.random_resized_crop((5, 31), interpolation="bicubic")]
    host, device = (
        run(place, data, chosen, aligned=["target", "flat", *dtypes])
        for place in ("host", "device")
    )
    assert (host["flat"] == 60001).all()
    for name in ("target", "flat", "a", "b"):
        np.testing.assert_array_equal(host[name], device[name], strict=True)
    for name in "cd":
        assert host[name].dtype == device[name].dtype == dtypes[name]
        np.testing.assert_allclose(*(np.float32(x[name]) for x in (host, device)), 0.01, 0.01)


@pytest.mark.parametrize("place", ["device", PLACES[2]])
def test_values_that_are_not_finite_stay_where_they_are(place):
    depth = np.ones((ROWS, *SIZE), np.float32)
    depth[:, 2, 3], depth[:, 10, 12] = np.nan, np.inf
    data = DATA.select("image").with_fields(depth=depth)
    made = run(place, data, [ops.resize((28, 36))], aligned=["depth"])["depth"]
    expected = np.ones_like(made)
    expected[:, 3:7, 5:9], expected[:, 19:23, 23:27] = np.nan, np.inf
    np.testing.assert_allclose(made, expected, 1e-6)


@SLOW
@needs_tensorflow
def test_nearest_warps_move_images_and_maps_alike():
    ramp = np.arange(ROWS * 14 * 18, dtype=np.float32).reshape(ROWS, *SIZE) % 251 + 1
    data = jd.from_arrays(image=np.uint8(ramp), copy=np.uint8(ramp), depth=ramp)
    policy = ops.rand_augment("rand-m9-p1", interpolation="nearest", fill=0)
    batch = run("host", data, [policy], aligned=["copy", "depth"])
    np.testing.assert_array_equal(batch["copy"], batch["depth"])
    assert (batch["depth"] != ramp).any()


def test_colour_ops_leave_it_alone():
    colour = [ops.solarize(), ops.cutout(6), ops.to_float()]
    batch = run("device", PAIRS, colour, aligned=["target"])
    np.testing.assert_array_equal(batch["target"], PAIRS["target"])


def enlarged(images):
    return images.repeat(3, 1).repeat(3, 2)


@pytest.mark.parametrize(
    "op",
    [
        ops.pad(15, mode="reflect"),
        pytest.param(ops.pad_crop(3, mode="reflect"), marks=SLOW),
        pytest.param(ops.cutmix(mode="elem"), marks=SLOW),
        pytest.param(ops.mixup(cutmix_alpha=1, mode="elem"), marks=SLOW),
    ],
    ids=repr,
)
def test_an_enlarged_copy_stays_one(op):
    data = jd.from_arrays(image=DATA["image"], large=enlarged(DATA["image"]))
    batch = run("device", data, [op], aligned=["large"])
    np.testing.assert_array_equal(batch["large"], enlarged(batch["image"]))
    assert not np.array_equal(batch["image"], DATA["image"])


@pytest.mark.parametrize("place", ["device", PLACES[2]])
def test_it_follows_the_ops_before_views_that_only_change_colours(place):
    views = ops.views(weak=(1, []), strong=(2, [ops.solarize(probability=1)]))
    batch = run(place, PAIRS, [MIRROR, views], aligned=["target"])
    np.testing.assert_array_equal(batch["target"], PAIRS["target"][:, :, ::-1])
    np.testing.assert_array_equal(batch["weak"][:, 0], PAIRS["image"][:, :, ::-1])
    with pytest.raises(ValueError, match="views.*'target' cannot follow"):
        run(place, PAIRS, [views, ops.on("weak", MIRROR)], aligned=["target"])


def test_mixup_blends_a_map_like_the_image():
    depth = DATA["image"][..., 0].astype(np.uint16) * 257
    data = jd.from_arrays(image=DATA["image"], depth=depth)
    batch = run("device", data, [ops.mixup(mode="elem")], aligned=["depth"])
    assert batch["depth"].dtype == np.uint16 and (batch["depth"] != depth).mean() > 0.9
    np.testing.assert_allclose(batch["depth"] / 257, batch["image"][..., 0], 0, 0.51)


def test_a_reflected_border_mirrors_the_finer_pixels_too():
    made = run("device", PAIRS, [ops.pad(2, mode="reflect")], aligned=["target"])["target"]
    np.testing.assert_array_equal(made[:, 8:-8, :8], PAIRS["target"][:, :, 4:12][:, :, ::-1])


@pytest.mark.parametrize("place", PLACES)
def test_ops_of_one_source_move_only_its_rows(place):
    mixed = jd.mix([PAIRS, PAIRS], [1, 1])
    batch = run(place, mixed, [ops.only(1, MIRROR)], aligned=["target"], batch_size=4)
    for target, source, row in zip(*map(batch.get, ("target", "_source", "_index")), strict=True):
        np.testing.assert_array_equal(target, PAIRS["target"][row][:, :: 1 - 2 * source])


def test_ops_on_the_field_itself_and_functions_that_change_the_scale():
    def halved(key, example):
        return example | {"image": example["image"][::2, ::2]}

    chosen = [ops.on("target", ops.to_float()), halved, MIRROR]
    batch = run("device", PAIRS, chosen, aligned=["target"])
    np.testing.assert_allclose(batch["target"], PAIRS["target"][:, :, ::-1] / 255, atol=1e-6)
    with pytest.raises(
        ValueError, match=r"flip.*'target' is \[56, 72\].*whole multiple.*\[7, 18\]"
    ):
        cut = [lambda key, example: example | {"image": example["image"][:7]}, MIRROR]
        run("device", PAIRS, cut, aligned=["target"])


@pytest.mark.parametrize(
    "op, because",
    [
        (ops.augmix("augmix-w1-d1"), "augmix.*'target' cannot follow"),
        (ops.aug_splits(2, [MIRROR]), "aug_splits.*'target' cannot follow"),
        (ops.views(crops=(2, [MIRROR])), "views.*'target' cannot follow.*repeat="),
        (ops.views(own=(2, [lambda key, x: x])), "views.*'target' cannot follow"),
        (ops.on("target", MIRROR), "apart from the image"),
    ],
    ids=["augmix", "aug_splits", "views", "function", "on"],
)
def test_ops_that_it_cannot_follow_are_refused_by_name(op, because):
    with pytest.raises(ValueError, match=because):
        run("device", PAIRS.with_fields(label=0), [op], aligned=["target"])


@pytest.mark.parametrize(
    "values, because",
    [
        (np.zeros((ROWS, 28, 18), "f4"), "row 0.*'x' is 28x18 pixels.*image is 14x18"),
        (np.zeros((ROWS, 21, 27), "f4"), "row 0.*whole multiple"),
        (np.zeros((ROWS, 7, 9), "f4"), "'image' is the smaller"),
        (np.zeros((ROWS, 14, 18), "i4"), "masks="),
        (np.zeros((ROWS, 2, 14, 18, 3), "u1"), r"\[H, W, C\]"),
        ([np.zeros((14 + n, 18), "f4") for n in range(ROWS)], "list of lines"),
        (None, "aligned= needs the field 'x'"),
    ],
)
def test_fields_that_do_not_fit_are_refused(values, because):
    data = PAIRS if values is None else PAIRS.with_fields(x=values)
    with pytest.raises(jd.DataError, match=because):
        jd.Pipeline(data, batch_size=2, aligned=["x"])


def test_naming_one_field_excuses_no_other():
    data = DATA.select("image", "target", "depth")
    with pytest.raises(jd.DataError, match=r"'depth'.*aligned={'target': True, 'depth': False}"):
        run("device", data, [MIRROR], aligned=["target"])
    pipeline = jd.Pipeline(data, batch_size=2, aligned={"target": True, "depth": False})
    pipeline = dataclasses.replace(pipeline, shuffle=False, device=[MIRROR])
    batch = jax.device_get(pipeline.on_device(pipeline.batch_at(0)))
    np.testing.assert_array_equal(batch["target"], data["target"][:2, :, ::-1])
    np.testing.assert_array_equal(batch["depth"], data["depth"][:2])
    data = PAIRS.with_fields(style=PAIRS["image"])
    batch = run("device", data, [MIRROR, ops.on("style", ops.center_crop(4))], aligned=["target"])
    np.testing.assert_array_equal(batch["style"], PAIRS["image"][:, 5:9, 7:11])
    with pytest.raises(ValueError, match="'target' twice"):
        jd.Pipeline(data, batch_size=2, aligned=["target"], masks=["target"])


def test_a_state_tells_what_was_aligned():
    apart, together = (
        jd.Pipeline(PAIRS, batch_size=2, host=[MIRROR], aligned=names) for names in ([], ["target"])
    )
    with pytest.raises(ValueError, match=r"aligned=\['target'\]"):
        together.state_at(apart.state_at(3))
    assert together.continued(apart.state_at(3)).batch_at(3)["target"].shape == (2, 56, 72, 3)
