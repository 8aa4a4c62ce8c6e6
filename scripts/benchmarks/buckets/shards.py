"""Writes the same photographs as tars, TFRecords and parquet, and uploads folders."""

import io
import itertools
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from buckets.seaweed import BUCKET
from jaxdata import lazy
from jaxdata.parallel import batched, ordered_map

Photo = tuple[bytes, int]


def photos_in(folder: Path) -> list[Photo]:
    """The bytes and the class of each JPEG in class folders."""
    files = sorted(f for f in folder.glob("*/*") if f.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise ValueError(f"{folder} has no class folders with JPEG files in them.")
    classes = {name: n for n, name in enumerate(sorted({file.parent for file in files}))}
    return [(file.read_bytes(), classes[file.parent]) for file in files]


def write_tars(photos: Sequence[Photo], rows: int, each: int, folder: Path) -> None:
    """Writes WebDataset shards of `each` rows, repeating the photographs as often as it takes."""
    for path, some in _shards(photos, rows, each, folder, "tar"):
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as shard:
            for row, (data, label) in some:
                for suffix, content in (("cls", b"%d" % label), ("jpg", data)):
                    member = tarfile.TarInfo(f"{row:09}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))


def write_tfrecords(photos: Sequence[Photo], rows: int, each: int, folder: Path) -> None:
    """Writes shards with the keys of TensorFlow's ImageNet, whose labels start at 1."""
    tf = lazy.tensorflow()
    for path, some in _shards(photos, rows, each, folder, "tfrecord"):
        with tf.io.TFRecordWriter(str(path)) as shard:
            for _, (data, label) in some:
                example = tf.train.Example()
                example.features.feature["image/encoded"].bytes_list.value.append(data)
                example.features.feature["image/class/label"].int64_list.value.append(label + 1)
                shard.write(example.SerializeToString())


def write_parquet(
    photos: Sequence[Photo], rows: int, each: int, folder: Path, is_old: bool
) -> None:
    """Writes parquet as `datasets` does, or as it once did: by 100 rows, in pyarrow's way."""
    import datasets
    import pyarrow.parquet

    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    for path, some in _shards(photos, rows, each, folder, "parquet"):
        # A dictionary page would hold a repeated photograph only once, so each gets its own tail.
        images = [{"bytes": data + b"%d" % row} for row, (data, _) in some]
        labels = [label for _, (_, label) in some]
        table = datasets.Dataset.from_dict({"image": images, "label": labels}, features)
        if is_old:
            pyarrow.parquet.write_table(table.with_format("arrow")[:], path, row_group_size=100)
        else:
            table.to_parquet(path)


def upload(s3: Any, folder: Path) -> None:
    """Puts a folder in the bucket under its name, each file in one request."""

    def put(file: Path) -> None:
        with open(file, "rb") as body:
            s3.put_object(Bucket=BUCKET, Key=str(file.relative_to(folder.parent)), Body=body)

    list(ordered_map(put, filter(Path.is_file, folder.rglob("*")), 1, threads=4))


def _shards(
    photos: Sequence[Photo], rows: int, each: int, folder: Path, suffix: str
) -> Iterator[tuple[Path, list[tuple[int, Photo]]]]:
    folder.mkdir(parents=True)
    for number, some in enumerate(batched(zip(range(rows), itertools.cycle(photos)), each)):
        yield folder / f"{number:05}.{suffix}", some
