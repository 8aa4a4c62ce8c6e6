"""A new format and a new op each fit in one file."""

import json
import pickle
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from image_support import assert_images, write
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import formats
from jaxdata.formats import registry
from jaxdata.ops.base import factory
from jaxdata.ops.kernels import Span, Window, on_image


@pytest.fixture(autouse=True)
def no_formats_yet(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def load_index(path, split, *, shift=0):
    rows = [row for row in json.loads(path.read_text()) if row["split"] == (split or "train")]
    columns = {name: [row[name] for row in rows] for name in ("file", "label", "caption")}
    files = [path.parent / name for name in columns.pop("file")]
    return jd.from_files(files, **columns).with_fields(label=np.add(columns["label"], shift))


def test_a_format_through_register_format_alone(tmp_path):
    files = [write(tmp_path / f"{n}.jpg", n) for n in range(4)]
    for part in (0, 1):
        rows = [
            {
                "file": f"{n}.jpg",
                "label": n,
                "caption": f"photo {n}",
                "split": ("train", "test")[n % 2],
            }
            for n in (2 * part, 2 * part + 1)
        ]
        (tmp_path / f"{part}.index").write_text(json.dumps(rows))
    with pytest.raises(jd.DataError, match="0.index"):
        jd.load(tmp_path / "*.index")
    jd.register_format("index", lambda path: path.suffix == ".index", load_index)
    data = jd.load(tmp_path / "*.index", "test", shift=1, class_names=list("abcde"))
    assert_images(data, files[1::2])
    assert (data["label"].tolist(), data["caption"].tolist()) == ([2, 4], ["photo 1", "photo 3"])
    assert list(jd.load(tmp_path / "0.index", fields=[], image_key=None).spec) == ["label"]
    with pytest.raises(jd.DataError, match=r"no option 'shfit'.*'shift'"):
        jd.load(tmp_path / "0.index", shfit=1)
    pickled = pickle.dumps(data)
    registry._registered.clear()  # As in a process that has not registered the format.
    assert_images(pickle.loads(pickled), files[1::2])


@pytest.mark.parametrize(
    "load, takes_split",
    [
        (lambda path: jd.from_arrays(split=["None"]), False),
        (lambda path, **options: jd.from_arrays(split=[str(options.get("split"))]), True),
        (lambda path, part: jd.from_arrays(split=[str(part)]), True),
        (lambda path, *, split="None": jd.from_arrays(split=[split]), True),
        (lambda *given, **_: jd.from_arrays(split=[str(given[1])]), True),
    ],
)
def test_a_users_format_goes_first_and_gets_the_split_if_it_takes_one(tmp_path, load, takes_split):
    jd.save(source(2), tmp_path)
    jd.register_format("mine", lambda path: True, lambda path: 1 / 0)
    jd.register_format("mine", lambda path: True, load)
    assert jd.load(tmp_path)["split"].tolist() == ["None"]
    if takes_split:
        assert jd.load(tmp_path, "test")["split"].tolist() == ["test"]
    else:
        with pytest.raises(jd.DataError, match="has no splits"):
            jd.load(tmp_path, "test")


def test_mistakes_in_a_format_are_named(tmp_path):
    with pytest.raises(TypeError, match="needs a name, a function"):
        jd.register_format("mine", ".mine", load_index)
    jd.register_format("mine", lambda path: True, lambda path: {"label": [1]})
    with pytest.raises(TypeError, match="returned dict. Return a source"):
        jd.load(tmp_path)


def test_a_built_in_format_is_one_module(tmp_path, monkeypatch, request):
    (tmp_path / "words.py").write_text(
        "import jaxdata as jd\n"
        "from jaxdata.formats.protocol import Format\n"
        "def load(path, split):\n"
        "    return jd.from_arrays(word=path.read_bytes().decode().split())\n"
        "FORMAT = Format('words', lambda path: path.suffix == '.words', load)\n"
    )
    (tmp_path / "a.words").write_text("one two")
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    registry._built_in.cache_clear()
    request.addfinalizer(registry._built_in.cache_clear)
    assert jd.load(tmp_path / "a.words")["word"].tolist() == ["one", "two"]
    del sys.modules["jaxdata.formats.words"]


@factory
def shift_down(most):
    return Window(lambda draws, h, w: (Span(h, -draws.below("rows", most + 1)), Span(w)))


@factory
def invert():
    return on_image(lambda draws, image: jnp.uint8(255) - image)


@needs_tensorflow
def test_an_op_is_one_function_and_runs_everywhere():
    data = source(16)
    pipeline = jd.Pipeline(data, batch_size=16, host=[shift_down(2)], device=[invert()])
    batch = next(pipeline.for_jit())
    shifts = set()
    for found, image in zip(
        255 - np.asarray(batch["image"]), data["image"][batch["_index"]], strict=True
    ):
        shifts.add(shift := int((found == 0).all(axis=(1, 2)).sum()))
        np.testing.assert_array_equal(found[shift:], image[: 8 - shift])
    assert shifts == {0, 1, 2}
    assert_same(pipeline.resident().batch_at(0), batch)
    assert repr(pipeline.host) == "(shift_down(most=2),)"
