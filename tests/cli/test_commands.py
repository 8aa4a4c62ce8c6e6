import json
import re

import numpy as np
import pytest
from image_support import assert_images, pillow, write
from PIL import Image
from support import ROOT, arrays, assert_same, needs_tensorflow, python

import jaxdata as jd
from jaxdata.cli.main import COMMANDS, main
from jaxdata.store import reader


@pytest.fixture
def run(capsys):
    def call(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return call


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "cache"])
def test_help_has_examples_and_a_mistake_is_one_message(run, command):
    assert f"  jaxdata {command} --data=" in run(command, "--help") and command in run("--help")
    for arguments, message in [
        ([], "--data"),
        (["--dta=x"], "Did you mean: data"),
        (["x", "y"], "unexpected argument"),
    ]:
        with pytest.raises(SystemExit, match=f"^jaxdata {command}: .*({message}|--out)"):
            main([command, *arguments])


def test_the_version_is_the_changelogs_first(run):
    first = re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert run("--version") == f"jaxdata {first}\n"


def test_a_mistake_has_a_status_and_no_traceback():
    result = python("-m", "jaxdata", "bench", "--data=absent.npz", check=False)
    assert (result.returncode, result.stderr.count("\n")) == (
        1,
        1,
    ) and "absent.npz" in result.stderr


@needs_tensorflow
def test_bench_reports_every_stage_without_noise(tmp_path):
    (tmp_path / "flags").write_text("--data=sample\n--seconds=0.1\n--batch_size=64\n--json\n")
    result = python(
        "-m",
        "jaxdata",
        "bench",
        f"--flagfile={tmp_path}/flags",
        env={"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": ""},
    )
    report = json.loads(result.stdout)
    assert result.stderr == "" and list(report["stages"]) == ["host", "device", "resident"]
    for stage in report["stages"].values():
        assert (
            min(
                stage[k]
                for k in (
                    "images_per_second",
                    "images_per_cpu_second",
                    "first_batch_seconds",
                    "peak_memory_mb",
                )
            )
            > 0
        )
    assert 0 <= report["loop"]["wait_share"] <= 1 and report["loop"]["advice"]
    serial = report["serial"]
    assert serial["microseconds_per_row"] * serial["ceiling_images_per_second"] == pytest.approx(
        1e6
    )


def test_show_prints_the_statistics_and_draws_the_step(run, tmp_path):
    data, out = arrays(40, (28, 28, 1)), tmp_path / "batch.png"
    np.savez(tmp_path / "extra.npz", **data)
    text = run(
        "show", "--data=sample", f"--extra={tmp_path}/extra.npz", "--step=1000000", f"--out={out}"
    )
    pixels = data["image"] / 255
    assert (
        "3000 rows" in text
        and "10 classes, with 300 to 300 rows each" in text
        and "Ankle boot" in text
    )
    assert f"mean [{pixels.mean().round(4)}], deviation [{pixels.std().round(4)}]" in text
    mix = jd.mix([jd.load("sample"), jd.from_arrays(**data)], [0.3, 0.7])
    batch = jd.Pipeline(mix, batch_size=64, host=[jd.ops.pad_crop(4), jd.ops.flip()]).batch_at(
        1_000_000
    )
    np.testing.assert_array_equal(
        np.asarray(Image.open(out))[82:194:4, 10:122:4, :1], batch["image"][0]
    )
    run("show", "--data=sample", f"--out={out}")
    with pytest.raises(SystemExit, match="earlier picture"):
        main(["show", "--data=sample", f"--out={write(tmp_path / 'mine.png', kind='PNG')}"])


def test_pack_keeps_pixels_or_makes_tiles_and_lists_what_it_skips(run, tmp_path):
    files = [
        write(tmp_path / f"data/c{seed}/{seed}.jpg", seed, kind)
        for seed, kind in enumerate(["JPEG", "WEBP", "PNG"])
    ]
    (tmp_path / "data/c1/bad.jpg").write_bytes(files[0].read_bytes()[:-99])
    command = ["pack", f"--data={tmp_path}/data", f"--out={tmp_path}/pack"]
    with pytest.raises(SystemExit, match="bad.jpg is cut off"):
        main(command)
    assert f"Skipped: {tmp_path}/data/c1/bad.jpg" in run(*command, "--skip_damaged")
    assert_images(jd.load(tmp_path / "pack"), files)
    run(*command, "--skip_damaged", "--max_side=45", "--quality=95")
    packed = jd.load(tmp_path / "pack")
    assert (packed.class_names, packed["label"].tolist()) == (("c0", "c1", "c2"), [0, 1, 2])
    expected = np.asarray(Image.fromarray(pillow(files[0])).resize((45, 20)), int)
    assert np.abs(packed[0]["image"] - expected).mean() < 8
    for data in (f"{tmp_path}/pack", f"{tmp_path}/pac*", f"file://{tmp_path}/pack"):
        with pytest.raises(SystemExit, match="is the data itself"):
            main(["pack", f"--data={data}", f"--out={tmp_path}/pack", "--quality=5"])
    run("pack", "--data=sample", f"--out={tmp_path}/plain")
    assert_same(jd.load(tmp_path / "plain")[:], jd.load("sample")[:])


def test_verify_finds_what_mapping_cannot(run, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(reader, "CHECKED_ON_OPEN", 0)
    np.savez(tmp_path / "a.npz", **arrays(100))
    np.savez_compressed(tmp_path / "b.npz", **arrays(100))
    jd.save(jd.load(tmp_path / "b.npz"), tmp_path / "saved")

    def damage(file):
        with open(file, "r+b") as opened:
            opened.seek(5000)
            opened.write(b"\0")

    for path, file in [
        (tmp_path / "a.npz",) * 2,
        (tmp_path / "saved", next(tmp_path.glob("saved/*-0.bin"))),
    ]:
        assert run("verify", f"--data={path}") == f"OK: {path}\n"
        damage(file)
        with pytest.raises(SystemExit, match=f"{file}.*checksum"):
            main(["verify", f"--data={path}"])
    damage(max(cache_dir.rglob("*.bin"), key=lambda file: file.stat().st_size))
    assert "Damaged" in run("verify", "--cache")
    assert_same(jd.load(tmp_path / "b.npz")[:], arrays(100))
