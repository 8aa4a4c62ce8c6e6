"""What a seed gives, and what was stored, stay as they are. Never update these values."""

import hashlib
import json

import numpy as np
import pytest
from support import ROOT, assert_same

import jaxdata as jd
from jaxdata import ops

pytestmark = pytest.mark.usefixtures("optimized")

STORED = ROOT / "tests/stored"
FIELDS = {
    "image": (np.arange(20 * 8 * 9 * 3) % 251).astype(np.uint8).reshape(20, 8, 9, 3),
    "label": np.arange(20, dtype=np.int32) % 3,
}
COUNTING = jd.from_arrays(**FIELDS)
GRADIENT = np.stack(
    np.broadcast_arrays(np.arange(20)[:, None] * 5, np.arange(40) * 3, 90), -1
).astype(np.uint8)
PARTS, SHARES = (
    [COUNTING, COUNTING.subset(range(7)), COUNTING.subset(range(9, 20))],
    [0.3, 0.5, 0.2],
)
MIX = jd.mix(PARTS, SHARES, rounding="batch")


def batch(data=COUNTING, **options):
    return jd.Pipeline(data, batch_size=24, seed=7, **options).batch_at(3)


def on_two_hosts():
    plan = jd.Pipeline(MIX, batch_size=24, per_host=("shard", "reseed", "replicate"))._runner.plan(
        2
    )
    return plan.rows_at(3, np.arange(24))


CASES = {
    "mix": lambda: batch(MIX, repeat=(2, 1, 1)),
    "last batch": lambda: jd.Pipeline(MIX, batch_size=24, epochs=1).batch_at(2),
    "searched mix": lambda: jd.Pipeline(
        jd.mix([COUNTING] * 4, [47, 31, 13, 29]), batch_size=120
    ).batch_at(0),
    "hosts": on_two_hosts,
    "blocks": lambda: batch(shuffle=jd.BlockShuffle(block=3, window=2)),
    "crops": lambda: batch(
        host=[ops.pad_crop(2), ops.flip(), ops.vertical_flip(), ops.random_crop(5)]
    ),
    "resizes": lambda: batch(
        host=[ops.random_resized_crop(12, interpolation="random"), ops.resize_center_crop(5)]
    ),
}
DIGESTS = {
    "mix": "e58787b00de662c1",
    "last batch": "7a2db8368efca334",
    "searched mix": "adea0768fe84ae7b",
    "hosts": "6bfcc0249f219114",
    "blocks": "ff90b2d70281cf13",
    "crops": "6ed9d6082bd28fca",
    "resizes": "4601f29b0d7ea00d",
}


def digest(fields):
    return hashlib.sha256(b"".join(fields[name].tobytes() for name in sorted(fields))).hexdigest()[
        :16
    ]


def stateful():
    augment = {
        "host": [ops.pad_crop(4), ops.flip()],
        "device": [ops.to_float(), ops.normalize(0.5, 0.25)],
    }
    return {
        "mix": jd.Pipeline(
            jd.mix(PARTS, SHARES), batch_size=24, seed=7, repeat=(2, 1, 1), **augment
        ),
        "pack": jd.Pipeline(
            jd.load(STORED / "pack-v1"),
            batch_size=2,
            shuffle=jd.BlockShuffle(),
            host=[ops.resize(8)],
        ),
    }


def test_the_rows_of_a_seed():
    rows = [
        jd.Pipeline(COUNTING, batch_size=6, seed=seed).batch_at(step)["_index"].tolist()
        for seed, step in ((0, 0), (1, 0), (0, 10**9))
    ]
    assert rows == [[18, 1, 14, 10, 7, 6], [8, 9, 12, 19, 13, 2], [16, 11, 6, 18, 19, 4]]


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_of_a_seed(case):
    assert digest(CASES[case]()) == DIGESTS[case]


def test_a_version_1_source():
    source = jd.load(STORED / "source-v1")
    assert_same(source[:], FIELDS)
    assert source.class_names == ("a", "b", "c")


def test_version_1_arrays():
    assert_same(
        jd.Shelf(STORED).load("arrays-v1"), {"scores": np.array([0.5, 2**40]), "step": np.int64(7)}
    )


@pytest.mark.parametrize("name", ["pack-v1", "tiles-v1"])
def test_version_1_packs(name):
    images = jd.load(STORED / name)["image"]
    assert len(images) == 2 and all(
        np.abs(image - GRADIENT.astype(int)).max() < 8 for image in images
    )


def test_version_1_states():
    states = json.loads((STORED / "state-v1.json").read_text())
    for name, pipeline in stateful().items():
        assert pipeline.state_at(states[name])["step"] == 12345


def test_a_newer_store_asks_for_an_upgrade(tmp_path):
    (tmp_path / "jaxdata.json").write_text('{"format": "jaxdata", "version": 99}')
    with pytest.raises(jd.DataError, match="version 99.*Upgrade"):
        jd.load(tmp_path)
