"""`jd.save` takes any object with `__len__` and `__getitem__`."""

import concurrent.futures
import io
import os
import sqlite3
import threading
import time
import tracemalloc

import numpy as np
import psutil
import pytest
from image_support import encode, picture, pillow
from PIL import Image
from support import ROOT, assert_rows, python

import jaxdata as jd
from jaxdata import parallel
from jaxdata.codecs import images
from jaxdata.data.source import columns_of, roles_of
from jaxdata.indexable import workers

PHOTOS = [picture(20 + n, 30 - n, n) for n in range(5)]
JPEGS = list(map(encode, PHOTOS))


class Rows:
    def __init__(self, row, count=5, **attributes):
        vars(self).update(attributes, row=row, count=count)

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return self.row(number)


class Tensor:
    """Has what a save uses of torch's tensors."""

    def __init__(self, values):
        self._values, self.dtype = np.asarray(values), "torch"

    def detach(self):
        return self

    cpu = detach

    def __array__(self):
        return self._values


@pytest.fixture
def saved(tmp_path):
    def save(data):
        jd.save(data, tmp_path / "out")
        return jd.load(tmp_path / "out")

    return save


FORMS = {
    "PIL": Image.fromarray,
    "array": np.copy,
    "uint8 tensor": lambda x: Tensor(x.transpose(2, 0, 1)),
    "ToTensor": lambda x: Tensor(x.transpose(2, 0, 1).astype(np.float32) / 255),
    "bytes": lambda x: encode(x, "PNG"),
    "opened": lambda x: Image.open(io.BytesIO(encode(x, "TIFF"))),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("photos", [PHOTOS, [picture(9, 12, n) for n in range(5)]])
def test_pairs_keep_their_pixels_and_classes(saved, form, photos, tmp_path):
    source = saved(Rows(lambda n: (form(photos[n]), Tensor(n % 2)), classes=["b", "a"]))
    assert_rows(source["image"], photos)
    assert source.spec["image"].shape == ((None, None, 3) if photos is PHOTOS else (9, 12, 3))
    assert source["label"].tolist() == [0, 1, 0, 1, 0] and source.class_names == ("b", "a")
    assert len(list((tmp_path / "out").glob("*.bin"))) <= 4


def test_files_keep_their_bytes_unless_their_pixels_have_changed(saved):
    def row(number):
        image = Image.open(io.BytesIO(JPEGS[number]))
        if number == 1:
            image.putpixel((0, 0), (1, 2, 3))
        return {"image": JPEGS[2] if number == 2 else image}

    source = saved(Rows(row))
    (column,) = columns_of(source)["image"]
    assert [column.read(n).stored == JPEGS[n] for n in range(5)] == [True, False, True, True, True]
    assert source[1]["image"][0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.putpalette(bytes(range(256)) * 3),
        lambda image: image.info.update(transparency=5),
        lambda image: image.getexif().clear(),
    ],
)
@pytest.mark.parametrize("orientation", [None, 3])
def test_a_change_that_decodes_nothing_is_kept(saved, change, orientation):
    def opened(number):
        image = Image.open(io.BytesIO(file.getvalue()))
        change(image)
        return image

    (exif := Image.Exif())[0x0112] = orientation or 1
    indices = Image.fromarray(PHOTOS[0]).quantize(9)
    indices.save(file := io.BytesIO(), "PNG", **{"exif": exif} if orientation else {})
    assert_rows(saved(Rows(opened, 1))["image"], [on_white(opened(0))])


def on_white(image):
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image.convert("RGBA")))[..., :3]


def test_names_do_not_outlive_a_transform_of_the_labels(saved):
    data = Rows(lambda n: (JPEGS[n], 1 - n % 2), classes=["a", "b"], target_transform=abs)
    assert saved(data).class_names is None


def test_the_masks_of_three_objects_are_no_colour_image(saved):
    masks = [np.full((count, 20, 30), count, np.uint8) for count in (3, 1, 2)]
    source = saved(Rows(lambda n: {"image": PHOTOS[0].transpose(2, 0, 1), "masks": masks[n]}, 3))
    assert_rows(source["masks"], masks)


def test_a_field_may_be_a_list_of_tensors(saved):
    source = saved(Rows(lambda n: {"boxes": [Tensor([0, 0, 1, n])] * n, "ids": [Tensor(n)] * n}))
    assert source[2]["boxes"].tolist() == [[0, 0, 1, 2]] * 2 and source[1]["ids"].tolist() == [1]


