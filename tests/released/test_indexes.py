"""The states that a66a69f saved on shards resume, and its indexes serve only right rows."""

import json
import tarfile

import pytest
from image_support import assert_images
from released import index_cases as cases

import jaxdata as jd

RECORDED = json.loads((cases.STORED / "states.json").read_text())
# The options that give what that release gave.
AS_THEN = {
    "alpha": {"background": None},
    "keyed": {"background": None},
    "deep": {"bits": 16},
    "boxes": {"boxes": []},
}


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(cases.STORED / "data.tar.xz") as archive:
        archive.extractall(tmp_path / "data", filter="data")
    return tmp_path / "data"


@pytest.mark.parametrize("name", [name for name in cases.RESUMED if name != "clashing"])
def test_a_state_resumes_and_the_index_needs_no_scan(folder, cache_dir, caplog, name):
    source = jd.load(folder / name, **cases.RESUMED[name], **AS_THEN.get(name, {}))
    pipeline, (state, rows) = cases.pipeline(source), RECORDED[name].values()
    assert pipeline.state_at(state)["step"] == 3
    assert pipeline.batch_at(3)["_index"].tolist() == rows
    assert not caplog.text and not (name in cases.INDEXED and list(cache_dir.glob("index-*")))


@pytest.mark.parametrize("name", ["alpha", "keyed"])
@pytest.mark.parametrize("is_named", [False, True])
def test_an_index_that_dropped_alpha_gives_way_to_a_scan(folder, caplog, name, is_named):
    index = next((folder / name).glob(".jaxdata-index/*")) if is_named else None
    files = []
    for path in sorted((folder / name).glob("*.tar")):
        with tarfile.open(path) as shard:
            files.append(shard.extractfile("0.jpg").read())
    assert_images(jd.load(folder / name, index=index), files)
    assert "is not used" in caplog.text


@pytest.mark.parametrize(
    "name, cause", [("deep", "Pass bits=12"), ("clashing", "palettes clash"), ("boxes", "EXIF")]
)
def test_an_index_hides_no_doubt_that_a_scan_would_raise(folder, name, cause):
    with pytest.raises(jd.DataError, match=cause):
        jd.load(folder / name, **cases.INDEXED[name])
