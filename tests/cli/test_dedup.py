"""`jaxdata dedup` on copies that are planted in real images."""

import io
import re

import numpy as np
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata.cli import choosing
from jaxdata.cli.main import main
from jaxdata.copies import finder, neighbours


def saved_as(image, kind, **options):
    file = io.BytesIO()
    Image.fromarray(image.squeeze()).save(file, kind, **options)
    return file.getvalue()


def jpeg(image):
    return np.asarray(Image.open(io.BytesIO(saved_as(image, "JPEG")))).reshape(image.shape)


def moved(image, down, across, mode):
    padded = np.pad(image, [(9, 9), (9, 9), (0, 0)], mode)
    return padded[9 - down :, 9 - across :][: image.shape[0], : image.shape[1]]


CHANGES = [
    lambda image: image,
    lambda image: image[:, ::-1],
    lambda image: moved(image, 3, -1, "constant"),
    lambda image: moved(image, -2, 4, "edge"),
    jpeg,
    lambda image: jpeg(moved(image[:, ::-1], 1, 2, "wrap")),
]


def copies(images):
    return [CHANGES[n % len(CHANGES)](image) for n, image in enumerate(images)]


@pytest.fixture
def dedup(tmp_path, monkeypatch, capsys):
    """Returns the rows that the command drops, and the counts of exact and near copies."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(finder, "_SAMPLE_ROWS", 1024)

    def run(data, *flags, against=None):
        jd.save([{"image": data}], "data")
        if against is not None:
            jd.save([{"image": against}], "test")
        main(["dedup", "--data=data", *flags, *["--against=test"] * (against is not None)])
        counts = re.findall(r"([\d,]+) exact and ([\d,]+) near", capsys.readouterr().out)
        keep = np.load("keep.npy")
        assert np.flatnonzero(jd.load("data").joined("keep")["keep"]).tolist() == keep.tolist()
        return set(range(len(data))) - set(keep.tolist()), np.array(counts, int).tolist()

    return run


def assert_precise_and_complete(dropped, planted, least):
    hits = len(dropped & set(planted))
    assert hits / len(dropped) >= least and hits / len(planted) >= least


@pytest.mark.parametrize("name", ["sample", "cifar/cifar10_train_5000.npz"])
def test_planted_copies_are_found_within_and_across(dedup, request, name):
    spec = name if name == "sample" else request.getfixturevalue("real_data") / name
    images = jd.load(spec)["image"]
    plain, test = images[:1500], images[1500:2000]
    data = np.concatenate([plain, copies(test[:240]), copies(plain[:240])])
    dropped, counts = dedup(data, against=test)
    assert_precise_and_complete(dropped, range(1500, 1980), 0.98)
    assert [exact for exact, _ in counts] == [40, 40]
    assert all(194 <= near <= 204 for _, near in counts)
    dropped, _ = dedup(data, "--nowithin", against=test)
    assert_precise_and_complete(dropped, range(1500, 1740), 0.98)


def test_photographs_of_any_size_are_found_in_another_format_and_size(dedup, real_data):
    photos = jd.load(real_data / "imagenet").subset(slice(48))["image"]
    halved = [np.asarray(Image.fromarray(x).reduce(2)) for x in photos[:24]]
    data = [saved_as(x, "JPEG", quality=60) for x in (*copies(halved), *photos[24:])]
    dropped, _ = dedup(data, against=[saved_as(x, "JPEG", quality=95) for x in photos[:24]])
    assert dropped == set(range(24))


def test_a_pack_in_tiles_is_a_near_copy_of_its_source(dedup):
    images = jd.load("sample")[:4]["image"].repeat(3, axis=3)
    jd.save(jd.from_arrays(image=images[:2]), "plain")
    main(["pack", "--data=plain", "--out=tiles", "--quality=90"])
    assert dedup(images, "--against=tiles") == ({0, 1}, [[0, 2], [0, 0]])


def test_the_first_of_many_copies_stays_and_the_picture_shows_it(dedup):
    noise = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    black, grey = np.zeros_like(noise[0]), np.full_like(noise[0], 128)
    data = np.stack([noise[0], black, grey, noise[0, :, ::-1], *[black] * 700, noise[1], noise[0]])
    assert dedup(data) == ({*range(3, 704), 705}, [[701, 1]])
    first_pair = np.asarray(Image.open("copies.png"))[36:148, 10:237]
    for shown, image in ((first_pair[:, :112], data[3]), (first_pair[:, 115:], data[0])):
        assert (shown == Image.fromarray(image).resize((112, 112), Image.Resampling.NEAREST)).all()
    assert dedup(data[:1]) == (set(), [[0, 0]])


def test_the_threshold_decides_what_is_near(dedup):
    images = jd.load("sample")[:6]["image"]
    data = np.stack([*images, jpeg(images[0]), images[1, :, ::-1]])
    assert dedup(data)[0] == {6, 7} and dedup(data, "--threshold=0")[0] == {7}


def test_the_verdict_on_parts_stays_with_its_rows_as_they_grow(tmp_path, monkeypatch):
    def grow(part, images):
        with jd.writer("data", part=part) as out:
            out.append(image=images)

    monkeypatch.chdir(tmp_path)
    images = jd.load("sample")[:12]["image"]
    grow(0, images[:4])
    main(["dedup", "--data=data/jaxdata.parts/0"])  # The rows of one part cannot move.
    assert np.load("keep.npy").tolist() == [0, 1, 2, 3]
    grow(1, images[[0, 1, 4, 5]])  # This job began with the same seed.
    main(["dedup", "--data=data"])
    assert not (tmp_path / "keep.npy").exists()
    with pytest.raises(SystemExit, match="would come to mean other images.*--out=rows"):
        main(["dedup", "--data=data", "--out=rows.npy"])
    grow(0, images[6:])
    judged = jd.load("data").joined("keep", partial=True)
    assert len(judged) == 8 and (judged.subset(judged["keep"])["image"] == images[:6]).all()


@pytest.mark.parametrize("seed", range(4))
def test_the_best_rows_of_each_class_are_those_of_a_plain_sort(monkeypatch, seed):
    monkeypatch.setattr(choosing, "_ROWS_AT_ONCE", 16)
    random = np.random.default_rng(seed)
    label, score = random.integers(-1, 5, 300), random.integers(-9, 9, 300).astype(np.float32)
    score[random.random(300) < 0.1], count = np.nan, (1, 7, 30, 100)[seed]
    expected = []
    for name in range(5):
        rows = np.flatnonzero((label == name) & ~np.isnan(score))
        expected += sorted(rows, key=lambda row: -score[row])[:count]
    found = choosing.best_rows(jd.from_arrays(label=label, score=score), count)
    assert found.tolist() == sorted(expected)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--out=labels.npy"], "earlier result"),
        (["--picture=labels.npy"], "must end in .png"),
        (["--out=missing/keep.npy"], "folder that exists"),
        (["--nowithin"], "Give --against"),
        (["--top_k=3"], "needs one 'label' and one 'score'"),
        (["--against_split=test"], "need --against"),
        (["--threshold=2"], "--threshold must be"),
        (["--against=sample", "--against_options=x"], "--against_options must be"),
        (["--against=sample", '--against_options={"image_key": null}'], "has no images"),
    ],
)
def test_mistakes_are_refused_and_no_file_is_touched(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    np.save("labels.npy", [3, 1, 2])
    with pytest.raises(SystemExit, match=message):
        main(["dedup", "--data=sample", *flags])
    assert [file.name for file in tmp_path.iterdir()] == ["labels.npy"]
    assert np.load("labels.npy").tolist() == [3, 1, 2]


@pytest.mark.parametrize("probes, least", [(64, 1.0), (4, 0.97)])
def test_the_index_agrees_with_comparing_everything(monkeypatch, probes, least):
    monkeypatch.setattr(neighbours, "CELL_ROWS", 100)
    random = np.random.default_rng(0)
    points = (random.integers(-40, 40, (2500, 4)) @ random.integers(-2, 3, (4, 64))).astype("f2")
    rows, below = np.arange(3, 2500, dtype=np.int32), np.arange(2500, dtype=np.int32)
    found = neighbours.InvertedFile(points, rows, probes).search(points, below)
    assert (found[:4] == -1).all() and found[4].tolist() == [3, -1, -1, -1]
    exact = points.astype(float)
    far = (exact**2).sum(1)[:, None] + (exact**2).sum(1) - 2 * exact @ exact.T
    far[(below[:, None] <= below) | (below < 3)] = np.inf
    assert (far[below, found[:, 0]] <= far.min(axis=1) * 1.001)[4:].mean() >= least
