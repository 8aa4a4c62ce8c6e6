"""Data gives the same batches wherever it lies, and only what is read of it is fetched."""

import ast
import contextlib
import io
import json
import pickle
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shard_support import (
    imagenet_records,
    noise,
    write_array_record,
    write_samples,
    write_tfrecord,
    write_zip,
)
from streaming_support import ROOMY, assert_same_batches, disk_use, photos
from support import ROOT, arrays, assert_same, needs_tensorflow
from tfds_support import build_tfds

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli.main import main
from jaxdata.data.source import table_of
from jaxdata.formats.protocol import Format
from jaxdata.store import manifest
from jaxdata.writing.packing import pack

FILES = [noise(130, 130 + n, n) for n in range(6)]
ARRAYS = arrays(6, (32, 32, 3))


def table(files=FILES):
    images = [{"bytes": file, "path": f"{n}.jpg"} for n, file in enumerate(files)]
    return pa.table({"image": images, "label": [n % 10 for n in range(len(files))]})


def write_arrow(path):
    with pa.ipc.new_stream(path, table().schema) as out:
        out.write_table(table())


def write_flushes(path):
    with jd.writer(path) as out:
        for rows in (slice(4), slice(4, None)):
            out.append(**{name: values[rows] for name, values in ARRAYS.items()})
            out.flush()


def write_safetensors(path):
    image, label = ARRAYS["image"], ARRAYS["label"].astype("<i4")
    header = {
        "label": {"dtype": "I32", "shape": [6], "data_offsets": [0, 24]},
        "image": {"dtype": "U8", "shape": image.shape, "data_offsets": [24, 24 + image.nbytes]},
    }
    text = json.dumps(header).ljust(256).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + label.tobytes() + image.tobytes())


def write_tfds(path):
    rows = [{"image": io.BytesIO(file), "label": n} for n, file in enumerate(FILES)]
    build_tfds(path.parents[1], "tiny", {"train": rows}, (None, None, 3), "tfrecord", "jpeg")


