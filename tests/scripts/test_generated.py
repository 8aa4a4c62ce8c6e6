import numpy as np
from support import assert_same, python

import jaxdata as jd


def test_make_extra_continues_a_part_with_the_same_rows(tmp_path):
    for folder, part, rows in (("a", 0, 333), ("a", 0, 2000), ("b", 0, 2000), ("b", 1, 2000)):
        flags = f"--out={tmp_path / folder}", f"--part={part}", f"--rows={rows}"
        python("scripts/make_extra.py", "--split=test", "--rank=8", *flags)
    resumed, both, real = (
        jd.load(tmp_path / "a"),
        jd.load(tmp_path / "b"),
        jd.load("sample", "test"),
    )
    assert_same(resumed[:], both[:2000])
    assert len({image.tobytes() for image in both["image"]}) == 4000
    made, true = (data["image"][data["label"] == 7] for data in (both, real))
    assert len(made) == 400 and np.abs(made.mean(0) - true.mean(0)).mean() < 6


def test_make_extra_does_not_continue_a_part_under_another_seed(tmp_path):
    command = "scripts/make_extra.py", "--split=test", "--rank=8", f"--out={tmp_path}", "--part=2"
    python(*command, "--rows=10")
    refused = python(*command, "--rows=20", "--seed=1", check=False)
    assert refused.returncode and "was not made with --seed=1" in refused.stderr
    assert len(jd.load(tmp_path)) == 10
