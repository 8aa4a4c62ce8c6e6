"""A state stands for every row of its data, wherever and however those rows are stored."""

import shutil

import numpy as np
import pytest
from image_support import encode
from servers import no_pauses, web  # noqa: F401  (They are fixtures.)
from shard_support import write_samples
from support import arrays, python

import jaxdata as jd
from jaxdata import ops
from jaxdata.data import fingerprints
from jaxdata.writing.packing import pack

ROWS, SHAPE = 300, (10, 10, 3)
# Row 6 of 300 is none of the 256 evenly spaced ones.
UNSAMPLED = 6


@pytest.fixture
def large(monkeypatch):
    """Has any data count as too large to be read for a fingerprint."""
    for name in ("HASHED_BYTES", "_REREAD_BYTES"):
        monkeypatch.setattr(fingerprints, name, 0)


def fields(rows=ROWS, changed=None):
    made = {name: values[:rows] for name, values in arrays(ROWS + 50, SHAPE).items()}
    if changed:
        made[changed][UNSAMPLED : UNSAMPLED + 1].reshape(-1)[-1] ^= 1
    return made


def pngs(data):
    """Every other image is narrower, so that they stay encoded."""
    return [encode(image[:, n % 2 :], "PNG") for n, image in enumerate(data["image"])]


def memory(path, data):
    return jd.from_arrays(**data)


def save(path, data):
    jd.save(jd.from_arrays(**data), path)
    return jd.load(path)


def parts(path, data):
    for part, rows in (("a", slice(100)), ("b", slice(100, None))):
        with jd.writer(path, part=part) as out:
            out.append(**{name: values[rows] for name, values in data.items()})
    return jd.load(path)


def npz(path, data, write=np.savez):
    path.mkdir(exist_ok=True)
    write(path / "a.npz", image=data["image"], label=data["label"].astype(np.int64))
    return jd.load(path / "a.npz")


def compressed(path, data):
    return npz(path, data, np.savez_compressed)


def npz_parts(path, data):
    path.mkdir()
    for number, rows in enumerate((slice(100), slice(100, None))):
        np.savez(path / f"part-{number}.npz", **{k: values[rows] for k, values in data.items()})
    return jd.load(path / "part-*.npz")


def npy(path, data):
    path.mkdir()
    np.save(path / "images.npy", data["image"])
    np.save(path / "labels.npy", data["label"])
    return jd.load(path / "images.npy", labels=path / "labels.npy")


def folder(path, data, files=pngs):
    path.mkdir()
    for number, file in enumerate(files(data)):
        (path / f"{number:03}.png").write_bytes(file)
    return jd.load(path, labels=data["label"])


def small_images(path, data):
    return folder(path, data, lambda data: [encode(image, "PNG") for image in data["image"]])


def packed(path, data):
    pack(folder(path.with_name(f"{path.name} files"), data), path, max_side=None, quality=None)
    return jd.load(path)


def shards(path, data):
    path.mkdir()
    write_samples(path / "a.tar", pngs(data), cls=[b"%d" % x for x in data["label"]])
    return jd.load(path / "a.tar")


def pipeline(source):
    is_encoded = "image" in source.spec and None in source.spec["image"].shape
    return jd.Pipeline(source, batch_size=4, host=[ops.resize(4)] * is_encoded)


def assert_resumes(state, source):
    assert pipeline(source).state_at(state)["step"] == state["step"]
    assert pipeline(source).continued(state).state_at(0)["step"] == state["step"]


def assert_refused(state, source):
    with pytest.raises(ValueError, match=r"data was.*start=state\['step'\]"):
        pipeline(source).state_at(state)
    with pytest.raises(jd.DataError, match="does not hold"):
        pipeline(source).continued(state)
    assert pipeline(source).state_at(state["step"])["step"] == state["step"]


CHECKSUMMED = [save, parts, npz, npz_parts, compressed, folder, small_images, packed, shards]


