"""No geometric op leaves a field behind in silence, or pads a mask with one of its classes."""

import dataclasses
import pickle
import re
import tarfile

import numpy as np
import pytest
from PIL import Image
from support import needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.data.source import with_roles

IMAGES = source(4, (12, 16, 3))
PIXELS = IMAGES["image"]
MASK = PIXELS[..., 0] % 5
BOXES = np.float32([[[0.25, 0.125, 0.5, 0.25]]] * 4)
MIRRORED = np.float32([0.25, 0.75, 0.5, 0.875])
MIRROR = ops.flip(probability=1)


def made(pipeline):
    return {k: np.asarray(x) for k, x in pipeline.on_device(pipeline.batch_at(0)).items()}


def ordered(data, **options):
    return jd.Pipeline(data, batch_size=4, shuffle=False, **options)


def suggestions(call, match):
    """The arguments that the call's error suggests, each as a dict."""
    with pytest.raises(ValueError, match=match) as caught:
        call()
    found = re.findall(r"[Gg]ive (\w+=[\[{].*?[\]}])", str(caught.value))
    return [eval(f"dict({text})") for text in found]


def known(**fields):
    roles = {name: "boxes" if name == "where" else "mask" for name in fields}
    return with_roles(IMAGES.with_fields(**fields), roles)


def test_known_masks_and_boxes_follow_without_being_named():
    data = known(parts=MASK, where=BOXES)
    for options in ({}, {"aligned": []}):
        batch = made(ordered(data, device=[MIRROR], **options))
        np.testing.assert_array_equal(batch["parts"], MASK[:, :, ::-1])
        assert (batch["where"] == MIRRORED).all() and batch["where_valid"].all()
    assert "where_valid" not in made(ordered(data, device=[ops.to_float()]))


def test_known_boxes_that_differ_in_number_are_padded_to_the_most():
    data = known(where=[BOXES[0].tolist() * count for count in (1, 3, 0, 2)])
    batch = made(ordered(data, device=[MIRROR]))
    assert batch["where_length"].tolist() == batch["where_valid"].sum(1).tolist() == [1, 3, 0, 2]
    assert (batch["where"][batch["where_valid"]] == MIRRORED).all()


@needs_tensorflow
def test_mask_files_follow_in_a_recipe_also_after_a_save(tmp_path):
    halves = np.repeat(np.uint8([1, 2]), 20)[None].repeat(30, 0)
    Image.fromarray(halves * 100).convert("RGB").save(tmp_path / "image.png")
    Image.fromarray(halves).save(tmp_path / "mask.png")
    data = jd.from_files([tmp_path / "image.png"] * 8, masks=[tmp_path / "mask.png"] * 8)
    jd.save(data, tmp_path / "saved")
    batch = jd.recipes.imagenet(jd.load(tmp_path / "saved"), batch_size=8, size=16).batch_at(0)
    assert (np.rint(batch["image"][..., 0] / 100) == batch["mask"]).mean() > 0.98
    assert (batch["mask"][:, 0, 0] > batch["mask"][:, 0, -1]).any()


def test_masks_follow_in_cohorts():
    def cohorts(data, **options):
        clients = jd.splits.iid(data, 2, seed=0)
        sizes = {"crop": 5, "clients_per_round": 2, "batch_size": 2}
        return jd.recipes.federated_cifar100(clients, **sizes, **options)

    unknown = IMAGES.with_fields(parts=MASK)
    named, _, apart = suggestions(lambda: cohorts(unknown), "'parts'")
    for cohort in (cohorts(known(parts=MASK)).at(0), cohorts(unknown, **named).at(0)):
        np.testing.assert_array_equal(cohort["parts"], cohort["image"][..., 0] % 5)
    assert cohorts(unknown, **apart).at(0)["parts"].shape[-2:] == (12, 16)