WRITERS = {
    "save": lambda path: jd.save(jd.from_arrays(**ARRAYS), path),
    "pack": lambda path: pack(photos(path.parents[1] / "x", 6), path, max_side=None, quality=None),
    "flushed": write_flushes,
    "a.tar": lambda path: write_samples(path, FILES),
    "a.zip": lambda path: write_zip(path, {f"{n}/a.jpg": x for n, x in enumerate(FILES)}),
    "a.tfrecord": lambda path: write_tfrecord(path, imagenet_records(FILES)),
    "a.array_record": lambda path: write_array_record(path, imagenet_records(FILES)),
    "tiny/3.0.2": write_tfds,
    "images.npy": lambda path: np.save(path, ARRAYS["image"]),
    "a.npz": lambda path: np.savez(path, **ARRAYS),
    "a.safetensors": write_safetensors,
    "a.parquet": lambda path: pq.write_table(table(), path, row_group_size=4),
    "a.arrow": write_arrow,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@needs_tensorflow
@pytest.mark.usefixtures("offline_tfds")
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_equal_batches_from_a_folder_the_web_and_s3(web, s3, folder, name):
    def batches(source):
        pipeline = jd.Pipeline(source, batch_size=3, seed=1, host=[ops.resize((24, 24))])
        return [pipeline.batch_at(step) for step in range(2)]

    WRITERS[name](folder / name)
    labels = {"labels": ARRAYS["label"]} if name.endswith(".npy") else {}
    local = jd.load(folder / name, **labels)
    expected = batches(local)
    assert sorted(np.concatenate([batch["_index"] for batch in expected])) == list(range(6))
    s3.put_folder("data", folder)
    places = {web.put_folder("data", folder): {}, f"{s3.url}/data": s3.options}
    for url, options in places.items():
        for cache_bytes in (ROOMY, None):
            source = jd.load(
                f"{url}/{name}", storage_options=options, cache_bytes=cache_bytes, **labels
            )
            columns = table_of(source).views["image"].parts
            assert not cache_bytes or all(column.fetched for column in columns)
            assert source.class_names == local.class_names and url in repr(source)
            assert_same_batches(batches(source), expected)


def test_no_format_can_tell_where_its_files_lie():
    """A format would need one of these names to tell. Only what turns a spec into nodes may."""
    modules = {"remote", "clients", "sites", "copies", "objects", "web", "buckets", "s3", "gcs"}
    errors = {"UnreachableError", "ChangedError"}
    names = {"RemoteNode", "RemoteObject", "RemoteTree", "LocalFile", "cache_bytes", "client"}

    def ways_to_tell(code):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxdata.io"):
                if taken := {alias.name for alias in node.names} - errors:
                    yield from {*node.module.split("."), *taken} & (modules | names)
            elif isinstance(node, ast.Attribute) and node.attr in names:
                yield node.attr

    before = ("loading.py", "hub.py", "paths.py")
    files = {*ROOT.glob("jaxdata/formats/**/*.py")} - {ROOT / "jaxdata/formats" / x for x in before}
    found = {file.name: ways for file in files if (ways := list(ways_to_tell(file.read_text())))}
    assert len(files) > 20 and found == {}
    planted = "from jaxdata.io import remote\nx.tree.cache_bytes\nisinstance(x, y.LocalFile)"
    assert sorted(ways_to_tell(planted)) == ["LocalFile", "cache_bytes", "remote"]


def test_no_module_passes_values_through_a_context_variable():
    assert [x.name for x in ROOT.glob("jaxdata/**/*.py") if "contextvars" in x.read_text()] == []


@pytest.mark.parametrize("cache_bytes", [None, 1 << 20])
def test_tables_beside_shards_are_not_fetched(s3, folder, cache_dir, cache_bytes):
    write_samples(folder / "0.tar", FILES)
    (folder / "notes.csv").write_bytes(b"key,url\n" + b"1,a\n" * 500_000)
    s3.put_folder("data", folder)
    assert len(jd.load(f"{s3.url}/data", storage_options=s3.options, cache_bytes=cache_bytes)) == 6
    assert s3.fetched() == ["data/0.tar"] and disk_use(cache_dir) < 1 << 20


def test_loose_images_are_downloaded_only_if_they_fit_in_the_limit(s3, cache_dir):
    for number, file in enumerate(FILES):
        s3.put(f"pets/{'cat' if number < 3 else 'dog'}/{number}.jpg", file)
    url, size = f"{s3.url}/pets", sum(map(len, FILES))
    with pytest.raises(jd.DataError, match="cache_bytes=.*`jaxdata pack`"):
        jd.load(url, storage_options=s3.options, cache_bytes=size // 2)
    assert disk_use(cache_dir) < size // 2
    source = jd.load(url, storage_options=s3.options, cache_bytes=size + 20_000)
    assert source["label"].tolist() == [0, 0, 0, 1, 1, 1] and len(source[:]["image"]) == 6
    assert size < disk_use(cache_dir) <= size + 20_000


def test_shards_and_their_shared_index_serve_offline(s3, moto, folder, monkeypatch):
    for number in range(2):
        write_samples(folder / f"{number}.tar", FILES[3 * number : 3 * number + 3], 3 * number)
    main(["index", str(folder)])
    s3.put_folder("data", folder)
    specs = (f"{s3.url}/data", f"{s3.url}/data/*.tar", f"{s3.url}/data/{{0..1}}.tar")
    for spec in specs:
        jd.load(spec, storage_options=s3.options)
    monkeypatch.setenv("JAXDATA_OFFLINE", "1")
    moto.hook = lambda method, key: asked.append(key)
    asked = []
    for spec in specs:
        assert jd.load(spec, storage_options=s3.options)["label"].tolist() == list(range(6))
    assert asked == []


def test_parquet_that_nearly_fills_the_limit_stays_within_it(web, folder, cache_dir):
    pq.write_table(table([noise(130, 130, n) for n in range(40)]), folder / "a.parquet")
    limit = disk_use(folder) * 25 // 21
    source = jd.load(web.put_folder("data", folder) + "/a.parquet", cache_bytes=limit)
    assert len(source[:]["image"]) == 40 and disk_use(cache_dir) <= limit


@pytest.mark.parametrize("cache_bytes", [None, ROOMY])
def test_a_pickle_of_a_writers_data_keeps_its_rows_after_another_flush(s3, cache_bytes):
    url, options = f"{s3.url}/made", {"storage_options": s3.options}
    with jd.writer(url, part=1, **options) as out:
        out.append(**ARRAYS)
        out.flush()
        pickled = pickle.dumps(jd.load(url, cache_bytes=cache_bytes, **options))
        out.append(**arrays(3, (32, 32, 3), 1))
    with jd.writer(url, part=0, **options) as out:
        out.append(**arrays(2, (32, 32, 3), 2))
    assert len(jd.load(url, cache_bytes=cache_bytes, **options)) == 11
    again = pickle.loads(pickled)
    assert_same(again[:], ARRAYS)
    assert_same(pickle.loads(pickle.dumps(again))[:], ARRAYS)
    written = s3.keys()
    for key in written:
        s3.client.delete_object(Bucket=s3.name, Key=key)
    with jd.writer(url, part=1, **options) as out:
        out.append(**arrays(6, (32, 32, 3), 3))
    with pytest.raises(jd.DataError, match="changed since this source was pickled"):
        pickle.loads(pickled)


@pytest.mark.parametrize("cache_bytes", [None, ROOMY])
def test_a_pickle_notices_that_the_labels_beside_its_file_have_changed(web, cache_bytes):
    def labels(*values):
        return b"\0\0\x08\x01\0\0\0\x02" + bytes(values)

    header = b"\0\0\x08\x03" + np.array([2, 4, 4], ">u4").tobytes()
    web.files = {"/a-images-idx3-ubyte": header + bytes(32), "/a-labels-idx1-ubyte": labels(0, 1)}
    pickled = pickle.dumps(jd.load(f"{web.url}/a-images-idx3-ubyte", cache_bytes=cache_bytes))
    assert pickle.loads(pickled)["label"].tolist() == [0, 1]
    web.files["/a-labels-idx1-ubyte"] = labels(1, 0)
    with pytest.raises(jd.DataError, match="changed since this source was pickled"):
        pickle.loads(pickled)


@pytest.mark.parametrize("cache_bytes", [None, ROOMY])
@pytest.mark.parametrize("name", ["save", "a.npz"])
def test_a_copy_with_a_flipped_byte_is_fetched_again(web, folder, name, cache_bytes):
    def flip_once(handler):
        is_first = [path for path, _ in web.gets].count(handler.path) == 1
        is_row = cache_bytes and len(web.files.get(handler.path, b"")) > 5000
        return flip if is_first and not is_row else 200

    def flip(handler, body):
        handler.wfile.write(body[:20] + bytes([body[20] ^ 1]) + body[21:])

    WRITERS[name](folder / name)
    # The tag of this server is an MD5. A store needs none, since it has checksums of its own.
    web.rule, web.extra = flip_once, {"ETag": '"1"'} if name == "save" else {}
    url = f"{web.put_folder('data', folder)}/{name}"
    assert_same(jd.load(url, cache_bytes=cache_bytes)[:], ARRAYS)


@pytest.mark.parametrize("cache_bytes", [None, ROOMY])
def test_an_outage_that_a_format_takes_for_a_missing_file_ends_the_load(web, cache_bytes):
    def load(node):
        with contextlib.suppress(OSError):
            node.with_name("more.txt").read_bytes()
        return jd.from_arrays(label=np.arange(2))

    web.files = {"/a.txt": b"a", "/more.txt": b"b"}
    web.rule = lambda handler: 502 if handler.path == "/more.txt" else 200
    careless = Format("careless", lambda node: True, load)
    with (
        mock.patch("jaxdata.formats.registry._built_in", lambda: [careless]),
        pytest.raises(jd.DataError, match="more.txt cannot be read.*502"),
    ):
        jd.load(f"{web.url}/a.txt", cache_bytes=cache_bytes)


def test_a_manifest_says_which_arrays_stay_on_the_server(web, folder):
    jd.save(jd.from_arrays(**ARRAYS, text=["a" * 300] * 6, word=["a"] * 6), folder / "save")
    document = json.loads((folder / "save" / manifest.MANIFEST).read_bytes())
    assert document["meta"]["streamed"] == {"image": 3072, "_items/text": 300, "_items/word": 1}
    earlier = jd.load(web.put_folder("old", ROOT / "tests/stored/source-v1"), cache_bytes=ROOMY)
    assert_same(earlier[:], jd.load(ROOT / "tests/stored/source-v1")[:])


def test_a_server_that_answers_any_path_is_not_believed_about_other_files(web, folder):
    class Anything(dict):
        def get(self, path, default=None):
            return super().get(path, b"<html>Welcome</html>")

    np.savez(folder / "a.npz", **ARRAYS)
    web.files = Anything({"/data": (folder / "a.npz").read_bytes()})
    assert_same(jd.load(f"{web.url}/data")[:], ARRAYS)


@pytest.mark.parametrize("cache_bytes", [None, ROOMY])
def test_a_users_format_gets_a_real_path(s3, monkeypatch, cache_bytes):
    def load(path):
        assert path.is_dir() and sorted(x.name for x in path.iterdir()) == ["a.words", "b.words"]
        return jd.from_arrays(word=[x.read_text() for x in sorted(path.iterdir())])

    monkeypatch.setattr("jaxdata.formats.registry._registered", {})
    jd.register_format("words", lambda path: (path / "a.words").is_file(), load)
    s3.put("set/a.words", b"one")
    s3.put("set/b.words", b"two" * 10_000)
    source = jd.load(f"{s3.url}/set", storage_options=s3.options, cache_bytes=cache_bytes)
    assert source["word"].tolist() == ["one", "two" * 10_000]
