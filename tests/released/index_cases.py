"""Tars and parquet files, with the shared indexes and the states that commit a66a69f made of them.

To record them, run this file with that commit's package first on the path.
"""

import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import jaxdata as jd

STORED = Path(__file__).parents[1] / "stored/a66a69f-shards"
INDEXED = {
    **{name: {} for name in ("plain", "cmyk", "alpha", "keyed", "deep")},
    "masks": {"masks": ["seg.png"]},
    "clashing": {"masks": ["seg.png"]},
    "boxes": {"fields": ["bbox"]},
}
RESUMED = {
    "photos.parquet": {"fields": ["caption", "score", "tags"]},
    "small.parquet": {},
    "further.tar": {"fields": ["txt", "score", "tags"]},
    "classes.tar": {},
    **INDEXED,
}


def pipeline(source):
    lists = [jd.ops.pad_to(name, 4) for name in ("tags", "bbox") if name in source.spec]
    texts = [jd.ops.pad_to(name, 8) for name in ("caption", "txt") if name in source.spec]
    masks = [name for name in source.spec if name == "seg.png"]
    host = [*lists, *texts, *([] if "bbox" in source.spec else [jd.ops.resize(4)])]
    return jd.Pipeline(source, batch_size=2, seed=3, host=host, masks=masks)


def _file(number, kind="PNG", mode="RGB", size=None, **options):
    pixels = np.random.default_rng(number).integers(0, 256, (size or 5 + number, 6, 4), np.uint8)
    pixels[0, 0] = 9
    image = Image.fromarray(pixels).convert(mode)
    image = Image.fromarray(pixels[..., 0] * np.uint16(16)) if mode == "I" else image
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def _mask(number, palette):
    image = Image.fromarray(np.eye(5 + number, 6, dtype=np.uint8))
    image.putpalette(palette)
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def _write(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from shard_support import tar_bytes, write_samples

    from jaxdata.cli.main import main

    photos = [_file(n, "JPEG") for n in range(4)]
    values = [{"score": n / 4, "tags": list(range(n))} for n in range(4)]
    rows = [{"label": n, "caption": f"row {n}", **values[n]} for n in range(4)]
    for name, files in [("photos", photos), ("small", [_file(n, size=6) for n in range(4)])]:
        table = [row | {"image": {"bytes": x}} for row, x in zip(rows, files, strict=True)]
        pq.write_table(pa.Table.from_pylist(table), folder / f"{name}.parquet")
    texts = [json.dumps(row).encode() for row in values]
    write_samples(folder / "further.tar", photos, txt=[b"a", b"bc\n", b"", b"d"], json=texts)
    inner = [(f"n{n}.tar", tar_bytes([("1.JPEG", x)])) for n, x in enumerate(photos)]
    (folder / "classes.tar").write_bytes(tar_bytes(inner[::-1]))
    (exif := Image.Exif())[0x112] = 3
    middle = {
        "cmyk": _file(1, "JPEG", "CMYK"),
        "alpha": _file(1, mode="RGBA"),
        "keyed": _file(1, transparency=(9, 9, 9)),
        "deep": _file(1, mode="I"),
    }
    for name, options in INDEXED.items():
        (folder / name).mkdir()
        for n in range(3):
            file, more = middle[name] if n == 1 and name in middle else _file(n), {}
            if "masks" in options:
                palette = [0, 0, 0, 255, 0, 0]
                more = {"seg.png": [_mask(n, palette[:: -1 if n and name == "clashing" else 1])]}
            if name == "boxes":
                file = _file(n, "JPEG", size=6, exif=exif)
                more = {"json": [json.dumps({"bbox": [[0, 0, 0.5, 0.5]] * (n + 1)}).encode()]}
            write_samples(folder / name / f"{n}.tar", [file], n, **more)
        main(["index", f"--data={folder / name}", f"--options={json.dumps(options)}"])


def _recorded(source):
    made = pipeline(source)
    return {"state": made.state_at(3), "rows": made.batch_at(3)["_index"].tolist()}


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        _write(folder := Path(scratch))
        found = {x: _recorded(jd.load(folder / x, **options)) for x, options in RESUMED.items()}
        with tarfile.open(STORED / "data.tar.xz", "w:xz") as archive:
            archive.add(folder, ".")
    (STORED / "states.json").write_text(json.dumps(found) + "\n")