@pytest.mark.parametrize("write", CHECKSUMMED)
def test_one_changed_value_is_refused_at_any_size_and_a_copy_resumes(tmp_path, write, large):
    first, copy = (write(tmp_path / name, fields()) for name in ("first", "copy"))
    others = [write(tmp_path / name, fields(changed=name)) for name in ("image", "label")]
    for rows in (None, np.arange(ROWS)[::-1]):
        views = [x if rows is None else x.subset(rows) for x in (first, copy, *others)]
        state = pipeline(views[0]).state_at(5)
        assert_resumes(state, views[1])
        assert_refused(state, views[2])
        assert_refused(state, views[3])


@pytest.mark.parametrize("write", [memory, npy])
@pytest.mark.parametrize("changed", ["image", "label"])
def test_modest_arrays_without_checksums_count_whole(tmp_path, write, changed):
    state = pipeline(write(tmp_path / "a", fields())).state_at(5)
    assert_refused(state, write(tmp_path / "b", fields(changed=changed)))


def test_of_huge_arrays_all_labels_a_sample_and_the_choice_of_rows_count(large):
    labels, order = np.zeros(200_000, np.int32), np.arange(ROWS)[::-1].copy()
    state = pipeline(jd.from_arrays(label=labels.copy())).state_at(5)
    labels[1] = 1
    assert_refused(state, jd.from_arrays(label=labels))
    images = fields()["image"]
    state = pipeline(jd.from_arrays(image=images).subset(order)).state_at(5)
    assert_refused(state, jd.from_arrays(image=images ^ np.uint8(1)).subset(order))
    order[UNSAMPLED] = 0
    assert_refused(state, jd.from_arrays(image=images).subset(order))


def test_a_pixel_that_was_edited_within_a_small_npz_is_refused(tmp_path):
    state = pipeline(npz(tmp_path, fields())).state_at(5)
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[20_000] ^= 1
    (tmp_path / "b.npz").write_bytes(data)
    assert_refused(state, jd.load(tmp_path / "b.npz"))


@pytest.mark.parametrize("write", [memory, save])
@pytest.mark.parametrize("kind", [str, lambda n: [n] * (n % 3 + 1), lambda n: ["a", str(n)]])
def test_one_changed_row_of_text_or_lists_is_refused(tmp_path, write, kind):
    values = list(map(kind, range(ROWS)))
    state = pipeline(save(tmp_path / "a", {"value": values})).state_at(5)
    assert_resumes(state, write(tmp_path / "b", {"value": values}))
    values[UNSAMPLED] = kind(9)
    assert_refused(state, write(tmp_path / "c", {"value": values}))


@pytest.mark.parametrize("is_large", [False, True])
def test_the_same_rows_resume_however_they_are_stored(tmp_path, is_large, request):
    if is_large:
        request.getfixturevalue("large")
    sources = [
        write(tmp_path / write.__name__, fields()) for write in (memory, save, parts, npz, npy)
    ]
    for view in (lambda x: x, lambda x: x.subset(np.arange(ROWS)[::-2])):
        for one in sources:
            state = pipeline(view(one)).state_at(5)
            for other in sources:
                assert pipeline(view(other)).state_at(state)["step"] == 5


@pytest.mark.parametrize("write", [save, npz, npy])
def test_states_pass_between_a_local_and_a_streamed_copy(tmp_path, web, write):  # noqa: F811
    def streamed(name):
        if write not in (npz, npy):
            return jd.load(web.put_folder(name, tmp_path / name), cache_bytes=1 << 20)
        web.files |= {f"/{name}/{x.name}": x.read_bytes() for x in (tmp_path / name).iterdir()}
        options = {} if write is npz else {"labels": f"{web.url}/{name}/labels.npy"}
        file = "a.npz" if write is npz else "images.npy"
        return jd.load(f"{web.url}/{name}/{file}", cache_bytes=1 << 20, **options)

    local = write(tmp_path / "a", fields())
    write(tmp_path / "b", fields(changed="image"))
    for view in (lambda x: x, lambda x: x.subset(np.arange(ROWS)[::-1])):
        state = pipeline(view(local)).state_at(5)
        assert_resumes(state, view(streamed("a")))
        assert_resumes(pipeline(view(streamed("a"))).state_at(5), view(local))
        assert_refused(state, view(streamed("b")))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("write", [save, parts, npz, small_images, shards])
