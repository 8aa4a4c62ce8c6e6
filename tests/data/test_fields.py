"""Added fields, and fields that are text or ragged."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support import arrays, assert_rows, assert_same, needs_tensorflow, source, varied

import jaxdata as jd

FIELDS = varied(12)


@needs_tensorflow
@pytest.mark.programs
def test_a_score_on_a_million_mapped_rows_is_cheap_and_follows_its_image(tmp_path):
    rows = 1_000_000
    image = np.zeros((rows, 4, 4, 3), np.uint8)  # Each image starts with its own row number.
    image.reshape(rows, -1)[:, :4] = np.arange(rows, dtype="<u4")[:, None].view(np.uint8)
    np.savez(tmp_path / "big.npz", image=image, label=np.zeros(rows, int))
    data, score = jd.load(tmp_path / "big.npz"), np.arange(rows) / 4

    tracemalloc.start()
    scored = data.with_fields(score=score)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 < image.nbytes

    def check(batch):
        number = np.array(batch["image"]).reshape(-1, 48)[:, :4].copy().view("<u4")[:, 0]
        assert len(set(number)) > 30
        np.testing.assert_array_equal(batch["score"], number / 4)

    best = scored.subset(score > 200_000).subset(slice(None, None, -70))
    later = data.subset(slice(500, 900)).with_fields(score=score[500:900]).subset(slice(50, None))
    jd.save(jd.concat([best, later]), tmp_path / "saved")
    check(jd.load(tmp_path / "saved")[:])
    check(next(jd.Pipeline(jd.mix([scored, best, later], [1, 1, 1]), batch_size=64).as_numpy()))
    check(jd.Pipeline(jd.mix([best, later], [1, 1]), batch_size=64).resident().batch_at(5))


@pytest.mark.parametrize("cut", [np.s_[:, 1], np.s_[:], np.s_[:, :2]])
def test_a_mapped_value_stays_mapped(tmp_path, cut):
    values = np.random.default_rng(0).random((300_000, 4), np.float32)
    np.save(tmp_path / "scores.npy", values)
    data = jd.from_arrays(label=np.zeros(len(values), np.int32))
    mapped = np.load(tmp_path / "scores.npy", mmap_mode="r")
    tracemalloc.start()
    scored = data.with_fields(score=mapped[cut], weight=0.5, origin="generated")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    np.testing.assert_array_equal(scored["score"], values[cut])
    assert (scored[-1]["weight"], scored[-1]["origin"]) == (0.5, "generated")


def test_replacing_a_field_leaves_the_source_and_keeps_names_that_fit():
    data = jd.load("sample", "test")
    assert data.with_fields(label=-1).class_names == data.class_names
    assert set(data.with_fields(label=-1)["label"]) == {-1} != set(data["label"])
    assert data.with_fields(label=np.arange(1000)).class_names is None
    twice = data.subset([3, 3]).with_fields(label=[1, 2], self=True)
    assert twice["label"].tolist() == [1, 2] and twice["self"].all()


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"score": [1, 2, 3]}, "field 'score' has 3 entries, but the source has 4 rows. Give one"),
        ({"_score": 1}, "field '_score' starts with an underscore.*Rename it"),
        ({"score": None}, "field 'score' .* is None"),
        ({"score": [1, None, 3, 4]}, "field 'score' holds None in row 1"),
        ({"label": "cat"}, "field 'label' .*Labels must be integers"),
        ({"id": 2**40}, "field 'id' holds 1099511627776"),
    ],
)
def test_bad_fields_are_refused_with_the_value_and_the_fix(fields, message):
    with pytest.raises(jd.DataError, match=message):
        source(4).with_fields(**fields)


def test_the_spec_tells_the_kinds_apart():
    assert repr(jd.from_arrays(**FIELDS)).endswith(
        "caption text [], blob bytes [], tokens int32 [?], boxes float16 [?, 4], tags text [?])"
    )


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda x: np.array(x, object)])
def test_text_is_an_array_of_str(form):
    found = jd.from_arrays(caption=form(FIELDS["caption"]))["caption"]
    assert found.shape == (12,) and found.tolist() == FIELDS["caption"]


def test_any_string_survives():
    odd = ["ends with zeros\0\0", "a file name \udcff", "\r\n", ""]
    assert jd.from_arrays(text=odd)["text"].tolist() == odd
    assert source(2).with_fields(text=odd[0])["text"].tolist() == [odd[0]] * 2


def test_every_kind_follows_views_and_saves(tmp_path):
    half = np.linspace(-2, 2, 24).reshape(12, 2).astype(ml_dtypes.bfloat16)
    data = jd.from_arrays(**arrays(12), latent=half).with_fields(**FIELDS)
    rows = [7, 0, 7, 11, *range(12)]
    view = jd.concat([data.subset(rows[:4]), data])
    jd.save(view, tmp_path / "all")
    for made in (view, jd.load(tmp_path / "all")):
        assert made.spec == data.spec
        assert_same(made.select("latent")[:], {"latent": half[rows]})
        for name, values in FIELDS.items():
            assert_rows(made[name], [values[row] for row in rows])
    for few in ([], [0]):  # Row 0 is empty in every field, which must not lose their types.
        jd.save(data.subset(few), tmp_path / "few")
        assert jd.load(tmp_path / "few").spec == data.spec


def test_a_save_in_many_pieces_joins_them(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdata.data.columns.CHUNK_BYTES", 1)
    jd.save(jd.from_arrays(**FIELDS), tmp_path)
    for name, values in FIELDS.items():
        assert_rows(jd.load(tmp_path)[name], values)


def test_a_row_that_was_read_is_a_copy():
    data = jd.from_arrays(tokens=[[1], [2, 3]])
    data[1]["tokens"][:] = 0
    assert data[1]["tokens"].tolist() == [2, 3]


@needs_tensorflow
def test_text_and_ragged_fields_stream_with_their_rows():
    data = jd.mix(
        [jd.from_arrays(row=np.arange(12), **FIELDS).subset(s) for s in np.s_[:5, 5:]], [1, 1]
    )
    pipeline = jd.Pipeline(data, batch_size=8, epochs=1)
    *_, last = batches = list(pipeline.as_numpy((2, 4)))
    for step, batch in enumerate(batches):
        real, flat = batch["_mask"], pipeline.batch_at(step)
        for name, values in FIELDS.items():
            assert batch[name].shape == (2, 4)
            assert_rows(batch[name][real], [values[row] for row in batch["row"][real]])
            assert_rows(flat[name], batch[name].ravel())
    assert set(last["caption"][~last["_mask"]]) == {""}
    assert last["boxes"][~last["_mask"]][0].shape == (0, 4)


@needs_tensorflow
@pytest.mark.parametrize("name", ["caption", "tokens"])
def test_devices_refuse_them_by_name(name):
    data = source(12).with_fields(**{name: FIELDS[name]})
    pipeline = jd.Pipeline(data, batch_size=4, device=[jd.ops.to_float()])
    calls = [pipeline.for_jit, pipeline.for_pmap, pipeline.resident, pipeline.as_dataset]
    for call in (*calls, lambda: pipeline.on_device(pipeline.batch_at(0))):
        with pytest.raises(ValueError, match=rf"field '{name}'.*pad_to.*source\.select, or"):
            call()
    with pytest.raises(ValueError, match=rf"\['{name}'\] holds text"):
        next(jd.prefetch(pipeline.as_numpy()))


def test_cohorts_carry_text():
    clients = jd.splits.iid(jd.from_arrays(row=np.arange(12), caption=FIELDS["caption"]), 3, seed=0)
    cohort = jd.federated.Cohorts(clients, clients_per_round=2, batch_size=2).at(0)
    assert cohort["caption"].tolist() == np.array(FIELDS["caption"])[cohort["row"]].tolist()


def test_sizes_of_plain_images():
    assert source(3, (5, 7, 1)).sizes.tolist() == [[5, 7]] * 3
    with pytest.raises(jd.DataError, match=r"\['image'\], but it has \['label'\]"):
        _ = source(3).select("label").sizes
