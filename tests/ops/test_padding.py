"""`ops.pad_to`, whose C kernel and NumPy form are both held to a plain loop."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, needs_tensorflow, varied

import jaxdata as jd
from jaxdata import ops

FIELDS = varied(11) | {"even": np.arange(33).reshape(11, 3).astype(ml_dtypes.bfloat16)}


@needs_tensorflow
def test_every_way_out_pads_alike(tmp_path):
    jd.save(jd.from_arrays(row=np.arange(11), **FIELDS), tmp_path)
    data = jd.load(tmp_path).select("row", "caption", "blob", "tokens", "boxes", "even")
    settings = {
        "caption": (40, 32),
        "blob": (3, 0),
        "tokens": (6, -1),
        "boxes": (2, 0.5),
        "even": (4, 7),
    }
    host = [ops.pad_to(name, length, fill=fill) for name, (length, fill) in settings.items()]
    pipeline = jd.Pipeline(data.subset(slice(None, None, -1)), batch_size=12, epochs=1, host=host)
    batch = next(pipeline.as_numpy())
    for name, (length, fill) in settings.items():
        assert not batch[name][-1].any() and not batch[f"{name}_length"][-1]  # The padded row.
        for place, row in enumerate(batch["row"][:-1]):
            value = FIELDS[name][row]
            items = list(value.encode() if isinstance(value, str) else value)
            blank = np.full(batch[name].shape[2:], fill)
            expected = np.array((items + [blank] * length)[:length], batch[name].dtype)
            np.testing.assert_array_equal(batch[name][place], expected)
            assert batch[f"{name}_length"][place] == len(items)
    assert_same(pipeline.batch_at(0), batch)
    assert_same(next(pipeline.for_jit()), batch)
    assert_same(pipeline.resident().batch_at(0), batch)
    assert_same(next(pipeline.as_dataset().as_numpy_iterator()), batch)


def test_cutting_rows_is_told(caplog):
    data = jd.from_arrays(tokens=[[1, 2, 3], [4]])
    jd.Pipeline(data, batch_size=2, host=[ops.pad_to("tokens", 3)])
    assert not caplog.records
    jd.Pipeline(data, batch_size=2, host=[ops.pad_to("tokens", 2)])
    assert "cuts longer rows" in caplog.text and "up to 3 items in 'tokens'" in caplog.text


@needs_tensorflow
def test_sources_of_different_lengths_mix_once_padded():
    data = jd.mix(
        [jd.from_arrays(tokens=[[1, 2, 3]]), jd.from_arrays(tokens=[[4], [5, 6]])], [1, 1]
    )
    pipeline = jd.Pipeline(data, batch_size=4, shuffle=False, host=[ops.pad_to("tokens", 3)])
    found = sorted(next(pipeline.as_numpy())["tokens"].tolist())
    assert found == [[1, 2, 3], [1, 2, 3], [4, 0, 0], [5, 6, 0]]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"host": [ops.pad_to("words", 3)]}, "needs the field 'words'"),
        ({"host": [ops.pad_to("tags", 3)]}, r"'tags' is text \[\?\]"),
        (
            {"host": [ops.pad_to("caption", 3, fill=-1)]},
            "fill=-1 does not fit 'caption', which is uint8",
        ),
        ({"host": [ops.pad_to("tokens", 3, fill=0.5)]}, "fill=0.5 does not fit"),
        ({"host": [ops.pad_to("tokens", 3)] * 2}, "already has a field 'tokens_length'"),
        ({"host": [ops.only(0, ops.pad_to("tokens", 3))]}, "must apply to all rows"),
        ({"device": [ops.pad_to("tokens", 3)]}, "Move it to host="),
        ({"device": [ops.on("tokens", ops.to_float())]}, r"field 'tokens' is int32 \[\?\]"),
    ],
)
def test_what_cannot_be_padded_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jd.Pipeline(jd.from_arrays(**FIELDS), batch_size=2, **options)