def test_an_iterable_with_a_length_gives_batches(saved):
    class Batches(Rows):
        def __getitem__(self, number):
            raise NotImplementedError

        def __iter__(self):
            yield {"x": [1, 2, 3]}

    assert saved(Batches(None))["x"].tolist() == [1, 2, 3]


def test_an_opened_image_is_not_turned_but_a_file_is(saved):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(PHOTOS[0], exif=exif)
    source = saved([(Image.open(io.BytesIO(data)), 0), (data, 1)])
    assert source.sizes.tolist() == [[20, 30], [30, 20]]
    with pytest.raises(jd.DataError, match=r"coordinates.*EXIF orientation\. Give PIL images"):
        saved([{"image": data, "boxes": [[0, 0, 0.5, 1]]}])
    assert len(saved([{"image": Image.open(io.BytesIO(data)), "boxes": [[0, 0, 0.5, 1]]}])) == 1


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "CMYK", "YCbCr"])
def test_every_mode_of_pillow_is_saved_as_it_looks(saved, mode):
    given = [Image.fromarray(photo).convert(mode) for photo in PHOTOS]
    assert_rows(saved(given)["image"], [np.asarray(x.convert("RGB")) for x in given])


def test_further_fields_mean_what_they_do_in_a_file(saved):
    def row(n):
        photo, plane = PHOTOS[n], PHOTOS[n][..., 0]
        return {
            "caption": [None, "a heron"][n % 2],
            "img": Tensor(photo.transpose(2, 0, 1)),
            "label": ["otter", "heron"][n % 2],
            "target": Tensor(photo.repeat(2, 0).repeat(2, 1).transpose(2, 0, 1)),
            "depth": Image.fromarray(plane * np.uint16(200)),
            "flow": Tensor(photo.transpose(2, 0, 1)[:2] / np.float32(7)),
            "mask": Tensor(plane.astype(np.int64) % 5),
            "latent": np.full((4, 2, 2), n, np.float16),
            "objects": [{"area": 2.5}] * n,
        }

    source = saved(Rows(row))
    assert source.class_names == ("heron", "otter") and source["label"].tolist() == [1, 0, 1, 0, 1]
    assert roles_of(source) == {"depth": "map", "flow": "map", "mask": "mask"}
    assert_rows(source["image"], PHOTOS)
    assert_rows(source["target"], [x.repeat(2, 0).repeat(2, 1) for x in PHOTOS])
    assert_rows(source["depth"], [x[..., 0] * np.uint16(200) for x in PHOTOS])
    assert_rows(source["flow"], [x[..., :2] / np.float32(7) for x in PHOTOS])
    assert_rows(source["mask"], [x[..., 0] % 5 for x in PHOTOS])
    assert source.spec["latent"] == ((4, 2, 2), np.float16)
    assert [x.tolist() for x in source["objects/area"]] == [[2.5] * n for n in range(5)]
    assert source["caption"].tolist() == ["", "a heron", "", "a heron", ""]


def test_a_pair_that_to_tensor_has_scaled_stays_two_images(saved):
    rows = [{"image": x, "target": x[::-1]} for x in PHOTOS]
    source = saved([{k: x.transpose(2, 0, 1) / 255 for k, x in row.items()} for row in rows])
    assert source.spec["target"] == source.spec["image"]
    assert_rows(source["target"], [x[::-1] for x in PHOTOS])


def test_an_array_of_another_shape_is_named_by_its_row(saved):
    with pytest.raises(jd.DataError, match=r"row 300: 'x' has the shape \(2, 4\)"):
        saved(Rows(lambda n: {"x": np.zeros((2, 3 + (n == 300)))}, 400))


def test_a_buffer_that_the_object_reuses_is_copied(saved):
    buffer = np.zeros(3, np.int32)
    source = saved(Rows(lambda n: (buffer.fill(n), {"x": buffer})[1], 99))
    assert source["x"][:, 0].tolist() == list(range(99))


