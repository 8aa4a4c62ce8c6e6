"""Data and stream states that commit a66a69f wrote, and the pipelines that must go on from them.

Run as a script with that commit on the path, it writes tests/stored/a66a69f.
"""

import hashlib
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import jaxdata as jd

STORED = Path(__file__).parents[1] / "stored/a66a69f"
STEP = 3


def rows(first, count):
    numbers = np.arange(first, first + count)
    return {
        "image": (numbers[:, None] * np.arange(300) % 251).astype(np.uint8).reshape(-1, 10, 10, 3),
        "label": numbers % 4,
        "caption": [f"row {n}" for n in numbers],
        "tags": [["a", str(n)][: n % 3] for n in numbers],
    }


def unpack(folder):
    for path in (STORED / "data.tar.xz", STORED.with_name("de70f53") / "shards.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")


def _selections(parts):
    return jd.concat([part.select("image", "label") for part in parts])


def _one_cluster(source):
    return jd.kmeans_labels(source, 1, seed=0)


def _tfds(folder, split):
    return jd.load("tfds:tfrecord", split, data_dir=folder / "tfds").select("image", "label")


SHUFFLED = np.arange(20) * 7 % 20
VIEWS = {
    "whole": lambda x: x,
    "start": lambda x: x.subset(slice(9)),
    "shuffled": lambda x: x.subset(SHUFFLED),
    "twice": lambda x: jd.concat([x, x]),
    "subsets": lambda x: jd.concat([x.subset(SHUFFLED[:8]), x.subset([3, 1])]),
    "selections": lambda x: _selections(map(x.subset, np.split(SHUFFLED, [6, 11]))),
    "two selections in three pieces": lambda x: jd.concat(
        [(y := x.select("label")).subset([9, 2]), x.select("label"), y.subset([5, 4])]
    ),
    "selections around other rows": lambda x: _selections(
        [x.subset([9, 2]), jd.from_arrays(**rows(50, 3)), x.subset([1, 7, 0])]
    ),
    "a subset of selections": lambda x: _selections(
        [x.subset(slice(4, 14)), x.subset(slice(2, 9))]
    ).subset(slice(1, None, 2)),
    "added field": lambda x: x.subset(SHUFFLED).with_fields(score=np.arange(20) / 4, origin="a"),
    "weighted": lambda x: x.weighted(np.arange(len(x))),
    "kmeans": lambda x: _one_cluster(x.subset(SHUFFLED[:12])),
    "kmeans subset": lambda x: _one_cluster(x.subset(SHUFFLED[:12])).subset([7, 1, 3]),
    "kmeans concat": lambda x: jd.concat([_one_cluster(x.subset(y)) for y in ([5, 2], [8, 3, 9])]),
}
MIXES = {
    "exact": ([1, 3], None),
    "rounded": ([0.3, 0.7], None),
    "fixed": ([0.3, 0.7], "batch"),
    "carried": ([0.3, 0.7], "carry"),
}
SOURCES = {
    **{
        f"{path}: {name}": lambda folder, path=path, view=view: view(jd.load(folder / path))
        for path in ("saved", "parts", "a.npz")
        for name, view in VIEWS.items()
    },
    **{
        f"mix: {name}": lambda folder, weights=weights, rounding=rounding: jd.mix(
            [jd.load(folder / "saved"), jd.load(folder / "parts")], weights, rounding=rounding
        )
        for name, (weights, rounding) in MIXES.items()
    },
    "folder": lambda folder: jd.load(folder / "pictures"),
    "pack": lambda folder: jd.load(folder / "pack").subset([2, 0, 1]),
    "shards": lambda folder: jd.load(folder / "photos").subset([4, 0, 5]),
    "shared index": lambda folder: jd.load(folder / "photos", index=folder / "index"),
    "tfds: subset of a slice": lambda folder: _tfds(folder, "train[3:9]").subset([4, 1, 2]),
    "tfds: one image": lambda folder: _tfds(folder, "train[4:5]"),
    "tfds: slices": lambda folder: _tfds(folder, "train[-3:]+test+train[:2]").subset([7, 0, 4]),
}


def pipeline(data):
    is_encoded = isinstance(data, jd.Source) and data.spec.get("image", [[]])[0] != (10, 10, 3)
    host = [jd.ops.resize(4)] if is_encoded and "image" in data.spec else []
    return jd.Pipeline(data, batch_size=4, seed=5, host=host)


def filtered(source):
    return source.subset(source["label"] != 1)


def planned(made, steps=range(STEP, STEP + 2)):
    return [made.batch_at(step)["_index"].tolist() for step in steps]


def content(source):
    values = {k: [np.asarray(row).tolist() for row in x] for k, x in source[:].items()}
    return hashlib.sha256(repr(sorted(values.items())).encode()).hexdigest()[:16]


def _write(folder):
    """Writes the data. Returns the states of the writer's data at two of its earlier sizes."""
    jd.save(jd.from_arrays(**rows(0, 20)), folder / "saved")
    np.savez(folder / "a.npz", **{k: rows(0, 20)[k] for k in ("image", "label")})
    for number in range(3):
        (path := folder / f"pictures/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rows(1, 3)["image"][number, number:]).save(path / f"{number}.png")
    for command in (
        ["pack", f"--data={folder}/pictures", f"--out={folder}/pack"],
        ["index", f"--data={folder}/photos", f"--out={folder}/index"],
    ):
        subprocess.run([sys.executable, "-m", "jaxdata", *command], check=True)
    grown = {"plain": [], "filtered": []}
    for step, flushes in enumerate([[("a", 0, 6), ("b", 6, 8)], [("a", 14, 3)], [("0", 17, 3)]]):
        for part, first, count in flushes:
            with jd.writer(folder / "parts", part=part) as out:
                out.append(**rows(first, count))
        for name, states in grown.items() if step < 2 else ():
            source = jd.load(folder / "parts")
            made = pipeline(filtered(source) if name == "filtered" else source)
            states.append((made.continued(states[-1]) if states else made).state_at(step + 1))
    return grown


def _record(folder):
    grown, found = _write(folder), {}
    for name, make in SOURCES.items():
        made = pipeline(data := make(folder))
        found[name] = {"state": made.state_at(STEP), "rows": planned(made)}
        found[name]["content"] = (
            content(data) if name.endswith(("whole", "pack", "index")) else None
        )
    for name, states in grown.items():
        source = jd.load(folder / "parts")
        made = pipeline(filtered(source) if name == "filtered" else source)
        for state in states:
            steps = range(state["step"], 8)
            found[f"grown {name} {steps[0]}"] = {
                "state": state,
                "rows": planned(made.continued(state), steps),
            }
    return found


if __name__ == "__main__":
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils.exists = lambda path: False  # TFDS must not look for the data sets online.
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(STORED.with_name("de70f53") / "shards.tar.xz") as archive:
            archive.extractall(scratch, filter="data")
        records = _record(Path(scratch))
        with tarfile.open(STORED / "data.tar.xz", "w:xz") as archive:
            for name in ("saved", "a.npz", "pictures", "pack", "index", "parts"):
                archive.add(Path(scratch, name), name)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in records.items())
    (STORED / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
