"""Mutated files give rows or a DataError, and nothing else. JAXDATA_FUZZ sets the tries."""

import collections
import gzip
import io
import os
import pickle
import random
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from image_support import encode, picture, write
from shard_support import imagenet_records, write_array_record, write_tfrecord, write_zip
from support import arrays, needs_tensorflow, python

import jaxdata as jd
from jaxdata.codecs.tiles import encode_tiles
from jaxdata.data.columns import Dense, Ragged
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import make_source

TRIES = int(os.environ.get("JAXDATA_FUZZ", "50"))
DATA = arrays(3, (2, 2, 1))


def mutations(data, reach=None):
    """Yields changed copies, with the changes within the first `reach` bytes."""
    rng = random.Random(0)
    for _ in range(TRIES):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 6])):
            at = rng.randrange(min(len(changed), reach or len(changed)) or 1)
            new = rng.choice([rng.randbytes(1), b"\xff" * 4, b"\0" * 4, b"9", b"-"])
            changed[at : at + rng.choice([len(new)] * 8 + [0, 9, 10**6])] = new
        yield bytes(changed)


def fuzz(clean, attempt, reach=None, *, some_pass=True):
    """Calls `attempt(number, data)` on mutations of `clean`, which it may refuse with a DataError.

    A reader that refuses everything must not pass. So the clean data has to be taken before and
    after the mutations, and so has a mutation, unless a checksum covers every byte.
    """
    outcomes = collections.Counter()
    attempt(0, clean)
    for number, data in enumerate(mutations(clean, reach), 1):
        try:
            attempt(number, data)
            outcomes["passed"] += data != clean
        except jd.DataError:
            outcomes["refused"] += 1
    attempt(TRIES + 1, clean)
    assert outcomes["refused"] > TRIES / 10 and (outcomes["passed"] or not some_pass), outcomes


@pytest.mark.parametrize("takes", [lambda data: False, b"clean".__eq__, lambda data: True])
def test_fuzzing_fails_for_a_reader_that_refuses_or_takes_everything(takes):
    def attempt(_, data):
        if not takes(data):
            raise jd.DataError

    with pytest.raises((AssertionError, jd.DataError)):
        fuzz(b"clean", attempt)


def written(save, *arguments, **named):
    out = io.BytesIO()
    save(out, *arguments, **named)
    return out.getvalue()


def tar(members, **options):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", **options) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


SHARD = {"0.cls": b"1", "0.png": encode(picture(3, 3), "PNG")}
SEEDS = {
    "a.npy": written(np.save, DATA["image"]),
    "a.npz": written(np.savez, **DATA),
    "b.npz": written(np.savez_compressed, **DATA),
    "t10k-images-idx3-ubyte": struct.pack(">4I", 2051, 3, 2, 2) + bytes(12),
    "test_batch": pickle.dumps({"labels": [1], "data": np.zeros((1, 3072), np.uint8)}, 4),
    "a.tar": tar(SHARD),
    "a.tgz": gzip.compress(tar(SHARD), mtime=0),
    **{
        f"{kind}.jpg": encode(picture(9, 9), kind)
        for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SEEDS)
def test_data_files(tmp_path, name):
    labels = struct.pack(">2I", 2049, 3) + bytes(3)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(labels)
    arguments = (
        (tmp_path, "test")
        if name == "test_batch"
        else (tmp_path if "jpg" in name else tmp_path / name,)
    )

    def attempt(number, data):
        (tmp_path / name).write_bytes(data)
        os.utime(tmp_path / name, (number, number))
        assert len(jd.load(*arguments)[:]["image"])

    fuzz(SEEDS[name], attempt, 1700 if "tar" in name else 700, some_pass=name != "PNG.jpg")


def record_shard(kind, path):
    """The bytes of a shard, and how many of them at its start hold its records."""
    image = encode(picture(3, 3), "PNG")
    if kind.endswith("zip"):
        members = {"a/0.png": image, "b/0.png": image}
        return write_zip(path, members, 8 * (kind == "deflated.zip")).read_bytes(), None
    if kind == "tars.tar":
        return tar({"a.tar": tar({"0.png": image})}), 1700
    pytest.importorskip("tensorflow")
    records = imagenet_records([image] * 2)
    if kind in ("", "GZIP"):
        return write_tfrecord(path, records, kind).read_bytes(), None
    return write_array_record(path, records, f"group_size:1,{kind}").read_bytes(), 600


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", ["", "GZIP", "uncompressed", "zstd", "brotli", "stored.zip", "deflated.zip", "tars.tar"]
)
def test_shards(tmp_path, kind):
    path = tmp_path / f"shard{kind}"

    def attempt(_, data):
        path.write_bytes(data)
        assert len(jd.load(path)[:]["image"])

    clean, reach = record_shard(kind, path)
    fuzz(clean, attempt, reach, some_pass=kind not in ("", "GZIP"))


