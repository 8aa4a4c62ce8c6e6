"""The hold-out of `recipes.deepmind`, a mix's rounding, and states from before they changed."""

import dataclasses
import json
import re

import numpy as np
import pytest
from support import ROOT, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.data.source import with_roles

# For each case, a state that a66a69f saved, and `100 * _source + _index` of the next batches.
SAVED = json.loads((ROOT / "tests/stored/a66a69f-defaults.json").read_text())
PIXELS = np.arange(40 * 16).reshape(40, 4, 4, 1).astype(np.uint8)


def numbers(count):
    return jd.from_arrays(value=np.arange(count))


def rows_of(batch):
    return (100 * batch["_source"] + batch["_index"]).tolist()


def assert_resumes(pipeline, case):
    state, expected = SAVED[case]
    assert pipeline.state_at(state)["step"] == 3
    assert [rows_of(pipeline.continued(state).batch_at(step)) for step in (3, 4)] == expected


def parts(labels, held_out, seed=0):
    """The numbers of the rows that `deepmind` trains on, and of those that it validates on."""
    image = np.arange(len(labels), dtype=">u2").view(np.uint8).reshape(-1, 1, 2, 1)
    real = jd.from_arrays(image=image, label=labels)
    train, validation = jd.recipes.deepmind(real, batch_size=4, held_out=held_out, seed=seed)
    sources = train.data.sources[0], validation.data
    return [source["image"].reshape(-1, 2).astype(int) @ [256, 1] for source in sources]