@pytest.mark.parametrize(
    "name, values",
    [
        ("target", PIXELS),
        ("depth", MASK.astype(np.float32)),
        ("parts", MASK),
        ("sharp", PIXELS.repeat(3, 1).repeat(3, 2)),
        ("coarse", PIXELS[:, ::4, ::4]),
        ("planes", np.moveaxis(PIXELS, -1, 1)),
        ("frames", np.stack([PIXELS] * 2, 1)),
        ("objects", BOXES),
        ("objects", [[[9.0, 9, 2, 2]] * count for count in range(1, 5)]),
        ("bbox", np.ones((4, 4), np.int32)),
        ("object/xmin", [[0.5] * count for count in range(1, 5)]),
        ("keypoints", np.ones((4, 17, 3), np.float32)),
        ("points", np.ones((4, 5, 2), np.float32)),
        ("bbox_x1", np.arange(4)),
        ("boxes", np.ones((4, 2, 5), np.float32)),
        ("depth_map", np.ones((4, 5, 7), np.float32)),
        ("gt_mask", np.ones((4, 9, 9), np.uint8)),
    ],
)
def test_a_field_that_would_be_left_behind_is_refused_until_it_is_said_to_stay(name, values):
    data = IMAGES.with_fields(**{name: values})
    *_, stay = suggestions(lambda: ordered(data, host=[MIRROR]), f"flip.*{name}.*line up")
    batch = ordered(data, host=[MIRROR], **stay).batch_at(0)
    np.testing.assert_array_equal(batch["image"], PIXELS[:, :, ::-1])
    np.testing.assert_array_equal(batch[name][3], values[3])


@pytest.mark.parametrize(
    "op",
    [
        ops.only(0, ops.pad_crop(2)),
        ops.resize(4),
        ops.pad(1, mode="reflect"),
        ops.rand_augment("rand-m9"),
        ops.cutmix(num_classes=10),
        ops.aug_splits(2, [MIRROR]),
        ops.views(crops=(2, [MIRROR])),
    ],
    ids=lambda op: op.make.__name__,
)
def test_every_kind_of_geometric_op_refuses_it(op):
    with pytest.raises(jd.DataError, match=r"'target'.*aligned=\[\]"):
        ordered(IMAGES.with_fields(target=PIXELS), device=[op])


def test_the_suggested_boxes_follow_and_naming_one_field_excuses_no_other():
    data = IMAGES.with_fields(objects=BOXES)
    named, _ = suggestions(lambda: ordered(data, device=[MIRROR]), "'objects'")
    assert (made(ordered(data, device=[MIRROR], **named))["objects"] == MIRRORED).all()
    with pytest.raises(jd.DataError, match="'target'"):
        ordered(data.with_fields(target=PIXELS), device=[MIRROR], **named)


def test_other_fields_and_colour_ops_need_no_option():
    camera = np.tile(np.eye(4, dtype=np.float32), (4, 1, 1))
    others = {"camera": camera, "attention_mask": MASK[:, 0], "text": np.ones((4, 7, 16)), "k": 1}
    normal = np.random.default_rng(0).normal(size=(4, 9, 4)).astype(np.float32)
    others |= {"num_boxes": 2, "num_keypoints": 0, "attn_mask": np.ones((4, 7, 7), bool)}
    others |= {"features": normal[:, 0], "steps": normal}
    others["track"] = [row[: 5 + count] for count, row in enumerate(normal)]
    padded = [ops.pad_to("track", 9)]
    batch = made(ordered(IMAGES.with_fields(**others), host=padded, device=[MIRROR]))
    np.testing.assert_array_equal(batch["camera"], camera)
    batch = made(ordered(IMAGES.with_fields(target=PIXELS), device=[ops.cutout(4)]))
    np.testing.assert_array_equal(batch["target"], PIXELS)


