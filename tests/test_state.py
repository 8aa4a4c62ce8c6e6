"""The format of a stream's state."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from support import ROOT, arrays, needs_tensorflow, source, varied

import jaxdata as jd
from jaxdata import ops

MIX = jd.mix([source(10), source(7, seed=1)], [0.25, 0.75])
TRAIN = jd.Pipeline(MIX, batch_size=8, seed=2**40, repeat=(2, 1), host=[ops.flip()])


def sample_pipeline():
    data = jd.mix(
        [jd.load(ROOT / "tests/stored/source-v2").subset(s) for s in np.s_[:4, 4:]], [1, 3]
    )
    host = [ops.resize(4), ops.only(1, ops.pad_crop(1)), ops.pad_to("tokens", 3)]
    options = {"seed": -5, "shuffle": jd.BlockShuffle(), "host": host, "aligned": []}
    return jd.Pipeline(data, batch_size=8, masks={"mask": 0}, **options)


def samples_of_version_3(folder):
    """Pipelines whose sources are known by their rows, by a file's checksum and by a sample."""
    image = (np.arange(30 * 300) % 251).astype(np.uint8).reshape(30, 10, 10, 3)
    np.savez(folder / "a.npz", image=image, label=np.arange(30))
    huge = jd.from_arrays(image=np.broadcast_to(image[1], (2_000_000, 10, 10, 3)))
    npz = jd.load(folder / "a.npz")
    before = jd.Pipeline(npz, batch_size=4)
    return {
        "rows": sample_pipeline(),
        "file": before,
        "sample": jd.Pipeline(jd.concat([huge.subset([5, 2]), huge]), batch_size=4),
        "grown": jd.Pipeline(jd.concat([npz, npz]), batch_size=2).continued(before.state_at(1)),
    }


def test_the_stored_samples_resume(tmp_path):
    stored = json.loads((ROOT / "tests/stored/state-v3.json").read_text())
    for name, pipeline in samples_of_version_3(tmp_path).items():
        if name == "rows":  # This state was saved before the fill of its mask had to be chosen.
            stored[name]["fingerprint"]["ops"] = pipeline.state_at(0)["fingerprint"]["ops"]
        assert pipeline.state_at(stored[name]) == stored[name]
    older = json.loads((ROOT / "tests/stored/state-v2.json").read_text())
    assert sample_pipeline().state_at(older) == sample_pipeline().state_at(12345)
    assert jax.tree.structure(older) == jax.tree.structure(stored["rows"])


def test_each_source_has_a_cursor_that_says_how_much_of_it_was_delivered():
    taken = [0, 0]
    for step in range(9):
        cursors = TRAIN.state_at(step)["sources"]
        assert [(c["epoch"], c["position"]) for c in cursors] == [
            divmod(taken[0], 10),
            divmod(taken[1], 7),
        ]
        counts = np.bincount(TRAIN.batch_at(step)["_source"])
        taken = [taken[0] + counts[0] // 2, taken[1] + counts[1]]


def test_orbax_saves_it_beside_the_weights(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    weights, other = np.arange(3.0), dataclasses.replace(TRAIN, host=[], seed=1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "0", {"weights": weights, "stream": TRAIN.state_at(17)})
        checkpointer.wait_until_finished()
        for target in (None, {"weights": weights, "stream": other.state_at(0)}):
            restored = checkpointer.restore(tmp_path / "0", target)["stream"]
            assert TRAIN.state_at(restored) == TRAIN.state_at(17)
            with pytest.raises(ValueError, match=f"seed was {2**40} and is 1; ops were different"):
                other.state_at(restored)
    assert TRAIN.state_at(jax.tree.map(np.asarray, TRAIN.state_at(17)))["step"] == 17


def test_orbax_restores_a_state_of_version_2_into_one_of_today(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    older, pipeline = (
        json.loads((ROOT / "tests/stored/state-v2.json").read_text()),
        sample_pipeline(),
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "0", older)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "0", pipeline.state_at(0))
    for state in (restored, jax.tree.map(np.asarray, restored)):
        assert pipeline.state_at(state) == pipeline.continued(state).state_at(12345)


def test_a_change_in_any_value_of_a_row_is_refused():
    def state(image, **fields):
        return jd.Pipeline(
            jd.from_arrays(image=image, **varied(3) | fields), batch_size=2
        ).state_at(0)

    image = arrays(3, (56, 56, 3))["image"]
    states = [state(image), state(image, caption=["", "", "?"]), state(image, tags=[["a"], [], []])]
    for at in ((0, 0, 0, 1), (2, 55, 55, 2)):
        changed = image.copy()
        changed[at] ^= 1
        states.append(state(changed))
    assert (
        len({s["sources"][0]["content"] for s in states}) == 5 and state(image.copy()) == states[0]
    )


def test_the_start_of_a_grown_source_has_the_fingerprint_that_it_had():
    grown = jd.concat([source(10), source(4, seed=1)])
    state = jd.Pipeline(source(10), batch_size=2).state_at(3)
    assert jd.Pipeline(grown.subset(slice(10)), batch_size=2).state_at(state) == state


@needs_tensorflow
def test_arguments_count_by_value_whatever_holds_them():
    import tensorflow as tf

    def normalized(mean):
        return dataclasses.replace(TRAIN, device=[ops.to_float(), ops.normalize(mean, 1)])

    state = normalized(tf.constant([0.1] * 3)).state_at(4)
    assert normalized([0.1] * 3).state_at(state) == state
    with pytest.raises(
        ValueError, match=r"ops were different, and are now .*mean=\(0.5, 0.5, 0.5\)"
    ):
        normalized(tf.constant([0.5] * 3)).state_at(state)


def test_a_version_1_state_is_still_checked():
    stored = json.loads((ROOT / "tests/stored/state-v1.json").read_text())["pack"]
    data = jd.load(ROOT / "tests/stored/pack-v1")
    same = jd.Pipeline(data, batch_size=2, shuffle=jd.BlockShuffle(), host=[ops.resize(8)])
    assert same.state_at(stored) == same.state_at(12345)
    for change, message in [
        ({"host": [ops.resize(9)]}, r"ops was resize\(size=8\) and is resize\(size=9\)"),
        ({"data": data.subset([1, 0])}, "data was 2 rows c2bfdde5886b09c0 and is"),
        ({"data": data.with_fields(txt="a")}, "data was"),
    ]:
        with pytest.raises(ValueError, match=message):
            dataclasses.replace(same, **change).state_at(stored)
