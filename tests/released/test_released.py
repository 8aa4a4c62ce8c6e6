"""Compares today's code with the records of a release. Never record one again to pass a test."""

import json

import numpy as np
import pytest
from released import cases
from support import ROOT, needs_tensorflow

pytestmark = pytest.mark.usefixtures("optimized")

RECORDS = cases.STORED / "530fd30"


def recorded(name):
    return json.loads((RECORDS / f"{name}.json").read_text())


def seeded():
    results = {}
    with np.load(RECORDS / "seeded.npz") as arrays:
        for key, values in arrays.items():
            case, _, field = key.partition(": ")
            results.setdefault(case, {})[field] = values
    return results


SEEDED = seeded()


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[needs_tensorflow] * ("tensorflow" in c)) for c in SEEDED]
)
def test_a_seed_gives_what_it_gave(case):
    found = cases.SEEDED[case]()
    assert found.keys() == SEEDED[case].keys()
    for name, expected in SEEDED[case].items():
        assert (found[name].dtype, found[name].shape) == (expected.dtype, expected.shape)
        if name == "image" and expected.dtype == np.uint8:
            # Processors round floats differently, which can move a few pixel values by one.
            error = np.abs(found[name].astype(int) - expected)
            assert error.max() <= 1 and error.mean() < 0.002
        elif expected.dtype.kind == "f":
            np.testing.assert_allclose(found[name], expected, atol=1e-4)
        else:
            np.testing.assert_array_equal(found[name], expected)


def test_every_released_op_and_split_is_pinned():
    text = (ROOT / "tests/released/cases.py").read_text()
    names = [key.removeprefix("jaxdata.") for key in recorded("signatures")]
    drawing = [name for name in names if name.startswith(("ops.", "splits."))]
    assert [name for name in drawing if f"{name}(" not in text] == ["splits.load_folds"]


def test_saved_states_resume(tmp_path):
    pipelines = cases.resumable(tmp_path)
    for name, state in recorded("states").items():
        assert pipelines[name].state_at(state)["step"] == 1


@needs_tensorflow
def test_calls_keep_their_parameters():
    today = cases.signatures()
    for name, before in recorded("signatures").items():
        # A parameter that had no default may have gained one.
        required = {p[0] for p in before if p[2] is None}
        today[name] = [[*p[:2], None] if p[0] in required else p for p in today[name]]
        positional = [p for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert today[name][: len(positional)] == positional, name
        assert [p for p in before if p not in today[name]] == [], name
        added = [p for p in today[name] if p not in before]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


def test_commands_and_scripts_keep_their_flags():
    today = cases.flags(ROOT)
    imported = ("scripts/model.py", "scripts/checkpoints.py")  # These never were scripts to run.
    for name, before in recorded("flags").items():
        assert name in imported or set(before) <= set(today[name]), name
