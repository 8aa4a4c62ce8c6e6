"""`jd.annotate` and `source.joined`. Each image spells its own number, which is the reference."""

import itertools
import pickle
import random
import re
import shutil

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_support import encode, picture
from servers import moto, no_pauses, s3, web  # noqa: F401
from support import ROOT, assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.errors import DataError
from jaxdata.results import annotating, identity, joining

# ruff: noqa: F811
pytestmark = needs_tensorflow
ROOMY = 64 << 20


def images(numbers, side=10):
    pixels = np.zeros((len(numbers), side * side * 3), np.uint8)
    pixels[:, :4] = np.asarray(numbers, "<u4").reshape(-1, 1).view(np.uint8)
    return pixels.reshape(-1, side, side, 3)


def numbers_of(pixels):
    pixels = np.asarray(pixels)
    return pixels.reshape(len(pixels), -1)[:, :4].copy().view("<i4")[:, 0]


def rows(numbers, **more):
    return jd.from_arrays(image=images(numbers), **more)


class Reader:
    """A function that reads the numbers, remembers them, and fails on the call after `calls`."""

    def __init__(self, calls=-1):
        self.seen, self.calls = [], calls

    def __call__(self, batch):
        if not self.calls:
            raise KeyError("on purpose")
        self.calls -= 1
        found = numbers_of(batch["image"])
        self.seen += found[np.asarray(batch["_mask"])].tolist()
        return {"number": found, "wide": np.repeat(found[:, None], 70, 1)}


def annotated(source, path, **options):
    """The numbers of the rows that a call computes, after checking what it returns."""
    assert_own(jd.annotate(source, reader := Reader(), path, batch_size=8, **options), len(source))
    return reader.seen


def assert_own(source, count=None):
    found = source[:]
    assert count in (None, len(source))
    assert found["number"].tolist() == numbers_of(found["image"]).tolist()
    assert found["wide"][:, -1].tolist() == found["number"].tolist()


def grow(path, part, numbers, side=10, **options):
    with jd.writer(path, part=part, **options) as out:
        out.append(image=images(numbers, side), prompt=[f"a {n}" for n in numbers])


def as_hosts(monkeypatch, count, call):
    """Makes the call as each of some hosts, which all see what was stored before any begins."""

    class WaitingError(Exception):
        pass

    def barrier(settings):
        if "progress" in settings:
            raise WaitingError
        told.append(settings)

    told, seen, opened = [], [], joining.Results.at
    for host in range(count):
        with monkeypatch.context() as patch:
            place = {"process_count": lambda: count, "process_index": lambda host=host: host}
            patch.setattr(annotating, "jax", type("jax", (), vars(jax) | place))
            patch.setattr(annotating, "require_agreement", barrier)
            patch.setattr(
                joining.Results, "at", lambda *x: (seen or seen.append(opened(*x)) or seen)[0]
            )
            with pytest.raises((WaitingError, KeyError)):
                call()
    assert all(settings == told[0] for settings in told)


