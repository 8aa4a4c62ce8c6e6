import hashlib
import re

import numpy as np
import pytest
from image_support import encode
from support import needs_tensorflow, python, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.writing.packing import pack


def accuracy(output):
    hits, rows = map(int, re.search(r"\((\d+) of (\d+) rows\)", output).groups())
    return hits / rows, rows


def test_generated_data_has_each_classs_mean_and_trains_a_resident_model(tmp_path):
    python("scripts/make_extra.py", "--rows=3000", f"--out={tmp_path}/extra.npz")
    extra, real = np.load(tmp_path / "extra.npz"), jd.load("sample")[:]
    for label in (0, 7):
        made, true = (data["image"][data["label"] == label] for data in (extra, real))
        assert len(made) == 300 and np.abs(made.mean(0) - true.mean(0)).mean() < 6
        assert 0.7 < made.std(0).mean() / true.std(0).mean() < 1.1
    (tmp_path / "flags").write_text(
        f"--extra={tmp_path}/extra.npz\n--extra_schedule=20:0.3\n--resident\n--steps=40\n--batch_size=64\n"
    )
    output = python(
        "scripts/train.py", f"--flagfile={tmp_path}/flags", env={"JAX_NUM_CPU_DEVICES": "2"}
    ).stdout
    share, rows = accuracy(output)
    assert share > 0.5 and rows == 1000


@needs_tensorflow
@pytest.mark.parametrize("packed", [False, True])
def test_training_from_a_folder_and_from_a_pack(tmp_path, packed):
    random = np.random.default_rng(0)
    for split, number in [(split, number) for split in ("train", "val") for number in range(15)]:
        pixels = random.integers(0, 100, (20 + number, 30, 3), np.uint8)
        pixels[..., number % 3] += 150
        (tmp_path / f"data/{split}/{number % 3}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"data/{split}/{number % 3}/{number}.jpg").write_bytes(encode(pixels))
    data = [f"--data={tmp_path}/data"]
    if packed:
        for split in ("train", "val"):
            pack(jd.load(tmp_path / "data", split), tmp_path / split, max_side=24, quality=90)
        data = [f"--data={tmp_path}/train", f"--eval_data={tmp_path}/val"]
    assert accuracy(
        python("scripts/train.py", *data, "--size=16", "--steps=20", "--batch_size=8").stdout
    ) == (1, 15)


@needs_tensorflow
@pytest.mark.usefixtures("optimized")  # The hashes are of floats, which the script also computes.
def test_a_run_resumes_within_its_schedule_with_the_batches_of_an_unbroken_one(tmp_path):
    jd.save(source(37, (4, 4, 1)), tmp_path / "real")
    jd.save(source(50, (4, 4, 1), seed=1), tmp_path / "extra")
    flags = [f"--data={tmp_path}/real", f"--extra={tmp_path}/extra", "--batch_size=8", "--pad=1"]
    flags += ["--extra_schedule=3:0.01,8:0.5", f"--workdir={tmp_path}/run", f"--audit={tmp_path}/a"]
    python("scripts/train.py", *flags, "--steps=5")
    output = python("scripts/train.py", *flags, "--steps=11").stdout
    assert re.findall(r"From step (\d+), (\S+)%", output) == [("5", "1.0"), ("8", "50.0")]

    sources, state, expected = [jd.load(tmp_path / name) for name in ("real", "extra")], None, []
    device = [ops.to_float(), ops.normalize(*jd.stats.HALF)]
    for share, steps in [(0.7, range(3)), (0.01, range(3, 8)), (0.5, range(8, 11))]:
        data = jd.mix(sources, [1 - share, share], rounding="carry")
        train = jd.Pipeline(data, batch_size=8, host=[ops.pad_crop(1), ops.flip()], device=device)
        train = train.continued(state) if state else train
        for batch in (train.on_device(train.batch_at(step)) for step in steps):
            content = b"".join(np.asarray(batch[name]).tobytes() for name in sorted(batch))
            expected.append(hashlib.sha256(content).hexdigest())
        state = train.state_at(steps.stop)
    assert (tmp_path / "a").read_text().split()[2::3] == expected