@pytest.mark.parametrize("kind", [None, "numpy"])
def test_a_hugging_face_data_set_keeps_its_files_and_class_names(saved, kind):
    datasets = pytest.importorskip("datasets")
    features = {"img": datasets.Image(), "labels": datasets.ClassLabel(names=["z", "y", "x"])}
    columns = {"img": [{"bytes": x, "path": None} for x in JPEGS], "labels": [2, 0, 1, 0, -1]}
    data = datasets.Dataset.from_dict(columns, datasets.Features(features)).with_format(kind)
    source = saved(data.select([4, 0, 2]))
    assert source.class_names == ("z", "y", "x") and source["label"].tolist() == [-1, 2, 1]
    assert columns_of(source)["image"][0].read(0).stored == JPEGS[4]
    turned = data.with_transform(lambda x: x | {"img": [y.rotate(180) for y in x["img"]]})
    assert_rows(saved(turned)["image"], [pillow(x)[::-1, ::-1] for x in JPEGS])
    tokens = datasets.Dataset.from_dict({"a": [[1, 2], [3, 4]], "b": [[5, 6], [7, 8]]})
    assert saved(tokens)["a"].tolist() == [[1, 2], [3, 4]]
    streamed = tokens.add_column("label", [0, 1]).to_iterable_dataset()
    assert len(saved(streamed.batch(2))) == 2
    with pytest.raises(jd.DataError, match="gives single rows"):
        saved(streamed)


def test_a_list_may_hold_rows_or_batches(saved):
    pixels = np.zeros((2, 8, 8, 3), np.uint8)
    assert len(saved([{"image": pixels, "label": 1}] * 3)) == 6
    assert len(saved([{"image": pixels[..., 0], "label": [0, 1]}] * 3)) == 6
    assert len(saved([{"image": JPEGS, "label": 1}] * 3)) == 15
    assert len(saved([{"image": pixels[0], "label": 1}] * 3)) == 3
    assert len(saved([{"image": JPEGS[0], "tokens": [1, 2]}] * 3)) == 3
    for beside in ({"label": 1}, {"caption": "a wren"}):
        with pytest.raises(jd.DataError, match="may be one image or a batch"):
            saved([{"image": pixels[0].transpose(2, 0, 1), **beside}])


def fail():
    raise KeyError("lost")


@pytest.mark.parametrize(
    "bad, problem",
    [
        (fail, r"cannot be read \(KeyError: 'lost'\)"),
        (lambda: (JPEGS[0][:300], 0), "cut off or damaged.*leave its row out"),
        (lambda: (None, 0), "is None"),
        (lambda: ("a.jpg", 0), "jd.from_files"),
        (lambda: (PHOTOS[0] / 100 - 1, 0), "Take away the transform"),
        (lambda: (np.zeros((9, 9, 4), np.uint8), 0), "may be alpha or data"),
        (lambda: (np.zeros((2, 9, 9), np.float32), 0), "may be alpha or data"),
        (lambda: (Image.new("I", (9, 9), 60_000), 0), "its scale is unknown"),
        (lambda: (JPEGS[0], 0, 0), "is 3 values"),
        (lambda: {"image": JPEGS[0]}, "Give every row the same fields"),
        (lambda: {"image": JPEGS[0], "label": 0, "x": 1}, "Give every row the same fields"),
        (lambda: (JPEGS[0], [0.5, 0.5]), "give dicts in which it has another name"),
        (lambda: (JPEGS[0], "cat"), "set dataset.classes="),
    ],
)
def test_a_bad_row_is_named_and_the_earlier_save_stays(saved, tmp_path, bad, problem):
    saved(Rows(lambda n: (JPEGS[n], n)))
    before = sorted(os.listdir(tmp_path / "out"))
    with pytest.raises(jd.DataError, match=f"row 3.*{problem}"):
        saved(Rows(lambda n: bad() if n == 3 else (JPEGS[n], n)))
    assert sorted(os.listdir(tmp_path / "out")) == before
    assert len(jd.load(tmp_path / "out")) == 5


def test_memory_does_not_grow_with_the_rows(saved, monkeypatch):
    monkeypatch.setattr(parallel, "CPUS", 1)
    monkeypatch.setattr(parallel, "TASK_BYTES", 1 << 18)
    monkeypatch.setattr("jaxdata.data.columns.CHUNK_BYTES", 1 << 20)
    noise = np.random.default_rng(0).integers(0, 256, (150, 150, 3), np.uint8)
    data = encode(noise, "PNG")
    tracemalloc.start()
    source = saved(Rows(lambda n: {"image": data, "x": noise}, 300))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(source) == 300 and peak < 300 * 2 * noise.nbytes / 4