def test_data_that_was_written_again_with_more_rows_continues(tmp_path, write, is_large, request):
    if is_large:
        request.getfixturevalue("large")
    state = pipeline(write(tmp_path / "a", fields())).state_at(5)
    grown = pipeline(write(tmp_path / "b", fields(ROWS + 50))).continued(state)
    assert grown.state_at(0)["sources"][0]["epoch_rows"] == ROWS
    with pytest.raises(jd.DataError, match="does not hold"):
        pipeline(write(tmp_path / "c", fields(ROWS + 50, "image"))).continued(state)


def test_each_kind_of_column_in_a_concat_keeps_its_own_check(tmp_path, large):
    def joined(name, changed=None):
        both = enumerate((save, npz))
        made = [
            w(tmp_path / f"{name}{n}", fields(changed="image" * (n == changed))) for n, w in both
        ]
        return jd.concat([*made, jd.from_arrays(**fields(9))])

    state = pipeline(joined("a")).state_at(5)
    assert_resumes(state, joined("b"))
    assert_refused(state, joined("c", changed=0))
    assert_refused(state, joined("d", changed=1))


def test_a_part_that_was_generated_again_does_not_continue(tmp_path):
    state = pipeline(parts(tmp_path, fields())).state_at(5)
    for changed in (None, "image"):
        shutil.rmtree(tmp_path / "jaxdata.parts/a")
        with jd.writer(tmp_path, part="a") as out:
            out.append(**fields(100, changed))
        (assert_refused if changed else assert_resumes)(state, jd.load(tmp_path))


def test_a_part_that_has_lost_its_manifest_is_an_error(tmp_path):
    parts(tmp_path, fields())
    (tmp_path / "jaxdata.parts/b/jaxdata.json").unlink()
    with pytest.raises(jd.DataError, match=r"b/jaxdata.json is damaged \(the file is missing"):
        jd.load(tmp_path)


_HUGE = """
import os, resource, sys
from pathlib import Path
import numpy as np
from zlib_ng import zlib_ng
import jaxdata as jd
from jaxdata.store import manifest

folder, ROWS = Path(sys.argv[1]), 300_000_000

def add(part, count, label):
    with jd.writer(folder / "data", part=part) as out:
        out.append(image=np.zeros((count, 2, 2, 1), np.uint8), label=np.full(count, label))

# One row of zeros is stretched to 300M, in files that take no room.
add("b", 1, 0)
path = folder / "data/jaxdata.parts/b/jaxdata.json"
stretched = manifest.read(path)
for entry in stretched.arrays.values():
    entry.shape[0] = ROWS
    entry.crc32 = zlib_ng.crc32_combine(2**32 - 1, 2**32 - 1, entry.nbytes)
    os.truncate(path.with_name(entry.file), entry.nbytes)
manifest.write(path, stretched)
np.lib.format.open_memmap(folder / "a.npy", "w+", np.uint8, (ROWS, 2, 2, 1))

def pipeline(source):
    return jd.Pipeline(source, batch_size=8, shuffle=False)

# 250 MB more is less than a byte for each row.
pipeline(jd.from_arrays(label=[1])).batch_at(0)
(used,) = (int(x.split()[1]) << 10 for x in open("/proc/self/status") if x.startswith("VmData"))
resource.setrlimit(resource.RLIMIT_DATA, (used + (250 << 20),) * 2)

last = ROWS // 8 - 1
state = pipeline(jd.load(folder / "data")).state_at(last)
add("b", 97, 2)
add("a", 2, 1)
grown = pipeline(jd.load(folder / "data"))
again = grown.continued(grown.continued(state).state_at(last))
print(again.batch_at(last)["_index"][-1], again.batch_at(last + 1)["label"][:3])

bare = jd.load(folder / "a.npy")
more = jd.concat([bare, jd.from_arrays(image=np.ones((99, 2, 2, 1), np.uint8))])
print(pipeline(more).continued(pipeline(bare).state_at(last)).batch_at(last + 1)["_index"][0])
"""


@pytest.mark.programs
def test_300_million_rows_and_99_more_continue_under_a_cap_on_memory(tmp_path):
    assert python("-c", _HUGE, tmp_path).stdout.splitlines() == ["300000001 [1 1 0]", "0"]
