"""Shards that were once copied give the same rows in place, and their saved states resume."""

import json
import tarfile

import pytest
from released import shard_cases as cases
from support import needs_tensorflow

RECORDED = json.loads((cases.STORED / "loads.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("shards")
    with tarfile.open(cases.STORED / "shards.tar.xz") as archive:
        archive.extractall(path, filter="data")
    return path


@pytest.mark.parametrize(
    "load, recorded",
    [
        pytest.param(
            load, recorded, id=f"{n}-{load[0]}", marks=[needs_tensorflow] * ("tfds" in load[0])
        )
        for n, (load, recorded) in enumerate(zip(cases.LOADS, RECORDED, strict=True))
    ],
)
def test_rows_specs_and_fingerprints_are_unchanged(folder, load, recorded):
    source = cases.loaded(folder, *load)
    assert cases.identity(source) == {k: x for k, x in recorded.items() if k != "state"}
    assert cases.pipeline(source).state_at(recorded["state"])["step"] == 3
