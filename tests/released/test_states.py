"""Stores that commit a66a69f wrote open whole, and its states resume and continue on them."""

import json

import numpy as np
import pytest
from image_support import encode, every_png, picture, pillow
from released import state_cases as cases
from support import needs_tensorflow

import jaxdata as jd
from jaxdata.data.source import table_of
from jaxdata.run import migration

RECORDED = json.loads((cases.STORED / "states.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cases.unpack(path := tmp_path_factory.mktemp("a66a69f"))
    return path


def _marks(name):
    return [needs_tensorflow] * name.startswith("tfds")


@pytest.mark.parametrize("name", [pytest.param(x, marks=_marks(x)) for x in cases.SOURCES])
def test_a_state_resumes_and_continues(folder, name, request):
    if name.startswith("tfds"):
        request.getfixturevalue("offline_tfds")
    state, rows, content = RECORDED[name].values()
    pipeline = cases.pipeline(data := cases.SOURCES[name](folder))
    today = pipeline.state_at(state)
    assert today["version"] == 3 and today["step"] == cases.STEP
    for was, now in zip(state["sources"], today["sources"], strict=True):
        assert now | {"content": 0} == was | {"content": 0}
    assert pipeline.state_at(today) == today
    assert pipeline.continued(state).state_at(0)["step"] == cases.STEP
    if name.startswith(("saved", "mix")) and name != "mix: rounded":
        assert cases.planned(pipeline) == rows
    assert content is None or cases.content(data) == content


@needs_tensorflow
def test_a_mix_that_had_fixed_quotas_keeps_them(folder):
    state, rows, _ = RECORDED["mix: rounded"].values()
    with cases.pipeline(cases.SOURCES["mix: rounded"](folder)).as_numpy(start=state) as stream:
        assert [next(stream)["_index"].tolist() for _ in rows] == rows


@pytest.mark.parametrize("name", [name for name in RECORDED if name.startswith("grown")])
def test_a_state_continues_on_a_writers_data_that_has_grown(folder, name):
    state, rows = RECORDED[name].values()
    source = jd.load(folder / "parts")
    pipeline = cases.pipeline(cases.filtered(source) if "filtered" in name else source)
    assert cases.planned(pipeline.continued(state), range(state["step"], 8)) == rows


@pytest.mark.parametrize("name", cases.VIEWS)
def test_an_old_state_is_still_refused_on_other_rows(name):
    state, fields = RECORDED[f"saved: {name}"]["state"], cases.rows(0, 20)
    assert cases.pipeline(cases.VIEWS[name](jd.from_arrays(**fields))).state_at(state)["step"] == 3
    fields |= {"image": fields["image"] ^ np.uint8(1), "label": fields["label"][::-1]}
    other = cases.pipeline(cases.VIEWS[name](jd.from_arrays(**fields)))
    with pytest.raises(ValueError, match="data was"):
        other.state_at(state)
    with pytest.raises(jd.DataError, match="does not hold"):
        other.continued(state)


@pytest.mark.parametrize("version", [migration.version_1, migration.version_2])
def test_an_old_state_fits_images_that_were_then_copied_and_are_now_read_in_place(
    tmp_path, version
):
    files = [*every_png(13, 12)[::5], encode(picture(20, 30), "WEBP")]
    copies = [encode(pillow(data), "PNG", compress_level=1) for data in files]

    def fingerprints(name, contents):
        for number, data in enumerate(contents):
            (tmp_path / f"{name}{number}.png").write_bytes(data)
        source = jd.from_files(sorted(tmp_path.glob(f"{name}*")))
        return list(version(table_of(source).views, np.array([[0, len(source)]])))

    saved = fingerprints("copy", copies)[0]
    assert saved in fingerprints("file", files)
    assert saved not in fingerprints("other", files[::-1])