def test_few_large_images_are_held_at_once_even_if_their_files_are_small(saved, monkeypatch):
    def row(number):
        held.append(number - len(encoded))
        return {"image": np.zeros((400, 400, 3), np.uint8)}

    held, encoded, as_png = [], [], images.as_png_on_any_thread
    monkeypatch.setattr(images, "as_png_on_any_thread", lambda x: encoded.append(0) or as_png(x))
    monkeypatch.setattr(parallel, "CPUS", 1)
    monkeypatch.setattr(parallel, "TASK_BYTES", 1 << 19)
    assert len(saved(Rows(row, 100))) == 100 and max(held) < 10


@pytest.fixture
def eager(monkeypatch):
    """Starts workers at once, and waits until they are ready or have failed."""
    start = workers.RowWorkers._start

    def started(self, probes):
        start(self, probes)
        for _, thread in self._started:
            thread.join()

    monkeypatch.setattr(workers.RowWorkers, "_start", started)
    monkeypatch.setattr(workers, "ROW_SECONDS", 0)
    monkeypatch.setattr(workers, "START_SECONDS", 0)
    monkeypatch.setattr(parallel, "CPUS", 2)
    children = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= children


@pytest.mark.programs
def test_workers_read_the_rows_and_this_process_makes_up_for_one_that_dies(saved, eager):
    parent = os.getpid()

    def row(number):
        print("This must not end up among the rows.")
        if number == 30 and os.getpid() != parent:
            os._exit(1)
        return {
            "image": Image.new("RGBA", (9, 9), (9, 0, 0, 0)).quantize(),
            "n": number,
            "is_own": number < 8 or os.getpid() == parent,
        }

    source = saved(Rows(row, 40))
    assert source["n"].tolist() == list(range(40)) and (source["image"] == 255).all()
    assert source["is_own"][30] and not source["is_own"][8:29].any()
    with pytest.raises(jd.DataError, match="row 20 cannot be read.*ZeroDivisionError"):
        saved(Rows(lambda n: {"x": 1 / (n - 20)}, 40))


@pytest.mark.programs
def test_ctrl_c_does_not_wait_for_the_rest_of_a_task(saved, eager, monkeypatch):
    def interrupted(future):
        if len(results) == 8:  # The tasks are long by now.
            raise KeyboardInterrupt
        results.append(found := result(future))
        return found

    def slow_ask(worker, request, answered=True):
        if len(results) == 8:
            late.append(time.sleep(0.1))
        return ask(worker, request, answered)

    results, late, result, ask = [], [], concurrent.futures.Future.result, workers._ask
    monkeypatch.setattr(parallel, "TASK_BYTES", 32)
    monkeypatch.setattr(concurrent.futures.Future, "result", interrupted)
    monkeypatch.setattr(workers, "_ask", slow_ask)
    with pytest.raises(KeyboardInterrupt):
        saved(Rows(lambda n: {"x": n}, 9999))
    assert len(late) < 10


@pytest.mark.programs
def test_a_worker_that_would_give_other_rows_is_not_used(saved, eager, monkeypatch):
    monkeypatch.setattr(io, "set_by_the_program", 7, raising=False)
    source = saved(Rows(lambda n: {"x": getattr(io, "set_by_the_program", 0)}, 40))
    assert source["x"].tolist() == [7] * 40


def test_an_object_that_does_not_pickle_is_read_in_order_on_this_thread(saved, eager):
    connection, calls = sqlite3.connect(":memory:"), []

    def row(number):
        calls.append((number, threading.get_ident()))
        return {"x": connection.execute("select ?", [number]).fetchone()[0]}

    assert saved(Rows(row, 99))["x"].tolist() == list(range(99))
    assert calls[1:] == [(n, threading.get_ident()) for n in range(99)]
    connection.close()


@pytest.mark.programs
def test_a_script_without_a_main_guard_runs_once_and_does_not_fork(tmp_path):
    program = f"""
import os, time
import jax.numpy as jnp
import jaxdata as jd
jd.parallel.CPUS, parent = 2, os.getpid()
os.register_at_fork(before=lambda: print("forked"))
print(int(jnp.ones(3).sum()))

class Slow:
    def __len__(self):
        return 3000
    def __getitem__(self, n):
        time.sleep(0.03 * (os.getpid() == parent))
        return dict(n=n, is_own=n < 8 or os.getpid() == parent)

jd.save(Slow(), {str(tmp_path / "out")!r})
"""
    (tmp_path / "script.py").write_text(program)
    assert python(tmp_path / "script.py", env={"PYTHONPATH": str(ROOT)}).stdout.split() == ["3"]
    source = jd.load(tmp_path / "out")
    assert source["n"].tolist() == list(range(3000)) and not source["is_own"][-1]