@pytest.mark.parametrize(
    "labels, held_out",
    [
        (np.arange(20_000) // 2000, 1024),
        (np.repeat([2, 0, 1], [900, 90, 10]), 100),
        (np.arange(20) // 10, 2),
        (np.tile(np.arange(4000) // 400, 2), 1024),
        (np.concatenate([np.arange(5000) % 500, 500 + np.arange(5000) % 500]), 1000),
    ],
    ids=["sorted", "uneven", "tiny", "two sorted sets", "half of the classes first"],
)
def test_ordered_rows_get_a_stratified_hold_out(labels, held_out):
    train, held = parts(labels, held_out)
    assert sorted([*train, *held]) == list(range(len(labels))) and len(held) == held_out
    expected = np.bincount(labels) * held_out / len(labels)
    assert np.abs(np.bincount(labels[held], minlength=len(expected)) - expected).max() < 1


def test_the_seed_draws_the_hold_out():
    first, again, other = (parts(np.arange(400) // 100, 40, seed)[1].tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("classes", [1, 2, 10, 100, 1000])
def test_the_first_rows_of_shuffled_data_stay_the_hold_out(classes):
    labels = np.random.default_rng(classes).permutation(50_000) % classes
    train, held = parts(labels, 1024)
    assert held.tolist() == list(range(1024)) and train.tolist() == list(range(1024, 50_000))


def test_a_state_whose_hold_out_has_moved_names_the_call_that_resumes_it():
    real = jd.from_arrays(image=PIXELS, label=np.arange(40) // 10)
    train = jd.recipes.deepmind(real, batch_size=2, held_out=8).train
    for resume in (train.state_at, train.continued):
        with pytest.raises(ValueError, match="held_out=0") as caught:
            resume(SAVED["hold-out"][0])
    rest = eval(re.search(r"on (real\.\S+ \S+) with", str(caught.value))[1], {"real": real})
    assert_resumes(jd.recipes.deepmind(rest, batch_size=2, held_out=0).train, "hold-out")


@pytest.mark.parametrize(
    "weight, rounding, quota",
    [(0.09, None, 0.72), (0.122, None, 0.976), (0.123, None, 1), (0.09, "batch", 1)],
)
def test_by_default_no_share_moves_by_over_two_percent(weight, rounding, quota, caplog):
    data = jd.mix([numbers(20), numbers(7)], [1 - weight, weight], rounding=rounding)
    pipeline = jd.Pipeline(data, batch_size=8)
    drawn = sum(pipeline.batch_at(step)["_source"].sum() for step in range(125))
    assert pipeline.quotas[1] == pytest.approx(quota) and abs(drawn - 125 * quota) <= 1
    assert not caplog.records


@needs_tensorflow
def test_a_state_with_fixed_quotas_keeps_its_batches():
    pipeline = jd.Pipeline(jd.mix([numbers(20), numbers(7)], [0.91, 0.09]), batch_size=8)
    state, expected = SAVED["quotas"]
    assert_resumes(pipeline, "quotas")
    for rows in expected:  # The second stream starts from a state that the first one saved.
        with pipeline.as_numpy(start=state) as stream:
            assert rows_of(next(stream)) == rows
            state = stream.state()
    carried = dataclasses.replace(pipeline.data, rounding="carry")
    with pytest.raises(ValueError, match="different pipeline"):
        dataclasses.replace(pipeline, data=carried).state_at(state)


def test_new_weights_with_the_same_nearest_quotas_take_effect():
    def weighted(share):
        return jd.Pipeline(jd.mix([numbers(9), numbers(9)], [share, 1 - share]), batch_size=10)

    assert weighted(0.33).continued(weighted(0.3).state_at(2)).quotas[0] == pytest.approx(3.3)


def test_states_resume_where_masks_now_follow_or_an_option_is_now_needed():
    data = jd.from_arrays(image=PIXELS, mask=PIXELS[..., 0] % 5)
    flipped = {"batch_size": 2, "device": [ops.flip()]}
    assert_resumes(jd.Pipeline(with_roles(data, {"mask": "mask"}), **flipped), "mask")
    assert_resumes(jd.Pipeline(data, aligned=[], **flipped), "mask")
    named = jd.Pipeline(data, masks=["mask"], **flipped)
    assert_resumes(named, "mask")
    with pytest.raises(ValueError, match="ops were different"):
        named.state_at(jd.Pipeline(data, aligned=[], **flipped).state_at(3))
    cut = [ops.pad_to("tokens", 2)]
    tokens = jd.from_arrays(tokens=[[1, 2, 3], [4]])
    assert_resumes(jd.Pipeline(tokens, batch_size=2, host=cut), "cut")


def lanes(data, epochs):
    shuffle = jd.BlockShuffle(block=2, window=2, lanes=4)
    return jd.Pipeline(data, batch_size=4, repeat=3, epochs=epochs, shuffle=shuffle)


def values(pipeline, first, end=None):
    batches = map(pipeline.batch_at, range(first, pipeline.steps if end is None else end))
    return [value for b in batches for value in b["value"][b["_mask"]].tolist()]


@pytest.mark.parametrize("epochs", [1, 2, 3])
@pytest.mark.parametrize("rows", [3, 9])
def test_growth_within_the_copies_of_lanes_adds_no_copies_and_loses_no_row(rows, epochs):
    early, late = lanes(numbers(rows), epochs), lanes(numbers(15), epochs)
    for step in range(1, min(early.steps, 9)):
        state = early.state_at(step)
        seen = values(early, 0, step) + values(late.continued(state), step)
        counts = np.bincount(seen, minlength=15)
        # Only the four examples that were under way may lack the copies that were still to come.
        assert counts.max() <= 3 * epochs and counts[:rows].min() >= epochs, step
        assert (3 * epochs - counts[:rows]).sum() <= 4 * (-step % 3), step
        (cursor,) = state["sources"]
        later_epochs = epochs - cursor["epoch"] - bool(cursor["position"] or step % 3)
        assert rows < 4 or set(counts[rows:]) == {3 * later_epochs}, step
        assert counts[rows:].all() or not later_epochs, step


@needs_tensorflow
def test_an_epoch_that_got_new_rows_at_its_end_restarts_and_grows_again(tmp_path):
    def grown(first, end, part):
        with jd.writer(tmp_path, part=part) as out:
            out.append(value=np.arange(first, end))
        return lanes(jd.load(tmp_path), epochs=3)

    early, middle, late = grown(0, 9, "c"), grown(9, 15, "a"), grown(15, 17, "b")
    continued = middle.continued(early.state_at(8))
    with continued.as_numpy() as stream:
        assert [x for b in stream for x in b["value"][b["_mask"]]] == values(continued, 8)
    resident = continued.resident()
    assert [x for n in (11, 14) for x in resident.batch_at(n)["value"].tolist()] == [
        *values(continued, 11, 12),
        *values(continued, 14, 15),
    ]
    for step in (8, 9, 11, 14):
        state = continued.state_at(step)
        assert values(middle.continued(state), step) == values(continued, step)
        seen = values(early, 0, 8) + values(continued, 8, step)
        counts = np.bincount(seen + values(late.continued(state), step))
        assert sorted(counts[:9]) == [8] * 4 + [9] * 5
        assert counts[9:].tolist() == [6] * 6 + [3] * 2
    with pytest.raises(ValueError, match="different pipeline"):
        middle.state_at(continued.state_at(11))


def test_a_later_source_of_a_mix_gets_no_extra_copies_past_the_epochs_of_the_first():
    early, late = (lanes(jd.mix([numbers(99), numbers(n)], [1, 1]), 1) for n in (9, 15))
    cursors = (early.state_at(n)["sources"][1] for n in range(30))
    step = next(n for n, x in enumerate(cursors) if x["position"] == 8 and x["quota"] < -1)
    continued = late.continued(early.state_at(step))
    batches = [*map(early.batch_at, range(step)), *map(continued.batch_at, range(step, 60))]
    rows = np.concatenate([batch["value"][batch["_source"] == 1] for batch in batches])
    counts = np.bincount(rows[: 3 * (9 + 15) - 8])  # Two epochs, less two copies in each lane.
    assert counts[:9].max() == 6 and counts[9:].tolist() == [3] * 6
