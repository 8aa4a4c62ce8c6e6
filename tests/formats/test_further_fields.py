"""`fields=`, `image_key=None` and an array for `labels=`, in every format but TFDS."""

import io
import json

import h5py
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.test_containers import JPEGS, write_tar
from image_support import assert_images, write
from support import arrays, assert_rows, assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.data.source import table_of

ROWS = len(JPEGS)
CAPTIONS = [f"photo nº {n}" for n in range(ROWS)]
TOKENS = [list(range(n % 3)) for n in range(ROWS)]
LATENTS = np.random.default_rng(0).normal(size=(ROWS, 4, 4, 2)).astype(np.float32)


def npy_bytes(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def shard(folder, images=JPEGS):
    members = []
    for n, image in enumerate(images):
        about = {"score": n / 2 if n > 2 else n, "more": {"tokens": TOKENS[n]}, "exif": None}
        members += [
            (f"{n}.jpg", image),
            (f"{n}.cls", b"%d" % n),
            (f"{n}.txt", CAPTIONS[n].encode()),
        ]
        members += [
            (f"{n}.json", json.dumps(about).encode()),
            (f"{n}.z.npy", npy_bytes(LATENTS[n])),
        ]
    names = {"caption": "txt", "tokens": "more/tokens", "latent": "z.npy"}
    return write_tar(folder / "a.tar", members), names


def parquet(folder, images=JPEGS):
    columns = {
        "image": [{"bytes": data, "path": None} for data in images],
        "label": range(ROWS),
        "text": CAPTIONS,
        "more": [{"tokens": row} for row in TOKENS],
        "z": pa.array(LATENTS.tolist(), pa.list_(pa.list_(pa.list_(pa.float32())))),
    }
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=4)
    return folder / "a.parquet", {"caption": "text", "tokens": "more/tokens", "latent": "z"}


def hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file["image"], file["label"] = arrays(ROWS)["image"], np.arange(ROWS)
        file["text"], file["more/z"] = CAPTIONS, LATENTS
        ragged = file.create_dataset("tokens", (ROWS,), h5py.vlen_dtype(np.int64))
        for n, row in enumerate(TOKENS):
            ragged[n] = row
    return folder / "a.h5", {"caption": "text", "tokens": "tokens", "latent": "more/z"}


def npz(folder):
    np.savez(folder / "a.npz", image=arrays(ROWS)["image"], label=np.arange(ROWS), text=CAPTIONS)
    return folder / "a.npz", {"caption": "text"}


EXPECTED = {"caption": CAPTIONS, "tokens": TOKENS, "latent": LATENTS}


@pytest.mark.parametrize("make", [shard, parquet, hdf5, npz])
def test_fields_come_along_on_request_and_the_load_notes_what_it_left_out(
    tmp_path, make, caplog, monkeypatch
):
    monkeypatch.setattr("jaxdata.formats.indexing.writing._ROWS_PER_WRITE", 1)
    path, names = make(tmp_path)
    data = jd.load(path, fields=list(names.values()))
    assert list(data.spec) == ["image", "label", *names.values()]
    for kind, name in names.items():
        assert_rows(data[name], EXPECTED[kind])
    assert "latent" not in names or data.spec[names["latent"]] == ((4, 4, 2), np.float32)
    assert list(jd.load(path, fields=[]).spec) == ["image", "label"]
    assert list(jd.load(path, image_key=None, fields=[names["caption"]]).spec) == [
        "label",
        names["caption"],
    ]
    plain = jd.load([path, path])
    assert list(plain.spec) == ["image", "label"] and not caplog.records
    assert names["caption"] in table_of(plain).notes.unread_fields
    for fields in (["nothing"], names["caption"]):
        with pytest.raises(jd.DataError, match=f"{path.name}.*fields=.*{names['caption']}"):
            jd.load(path, fields=fields)


@pytest.mark.parametrize("make", [shard, parquet, hdf5])
def test_image_key_none_alone_still_finds_the_usual_image(tmp_path, make):
    assert list(jd.load(make(tmp_path)[0], image_key=None).spec) == ["image", "label"]


