"""Loads of shards that commit de70f53 copied into its cache, and what identifies their rows.

Run as a script with that commit on the path, it writes tests/stored/de70f53.
"""

import hashlib
import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import jaxdata as jd
from jaxdata.data import fingerprints
from jaxdata.data.source import table_of

STORED = Path(__file__).parents[1] / "stored/de70f53"
_FURTHER = ["caption", "objects/bbox", "objects/kind", "depth", "latent"]
LOADS = [
    ("photos", None, {}),
    ("photos", None, {"fields": ["txt", "npy", "score", "tags", "depth.png"]}),
    ("photos", None, {"image_key": None, "fields": ["npy"]}),
    ("photos", None, {"check": "headers"}),
    ("photos.tgz", None, {}),
    ("grey.tar", None, {}),
    ("colour.tar", None, {}),
    ("damaged.tar", None, {"skip_damaged": True}),
    ("stored.zip", None, {}),
    ("deflated.zip", None, {}),
    *(
        (f"tfds:{name}", split, options)
        for name in ("tfrecord", "array_record", "parquet")
        for split, options in [
            ("train", {"fields": _FURTHER}),
            ("train[2:9]", {}),
            ("train[4:5]", {}),
            ("train[-3:]+test+train[:2]", {"fields": _FURTHER}),
        ]
    ),
    ("tfds:fixed", "train[3:]", {}),
    ("tfds:fixed_arrays", "train[3:]", {}),
    ("tfds:damaged", "train[1:]", {"skip_damaged": True}),
    ("tfds:damaged", "train[:1]", {}),
    ("tfds:damaged", "train[:2]", {"check": "headers"}),
]


def loaded(folder, spec, split, options):
    if spec.startswith("tfds:"):
        return jd.load(spec, split, data_dir=folder / "tfds", **options)
    return jd.load(folder / spec, split, **options)


def pipeline(source):
    """A pipeline over the fields that any pipeline can take as they are."""
    fields = [field for field in ("image", "label") if field in source.spec]
    host = [jd.ops.resize(4)] if "image" in fields else []
    return jd.Pipeline(source.select(*fields), batch_size=1, host=host)


def identity(source):
    rows = {k: [np.asarray(row).tolist() for row in values] for k, values in source[:].items()}
    return {
        "spec": [f"{field} {spec}" for field, spec in source.spec.items()],
        "rows": hashlib.sha256(repr(rows).encode()).hexdigest()[:16],
        "class_names": list(source.class_names or ()),
    }


def tables(source):
    return [table_of(view) for view in (source, source.subset(np.arange(len(source))[::-1]))]


def _recorded(source):
    """This uses the fingerprints as that commit had them."""
    return identity(source) | {
        "version 2": [table.fingerprint for table in tables(source)],
        "version 1": [fingerprints.version_1(table.views) for table in tables(source)],
        "state": pipeline(source).state_at(3),
    }


def _write_shards(folder):
    from image_support import encode, picture
    from shard_support import JPEGS, write_samples, write_zip

    def npy(n):
        np.save(out := io.BytesIO(), np.arange(80, dtype=np.float32).reshape(20, 4) * n)
        return out.getvalue()

    files = [*JPEGS[:2], encode(picture(9, 11), "WEBP")]
    more = {
        "txt": [b"a cat", b"", "é".encode()],
        "npy": list(map(npy, range(3))),
        "json": [json.dumps({"score": x, "tags": [x] * int(x)}).encode() for x in (1, 2, 2.5)],
        "depth.png": [encode(picture(4, 4, n)[..., 0], "PNG") for n in range(3)],
    }
    (folder / "photos").mkdir()
    for n in range(2):
        write_samples(folder / f"photos/train-{n}.tar", files, 3 * n, **more)
    write_samples(folder / "photos.tgz", files)
    small = [picture(20, 20, n) for n in range(3)]
    write_samples(folder / "grey.tar", [encode(x[..., 0]) for x in small])
    write_samples(folder / "colour.tar", [encode(x, "PNG") for x in small])
    write_samples(folder / "damaged.tar", [JPEGS[0], JPEGS[1][:-200], JPEGS[2]])
    for name, pictures, method in [
        ("stored", JPEGS[:3], 0),
        ("deflated", [x[..., 0] for x in small], 8),
    ]:
        members = {
            f"{2 - n}.png": encode(x, "PNG") if method else x for n, x in enumerate(pictures)
        }
        labels = json.dumps({"labels": [[key, n] for n, key in enumerate(members)]})
        write_zip(folder / f"{name}.zip", members | {"dataset.json": labels}, method)


def _write_tfds(folder):
    import tensorflow_datasets as tfds
    from image_support import encode, picture
    from tfds_support import build_tfds

    kinds = tfds.features
    features = {
        "caption": kinds.Text(),
        "objects": kinds.Sequence({"bbox": kinds.BBoxFeature(), "kind": np.int64}),
        "depth": kinds.Image(shape=(4, 4, 1)),
        "latent": kinds.Tensor(shape=(80,), dtype=np.float32),
        "hash": np.int64,
    }
    rows = [
        {
            "image": picture(8 + n, 9, n),
            "label": n % 10,
            "caption": f"número {n}",
            "objects": [{"bbox": kinds.BBox(0.0, 0.1, 0.5, 1 - n / 20), "kind": n}] * (n % 3),
            "depth": picture(4, 4, n)[..., :1],
            "latent": np.arange(80, dtype=np.float32) * n,
            "hash": 2**40 + n,
        }
        for n in range(14)
    ]
    splits = {"train": rows[:11], "test": rows[11:]}
    for name in ("tfrecord", "array_record", "parquet"):
        build_tfds(folder, name, splits, (None, None, 3), name, "jpeg", **features)
    fixed = {"train": [{"image": picture(16, 16, n), "label": n} for n in range(6)]}
    build_tfds(folder, "fixed", fixed, (16, 16, 3), "tfrecord", "jpeg")
    build_tfds(folder, "fixed_arrays", fixed, (16, 16, 3), "array_record", "jpeg")
    files = [encode(picture(20 + n, 30, n))[: -200 if n == 2 else None] for n in range(6)]
    damaged = [{"image": io.BytesIO(file), "label": n} for n, file in enumerate(files)]
    build_tfds(folder, "damaged", {"train": damaged}, (None, None, 3), "tfrecord", "jpeg")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        _write_shards(folder := Path(scratch))
        _write_tfds(folder / "tfds")
        with tarfile.open(STORED / "shards.tar.xz", "w:xz") as archive:
            archive.add(folder, ".")
        sources = [loaded(folder, *load) for load in LOADS]
        found = list(map(_recorded, sources))
    (STORED / "loads.json").write_text("[\n" + ",\n".join(map(json.dumps, found)) + "\n]\n")