def test_an_encoded_image_and_a_field_that_a_function_made_are_refused(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for row in range(2):
            Image.new("RGB", (8 + row, 6)).save(path := tmp_path / "0.png")
            tar.add(path, f"{row}.png")
            tar.add(path, f"{row}.target.png")
    with pytest.raises(jd.DataError, match=r"'target.png'.*aligned=\[\]"):
        ordered(jd.load(tmp_path / "0.tar", fields=["target.png"]), host=[ops.resize(4)])

    def with_copy(key, example):
        return example | {"clean": example["image"]}

    with pytest.raises(ValueError, match=r"flip.*'clean'.*aligned=\[\]"):
        ordered(IMAGES, device=[with_copy, MIRROR])
    batch = made(ordered(IMAGES, device=[MIRROR, with_copy]))
    np.testing.assert_array_equal(batch["clean"], PIXELS[:, :, ::-1])


def test_views_refuse_known_masks_until_they_are_left_out():
    data, views = known(parts=MASK), ops.views(crops=(2, [MIRROR]))
    with pytest.raises(ValueError, match=r"'parts' cannot follow.*source\.select"):
        ordered(data, device=[views], aligned=[])
    crops = made(ordered(data.select("image"), device=[views]))["crops"]
    np.testing.assert_array_equal(crops[:, 1], PIXELS[:, :, ::-1])


@pytest.mark.parametrize(
    "name", ["cifar10", "cifar100", "imagenet", "timm_imagenet", "big_vision", "dino", "simclr"]
)
def test_recipes_take_aligned(name):
    def build(**options):
        data = IMAGES.with_fields(target=PIXELS)
        small = {} if "cifar" in name else {"size": 16, "train": False}
        return getattr(jd.recipes, name)(data, batch_size=4, **small, **options)

    follow, stay = suggestions(build, "'target'")
    assert name == "big_vision" or build(**follow).aligned == ("target",)
    assert build(**stay).aligned == ()
    with pytest.raises(TypeError, match="'threads'"):
        build(threads=1)


def test_aligned_is_a_list():
    with pytest.raises(TypeError, match="list of field names"):
        ordered(IMAGES, aligned=False)


BINARY = (MASK > 2).astype(np.uint8) * 255


@pytest.mark.parametrize(
    "op",
    [
        ops.pad(1),
        ops.pad_crop(1),
        ops.resize_pad(16),
        ops.scale_jitter(16),
        ops.resize_center_crop(16, 1, mode="border"),
        ops.rand_augment("rand-m9"),
    ],
    ids=lambda op: op.make.__name__,
)
def test_a_fill_that_would_be_foreground_is_refused(op):
    unpadded = pickle.loads(pickle.dumps(ordered(IMAGES.with_fields(m=BINARY), masks=["m"])))
    with pytest.raises(jd.DataError, match="pads the mask 'm' with 255"):
        dataclasses.replace(unpadded, device=[MIRROR, op])


def test_a_chosen_fill_is_taken_and_255_stays_the_default_beside_class_ids():
    def padded(mask, **options):
        return made(ordered(known(m=mask), device=[ops.pad(1)], **options))["m"]

    def expected(mask, fill):
        return np.pad(mask, [(0, 0), (1, 1), (1, 1)], constant_values=fill)

    (background,) = suggestions(lambda: padded(BINARY), "255")
    np.testing.assert_array_equal(padded(BINARY, **background), expected(BINARY, 0))
    np.testing.assert_array_equal(padded(BINARY, masks={"m": 255}), expected(BINARY, 255))
    np.testing.assert_array_equal(padded(MASK | BINARY), expected(MASK | BINARY, 255))


def test_ops_that_never_pad_need_no_fill():
    crops = [ops.resize_center_crop(10), ops.random_resized_crop(8), ops.random_crop(6), MIRROR]
    assert ordered(known(m=BINARY), device=crops).batch_at(0)["m"].max() == 255


@pytest.mark.parametrize("shape", [(4, 32, 32), (3, 24, 40), (16, 32, 48), (32, 8, 8)])
def test_channels_first_is_refused_until_the_channels_are_moved(shape, tmp_path):
    x = np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float16)
    data = jd.from_arrays(latent=x)
    for op in (MIRROR, ops.resize(4), ops.pad(1, mode="reflect"), ops.cutout(2)):
        with pytest.raises(ValueError, match=r"'latent'.*channels first.*moveaxis\(x, -3, -1\)"):
            ordered(data, device=[ops.on("latent", op)])
    np.savez(tmp_path / "latents.npz", latent=x)
    loaded = jd.load(tmp_path / "latents.npz", image_key=None, layout="CHW")
    for moved in (data.with_fields(latent=np.moveaxis(x, -3, -1)), loaded):
        batch = made(ordered(moved, device=[ops.on("latent", MIRROR)]))
        np.testing.assert_array_equal(batch["latent"], np.moveaxis(x[..., ::-1], -3, -1))


def test_latents_that_only_look_like_channels_first_are_loaded_with_their_layout(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 16, 32, 32)).astype(np.float16)
    np.save(path := tmp_path / "latents.npy", x)
    device = [ops.on("features", MIRROR, ops.pad(1, mode="reflect"), ops.cutout(2))]
    with pytest.raises(ValueError, match='layout="HWC"'):
        ordered(jd.load(path, image_key=None), device=device)
    jd.save(loaded := jd.load(path, image_key=None, layout="HWC"), tmp_path / "saved")
    ordered(loaded, device=device)
    batch = made(ordered(jd.load(tmp_path / "saved"), device=[ops.on("features", MIRROR)]))
    np.testing.assert_array_equal(batch["features"], x[:, :, ::-1])