def test_json_numbers_that_start_whole_become_floats(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdata.formats.indexing.writing._ROWS_PER_WRITE", 2)
    assert jd.load(shard(tmp_path)[0], fields=["score"])["score"].tolist() == [0, 1, 2, 1.5, 2, 2.5]


@needs_tensorflow
@pytest.mark.parametrize("make", [shard, parquet])
def test_captions_stay_with_their_images_under_skip_damaged(tmp_path, make):
    images = [b"no image", JPEGS[1], JPEGS[2][:-300], *JPEGS[3:]]
    path, names = make(tmp_path, images)
    data, kept = jd.load(path, fields=[names["caption"]], skip_damaged=True), [1, 3, 4, 5]
    assert_images(data, [JPEGS[n] for n in kept])
    assert data[names["caption"]].tolist() == [CAPTIONS[n] for n in kept]
    batch = next(jd.Pipeline(data, batch_size=8, host=[ops.resize(8)]).as_numpy())
    assert batch[names["caption"]].tolist() == [CAPTIONS[n] for n in batch["label"]]


@needs_tensorflow
def test_a_second_image_is_decoded_by_its_own_op(tmp_path):
    pairs = [
        (f"{n}.{kind}", JPEGS[m]) for n in range(3) for kind, m in (("jpg", n), ("b.jpg", 5 - n))
    ]
    data = jd.load(write_tar(tmp_path / "a.tar", pairs), fields=["b.jpg"])
    jd.save(data, tmp_path / "saved")
    host = [ops.on("b.jpg", ops.resize(9), ops.flip(probability=1)), ops.resize(9)]
    batch = jd.Pipeline(
        jd.load(tmp_path / "saved"), batch_size=3, shuffle=False, host=host, aligned=[]
    ).batch_at(0)
    every = jd.load(
        write_tar(tmp_path / "b.tar", [(f"{n}.jpg", x) for n, x in enumerate(JPEGS)]),
        label_key=None,
    )
    expected = jd.Pipeline(every, batch_size=6, shuffle=False, host=host[1:]).batch_at(0)["image"]
    np.testing.assert_array_equal(batch["image"], expected[:3])
    np.testing.assert_array_equal(batch["b.jpg"], expected[:2:-1, :, ::-1])


@needs_tensorflow
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_latents_are_mapped_in_place_and_stream(tmp_path, dtype, cache_dir):
    latent = np.random.default_rng(0).normal(size=(5000, 16, 16, 8)).astype(dtype)
    np.savez(tmp_path / "a.npz", latent=latent, label=np.arange(5000), mean=np.zeros(8))
    np.save(tmp_path / "a.npy", latent)
    data = jd.load(tmp_path / "a.npz", image_key=None)
    assert_same(
        jd.load(tmp_path / "a.npy", image_key=None, fields=["latent"])[:9], {"latent": latent[:9]}
    )
    assert not list(cache_dir.iterdir())
    pipeline = jd.Pipeline(data, batch_size=64, device=[ops.on("latent", ops.flip(probability=1))])
    batch = next(pipeline.as_numpy())
    assert_same(data[batch["_index"]], {"label": batch["label"], "latent": batch["latent"]})
    assert_same({"x": batch["latent"]}, {"x": latent[batch["_index"]]})
    assert_same({"x": next(pipeline.for_jit())["latent"]}, {"x": batch["latent"][:, :, ::-1]})


def test_data_with_neither_images_nor_labels(tmp_path):
    np.savez(tmp_path / "a.npz", z=LATENTS)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["z"] = LATENTS
    pq.write_table(pa.table({"z": LATENTS.tolist()}), tmp_path / "a.parquet")
    write_tar(tmp_path / "a.tar", [(f"{n}.npy", npy_bytes(z)) for n, z in enumerate(LATENTS)])
    for name in ("a.npz", "a.h5", "a.parquet", "a.tar"):
        (found,) = jd.load(tmp_path / name, image_key=None)[:].values()
        np.testing.assert_array_equal(found, LATENTS, strict=True)
        with pytest.raises(jd.DataError, match="image_key=.*None"):
            jd.load(tmp_path / name, label_key=None)


def test_formats_that_read_every_field_take_the_options_too(tmp_path):
    jd.save(jd.from_arrays(**arrays(ROWS), text=CAPTIONS, tokens=TOKENS), tmp_path)
    assert list(jd.load(tmp_path, fields=["text"]).spec) == ["image", "label", "text"]
    assert list(jd.load(tmp_path, image_key=None).spec) == ["label", "text", "tokens"]
    assert list(jd.load("sample", image_key=None).spec) == ["label"]
    with pytest.raises(jd.DataError, match="no field 'txt'.*'text'"):
        jd.load(tmp_path, fields=["txt"])


@pytest.mark.parametrize("form", [list, np.array])
def test_labels_can_be_an_array(tmp_path, form, caplog):
    labels, images = form([3, 1, 4, 1]), arrays(2)["image"]
    for part in ("part-0", "part-1"):
        np.savez(tmp_path / f"{part}.npz", image=images, label=[0, 0])
        np.save(tmp_path / f"{part}.npy", images)
    for number in range(4):
        write(tmp_path / f"flat/{number}.jpg", number)
    write_tar(tmp_path / "a.tar", [(f"{n}.jpg", JPEGS[n]) for n in range(4)])
    for spec in ("*.npz", "*.npy", "flat", "a.tar"):
        assert jd.load(tmp_path / spec, labels=labels)["label"].tolist() == [3, 1, 4, 1]
        with pytest.raises(jd.DataError, match=r"\b3\b.*\b4\b"):
            jd.load(tmp_path / spec, labels=labels[:3])
    assert not caplog.records and len(jd.load(tmp_path / "part-0.npz", labels=None)) == 2
    (tmp_path / "a.csv").write_text("1,2,3\n" * 4)
    with pytest.raises(jd.DataError, match="takes its labels from one of its columns"):
        jd.load(tmp_path / "a.csv", labels=labels)