@pytest.mark.parametrize("seed", range(6))
def test_every_row_is_annotated_once_through_growth_stops_and_host_counts(
    tmp_path, monkeypatch, seed
):
    draws, made, seen, side = random.Random(seed), 0, [], (4, 10)[seed % 2]
    monkeypatch.setattr(identity, "_ROWS_AT_ONCE", 16)
    monkeypatch.setattr(joining, "_MOST_RUNS", (2, 1000)[seed < 4])

    def call():
        try:
            jd.annotate(source, reader := Reader(draws.randrange(4)), tmp_path / "r", batch_size=16)
        finally:
            seen.extend(reader.seen)

    for _ in range(4):
        for part in draws.sample(range(5), 2):
            grow(tmp_path / "data", part, range(made, made := made + draws.randint(1, 40)), side)
        source = jd.load(tmp_path / "data")
        if draws.random() < 0.3:
            source = source.subset(draws.sample(range(made), made // 2 + 1))
        as_hosts(monkeypatch, draws.choice([1, 2, 4]), call)
        if seen:
            assert_own(jd.load(tmp_path / "data").joined(tmp_path / "r", partial=True), len(seen))
    seen += annotated(whole := jd.load(tmp_path / "data"), tmp_path / "r")
    assert sorted(seen) == list(range(made)) and annotated(whole, tmp_path / "r") == []
    some = [draws.choices(range(made), k=9) for _ in range(2)]
    both = jd.concat([whole.subset(some[0]), jd.load(tmp_path / "data").subset(some[1])])
    assert_own(joined := both.joined(tmp_path / "r"), 18)
    assert_same(pickle.loads(pickle.dumps(joined))[:], joined[:])


@pytest.mark.parametrize("kind", ["npz", "npy", "large npy"])
def test_files_may_come_between_others_and_be_streamed(tmp_path, web, monkeypatch, kind):
    def write(part, numbers):
        name = tmp_path / "data" / f"part-{part}.{kind[-3:]}"
        np.savez(name, image=images(numbers)) if kind == "npz" else np.save(name, images(numbers))
        return name

    (tmp_path / "data").mkdir()
    monkeypatch.setattr(identity, "HASHED_BYTES", 0 if kind == "large npy" else ROOMY)
    options = {"label_key": None} if kind == "npz" else {}
    files = [write(0, range(30)), write(2, range(30, 50))]
    assert annotated(jd.load(files, **options), tmp_path / "r") == list(range(50))
    files.insert(1, write(1, range(50, 60)))
    with pytest.raises(DataError, match="no results for 10 of the 60 rows.*row 30.*partial=True"):
        jd.load(files, **options).joined(tmp_path / "r")
    url = web.put_folder("data", tmp_path / "data")
    remote = jd.load([f"{url}/{x.name}" for x in files], cache_bytes=ROOMY, **options)
    assert annotated(remote, tmp_path / "r") == list(range(50, 60))
    assert annotated(jd.load(files, **options), tmp_path / "r") == []
    write(2, [30, *range(100, 119)])  # This part is generated again, and begins as it did.
    assert set(range(100, 119)) <= set(annotated(jd.load(files, **options), tmp_path / "r"))


@pytest.mark.parametrize("limits", [(0, 0), (0, ROOMY), (ROOMY, 0)])
@pytest.mark.parametrize("change", ["none", "cut", "insert", "fill"])
@pytest.mark.parametrize("first", [0, 230])
def test_a_large_array_that_changes_near_its_end_gives_no_row_anothers_result(
    tmp_path, monkeypatch, limits, change, first
):
    """The limit decides if the array counts as too large to read: when annotated, and later."""
    old = list(range(250))
    new = {
        "none": old,
        "cut": old[:240] + old[241:],
        "insert": [*old[:240], 999, *old[240:]],
        "fill": old[:240] + list(range(900, 910)),
    }[change]
    for name, numbers in (("old.npy", old), ("new.npy", new)):
        np.save(tmp_path / name, images(numbers))
    monkeypatch.setattr(identity, "HASHED_BYTES", limits[0])
    source = jd.load(tmp_path / "old.npy").subset([*range(first, 249), *[0] * bool(first)])
    joining.save_results(source, Reader()(source[:] | {"_mask": False}), tmp_path / "r", "")
    monkeypatch.setattr(identity, "HASHED_BYTES", limits[1])
    found = jd.load(tmp_path / "new.npy").joined(tmp_path / "r", partial=True)
    assert_own(found, len(source) if change == "none" else None)


def test_streamed_parquet_follows_new_and_replaced_shards(tmp_path, web):
    def write(shard, numbers):
        files = [encode(image, "PNG") for image in images(numbers, 130)]
        table = pa.table({"image": files, "label": [0] * len(files)})
        pq.write_table(table, tmp_path / "data" / f"train-{shard}.parquet", row_group_size=50)

    def computed():
        url = web.put_folder(f"data{next(copies)}", tmp_path / "data")
        files, reader = sorted((tmp_path / "data").iterdir()), Reader()
        source = jd.load([f"{url}/{x.name}" for x in files], cache_bytes=ROOMY)
        found = jd.annotate(source, reader, tmp_path / "r", batch_size=64, host=[ops.resize(130)])
        for joined in (found, local := jd.load(files).joined(tmp_path / "r", partial=True)):
            assert joined["number"].tolist() == numbers_of(np.stack(joined["image"])).tolist()
        return reader.seen, len(local)

    copies = itertools.count()
    (tmp_path / "data").mkdir()
    for shard, numbers in ((0, range(130)), (2, range(130, 140)), (4, range(140, 150))):
        write(shard, numbers)
    assert computed() == (list(range(150)), 150)
    write(5, range(150, 170))
    assert computed() == (list(range(150, 170)), 170)
    write(2, range(70_000, 70_010))  # No row of this shard is among those that a join reads.
    assert computed()[0] == list(range(70_000, 70_010))
    write(3, range(200, 203))
    assert computed()[0] == [*range(200, 203), *range(140, 170)]


def test_copies_that_a_folder_gains_do_not_get_the_verdict_on_their_originals(tmp_path):
    files = [tmp_path / f"{n}.jpg" for n in range(6)]
    for n, file in enumerate(files):
        file.write_bytes(encode(picture(140, 150, n % 4)))
    joining.save_results(jd.from_files(files[:4]), {"keep": np.ones(4, bool)}, tmp_path / "r", "")
    assert len(jd.from_files(files).joined(tmp_path / "r", partial=True)) == 4


def test_results_of_any_dtype_may_come_in_one_buffer(tmp_path):
    def function(batch):
        found[:] = numbers_of(batch["image"])
        result.update(number=found, even=found % 2 == 0, text=np.array([str(n) for n in found]))
        result.update(half=jax.numpy.array(found, "bfloat16"), raw=[b"%d\0" % n for n in found])
        return result

    found, result = np.zeros(8, np.int64), {}
    for count in (20, 30):
        stored = jd.annotate(rows(range(count)), function, tmp_path, batch_size=8)[:]
    assert stored["number"].tolist() == stored["half"].tolist() == list(range(30))
    assert stored["half"].dtype == "bfloat16" and stored["even"].tolist() == [True, False] * 15
    assert stored["text"].tolist() == [str(n) for n in range(30)]
    assert stored["raw"].tolist() == [b"%d\0" % n for n in range(30)]


@pytest.mark.parametrize("kind", ["checksums", "marks"])
def test_results_of_version_1_are_found_and_continued(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(identity, "HASHED_BYTES", ROOMY * (kind == "checksums"))
    shutil.copytree(ROOT / "tests/stored/results-v1" / kind, tmp_path / "r")
    source = jd.concat([rows(range(20, 23)), rows(range(12))])
    assert annotated(source, tmp_path / "r", host=[ops.center_crop(10)]) == [20, 21, 22]


def test_data_and_results_in_a_bucket(s3, tmp_path):
    data, results, options = f"{s3.url}/data", f"{s3.url}/r", {"storage_options": s3.options}
    for first in (0, 20):
        grow(data, 0, range(first, first + 10), **options)
        grow(data, 1, range(first + 10, first + 20), **options)
        source = jd.load(data, cache_bytes=ROOMY, **options)
        assert annotated(source, results, **options) == list(range(first, first + 20))
    joined = jd.load(data, **options).joined(results, cache_bytes=ROOMY, **options)
    assert_own(again := pickle.loads(pickle.dumps(joined)), 40)
    assert_own(jd.Pipeline(again.select("image", "number", "wide"), batch_size=8).data)
    with jd.Pipeline(again, batch_size=8).as_numpy() as stream:
        batch = next(stream)
    assert batch["wide"][:, 0].tolist() == numbers_of(batch["image"]).tolist()


def test_a_folder_that_gains_images_keeps_the_results_of_the_others(tmp_path):
    def add(folder, seeds):
        (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
        for n in seeds:
            (tmp_path / "data" / folder / f"{n:02}.jpg").write_bytes(encode(picture(140, 150, n)))

    def mean(batch):
        counts.append(int(batch["_mask"].sum()))
        return {"mean": batch["image"].mean(axis=(1, 2))}

    counts, host = [], [ops.resize(8)]
    for more in ({"b": range(4), "c": range(4, 8)}, {"a": [8, 9], "b": [10]}):
        for folder, seeds in more.items():
            add(folder, seeds)
        source = jd.annotate(
            jd.load(tmp_path / "data"), mean, tmp_path / "r", batch_size=12, host=host
        )
    batch = jd.Pipeline(source, batch_size=11, host=host).batch_at(0)
    np.testing.assert_allclose(batch["mean"], batch["image"].mean(axis=(1, 2)), rtol=1e-5)
    assert counts == [8, 3]


def test_the_function_gets_device_batches_with_the_rows_own_numbers(tmp_path):
    def function(batch):
        assert batch.keys() == {"image", "label", "_index", "_source", "_mask", "_key"}
        assert isinstance(batch["image"], jax.Array) and batch["image"].shape == (8, 6, 6, 3)
        assert batch["image"].dtype == np.float32
        words = [f"row {n}" for n in batch["_index"].tolist()]
        return batch | {
            "image": np.zeros((8, 2, 2, 1), "u1"),
            "label": batch["_index"] % 3,
            "txt": words,
        }

    source = rows(range(20), label=[0] * 20, txt=["a"] * 20).weighted(np.arange(20))
    ways = {"batch_size": 8, "host": [ops.center_crop(6)], "device": [ops.to_float()]}
    for part in (source.subset(slice(1)), source):
        found = jd.annotate(part, function, tmp_path, **ways)
    assert found["txt"].tolist() == [f"row {n}" for n in range(20)]
    assert found["label"].tolist() == [n % 3 for n in range(20)]
    assert 0 not in jd.Pipeline(found, batch_size=400).batch_at(0)["_index"]


def test_pseudo_labels_keep_the_class_names_and_a_run_goes_on_as_the_data_grows(tmp_path):
    def latest():
        source = jd.load(tmp_path / "data", class_names=["a", "b"]).select("image")
        label = jax.jit(lambda batch: {"label": batch["image"][:, 0, 0, 0] % 2})
        return jd.annotate(source, label, tmp_path / "r", batch_size=8)

    for part in range(2):
        grow(tmp_path / "data", part, range(10 * part, 10 * part + 10))
    state = jd.Pipeline(latest(), batch_size=4).state_at(2)
    grow(tmp_path / "data", 0, range(20, 25))
    batch = jd.Pipeline(grown := latest(), batch_size=12).continued(state).batch_at(2)
    assert grown.class_names == ("a", "b") and numbers_of(batch["image"]).max() < 20
    assert batch["label"].tolist() == (numbers_of(batch["image"]) % 2).tolist()


def test_other_data_other_ops_and_other_folders_are_refused(tmp_path):
    annotated(source := rows(range(20)), tmp_path / "r")
    jd.save(source, tmp_path / "saved")
    before = sorted(tmp_path.rglob("*"))
    for call, said in [
        (lambda: rows(range(20, 40)).joined(tmp_path / "r", partial=True), "for other data"),
        (lambda: annotated(rows(range(20, 40)), tmp_path / "r"), "for other data"),
        (lambda: annotated(source, tmp_path / "r", host=[ops.flip()]), r"other ops than \[flip"),
        (lambda: annotated(source, tmp_path / "saved"), "other data than results"),
        (lambda: source.joined(tmp_path / "saved"), "other data than results"),
        (lambda: source.joined(tmp_path / "nothing"), "does not exist"),
        (lambda: rows([*range(7), 99, *range(8, 20)]).joined(tmp_path / "r"), "1 of.*row 7"),
    ]:
        with pytest.raises(DataError, match=said):
            call()
    assert sorted(tmp_path.rglob("*")) == before
    assert_own(jd.load(tmp_path / "saved").joined(tmp_path / "r"), 20)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (lambda good: {}["key"], "batch from row 16"),
        (
            lambda good: good | {"number": good["number"][:5]},
            r"'number' with the shape \[5\].*8 rows",
        ),
        (lambda good: good | {"number": 1.0}, r"'number' with the shape \[\]"),
        (lambda good: good | {"wide": good["wide"][:, :3]}, r"int32 \[3\].*int32 \[70\]"),
        (lambda good: {"number": good["number"]}, "wide"),
        (lambda good: good | {"wide": [[0] * n for n in range(8)]}, "'wide' with rows of several"),
        (lambda good: good["number"], "returned ndarray. Return a dict"),
    ],
)
def test_a_function_that_goes_wrong_is_named_and_loses_nothing(tmp_path, wrong, said):
    def function(batch):
        return (wrong if batch["_index"][0] >= 16 else dict)(Reader()(batch))

    for _ in range(2):  # The second call compares with what is stored.
        with pytest.raises((DataError, KeyError)) as caught:
            jd.annotate(rows(range(40)), function, tmp_path, batch_size=8)
        assert re.search(
            said, " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
        )
    assert annotated(rows(range(40)), tmp_path) == list(range(16, 40))


def test_damaged_rows_that_the_load_skips_are_left_out(tmp_path):
    for n in range(4):
        data = encode(picture(140, 150, n))
        (tmp_path / f"{n}.jpg").write_bytes(data[: len(data) // 2] if n == 2 else data)
    source = jd.from_files(sorted(tmp_path.glob("*.jpg")), check="headers", skip_damaged=True)
    for _ in range(2):
        found = jd.annotate(
            source,
            lambda x: {"row": x["_index"]},
            tmp_path / "r",
            batch_size=4,
            host=[ops.resize(4)],
        )
        assert found["row"].tolist() == [0, 1, 3]


def test_the_writer_takes_a_pipelines_batches_without_their_padding(tmp_path):
    once = jd.Pipeline(source := rows(range(11)), batch_size=8, shuffle=False, epochs=1)
    with jd.writer(tmp_path) as out:
        for batch in (*once.as_numpy((2, 4)), *once.for_jit()):
            out.append(**batch)
    assert_same(jd.load(tmp_path)[:], jd.concat([source, source])[:])