def test_manifests(tmp_path):
    fields = arrays(3) | {"caption": ["a", "", "bc"]}
    jd.save(jd.from_arrays(**fields), tmp_path)

    def attempt(_, data):
        (tmp_path / "jaxdata.json").write_bytes(data)
        for name, values in jd.load(tmp_path)[:].items():
            np.testing.assert_array_equal(values, fields[name])

    fuzz((tmp_path / "jaxdata.json").read_bytes(), attempt, some_pass=False)


def test_label_files(tmp_path):
    write(tmp_path / "val/a.jpg")

    def attempt(_, data):
        (tmp_path / "labels").write_bytes(data)
        assert jd.load(tmp_path / "val", labels=tmp_path / "labels")["label"].shape == (1,)

    fuzz(b"a.jpg 1\nb.jpg 0\n", attempt)


def fuzz_kernels(index, blob, pipeline, shape):
    """Changes a column's index and bytes under a pipeline. It has no checksums to stop them."""
    clean = index.tobytes() + blob.tobytes()

    def attempt(step, data):
        raw = np.frombuffer(data.ljust(len(clean))[: len(clean)], np.uint8)
        index.ravel()[:], blob[:] = raw[: index.nbytes].view(np.int64), raw[index.nbytes :]
        (values,) = (x for x in pipeline.batch_at(step).values() if x.ndim == len(shape))
        assert values.shape == shape

    fuzz(clean, attempt, 900)


@needs_tensorflow
def test_the_kernels_survive_damaged_tiles_and_records():
    record, jpeg, _ = encode_tiles(picture(40, 70), None, 90)
    blob, index = np.frombuffer(jpeg, np.uint8).copy(), np.array([record])
    column = Encoded("fuzzed", "image", Dense.of("", index), Dense.of("", blob))
    host = [jd.ops.random_resized_crop(8)]
    pipeline = jd.Pipeline(make_source("fuzzed", {"image": column}), batch_size=2, host=host)
    fuzz_kernels(index, blob, pipeline, (2, 8, 8, 3))


@needs_tensorflow
def test_the_kernels_survive_damaged_extents():
    blob, index = np.arange(48, dtype=np.uint8), np.array([[0, 1], [1, 0], [1, 5]])
    items = Dense.of("", blob.view(np.int32).reshape(6, 2))
    data = make_source("fuzzed", {"points": Ragged("fuzzed", "list", Dense.of("", index), items)})
    # A TensorFlow function makes `batch_at` run the graph, and so the C kernel.
    host = [
        jd.ops.pad_to("points", 5),
        jd.ops.tensorflow(lambda _, x: {"points": x["points"]}),
    ]
    fuzz_kernels(index, blob, jd.Pipeline(data, batch_size=3, host=host), (3, 5, 2))


def test_members_are_never_written_under_their_own_names(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.tar").write_bytes(
        tar(
            {
                f"{up}/0.{k}": v
                for up in ("..", tmp_path)
                for k, v in (("cls", b"1"), ("png", SHARD["0.png"]))
            }
        )
    )
    assert len(jd.load(tmp_path / "in/a.tar")) == 2
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.programs
def test_inputs_past_a_limit_are_refused_under_a_memory_cap(tmp_path):
    def header(size, kind=tarfile.REGTYPE):
        info = tarfile.TarInfo("0.png")
        info.size, info.type = size, kind
        return info.tobuf(tarfile.GNU_FORMAT)

    huge = {"descr": "|u1", "fortran_order": False, "shape": (2**30, 2**10, 2**10, 3)}
    npy = written(np.lib.format.write_array_header_1_0, huge)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("image.npy", "label.npy"):
            archive.writestr(name, npy)
            archive.getinfo(name).file_size = 2**60
    files = {
        "a.npy": npy,
        "member.tgz": gzip.compress(header(2**40)),
        "name.tgz": gzip.compress(header(2**32, tarfile.GNUTYPE_LONGNAME)),
        "nested.tgz": gzip.compress(header(0, tarfile.GNUTYPE_LONGNAME) * 5000),
        "images-idx3-ubyte": struct.pack(">4I", 2051, 2**32 - 1, 2**14, 2**14),
        "memo/train": b"\x80\x02K\x01r\xff\xff\xff\x7f.",
        "bytes/train": b"\x80\x04\x8e" + struct.pack("<Q", 2**40),
        "json/jaxdata.json": b"[" * 10**6,
    }
    (tmp_path / "labels-idx1-ubyte").write_bytes(struct.pack(">2IB", 2049, 1, 0))
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    program = """if True:
        import resource, sys, psutil, jaxdata as jd
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
        for path in sys.argv[1:]:
            try:
                jd.load(path)
            except jd.DataError as error:
                print(path in str(error) and "MemoryError" not in str(error))
    """
    paths = [tmp_path / name.partition("/")[0] for name in (*files, "a.npz")]
    assert python("-c", program, *paths, timeout=120).stdout.split() == ["True"] * len(paths)
