import re

import numpy as np
from support import assert_same, needs_tensorflow, python

import jaxdata as jd
from jaxdata.cli.main import main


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


@needs_tensorflow
def test_flags_alone_generate_score_filter_dedup_and_train_on_cifar(tmp_path, real_data):
    real = real_data / "cifar/cifar10_train_5000.npz"
    test = real_data / "cifar/cifar10_test_1000.npz"
    made, scores, keep = (tmp_path / name for name in ("made", "scores", "keep"))
    train = "scripts/train.py", f"--data={real}", f"--eval_data={test}", "--batch_size=60"
    score = "scripts/score.py", f"--data={made}", f"--workdir={tmp_path}/run", f"--out={scores}"
    python(*train, "--steps=150", f"--workdir={tmp_path}/run")
    python("scripts/make_extra.py", f"--data={real}", "--rows=1000", f"--out={made}", "--part=1")
    (unfinished := tmp_path / "run/200.orbax-checkpoint-tmp").mkdir()  # A run is saving this one.
    python(*score, "--batch_size=250")
    unfinished.rmdir()
    with jd.writer(made, part=0) as out:  # These leaked images come before the scored ones.
        out.append(**jd.load(test)[:200])
    python(*score, "--batch_size=250")
    scored = jd.load(made).joined(scores)
    assert len(jd.load(scores)) == 1200
    assert (scored["label"] == jd.load(made)["label"]).mean() > 0.3  # Chance would give 0.1.

    choose = f"--data={made}", f"--joined={scores}", "--top_k=40", f"--against={test}"
    main(["dedup", *choose, f"--out={keep}", f"--picture={tmp_path}/copies.png"])
    judged = scored.with_fields(row=np.arange(1200)).joined(keep, partial=True)
    for label in range(10):
        best = np.sort(scored["score"][scored["label"] == label])[-40:]
        assert np.sort(judged["score"][judged["label"] == label]).tolist() == best.tolist()
    assert judged["row"].min() < 200 <= judged["row"][judged["keep"]].min()

    extra = f"--extra={made}", f"--joined={scores},{keep}", "--extra_share=0.7", "--cutmix"
    output = python(*train, "--steps=100", *extra).stdout
    assert f"leaves {judged['keep'].sum()} of 1,200 rows" in output
    assert int(re.search(r"\((\d+) of 1000 rows", output)[1]) > 200

    python(*train, "--steps=151", f"--workdir={tmp_path}/run")
    assert "holds results of other ops" in python(*score, check=False).stderr
