"""Shards that were once copied give the same rows in place, and their saved states resume."""

import json
import tarfile

import numpy as np
import pytest
from released import shard_cases as cases
from support import needs_tensorflow

from jaxdata.run import migration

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
    assert cases.pipeline(source).state_at(recorded["state"])["step"] == 3
    found = cases.identity(source)
    if load[1] in ("train[4:5]", "train[:1]"):
        # A slice now has the spec of its split, also if its own images all have one size.
        assert found.pop("spec")[0] == "image uint8 [?, ?, 3]"
    assert found == {key: recorded[key] for key in found}
    for key, hashes in (("version 1", migration.version_1), ("version 2", migration.version_2)):
        for table, expected in zip(cases.tables(source), recorded[key], strict=True):
            assert expected in hashes(table.views, np.array([[0, len(table)]]))
