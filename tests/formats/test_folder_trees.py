"""Trees that are not plainly class/images, as folders and as zips. Every suggested call is run."""

import os

import pytest
from folder_support import assert_true_labels, greys, pets, put, quiet_load, refused, summary

import jaxdata as jd

PETS = {"cat/c.png": 0, "dog/d.png": 1}
CLEAN = {
    "classes": PETS,
    "splits": pets("train", "val") | {"test/0.png": 0, "README.md": "Pets", "devkit/a.txt": "x"},
    "one folder in each class": {
        "cat/images/a.png": 0,
        "cat/boxes.txt": "1",
        "dog/images/b.png": 1,
    },
    "longer names of splits": pets("Training", "Testing"),
    "scores": PETS | {"scores.csv": "id,quality\nc,0.5\nd,0.7"},
    "a vehicle": {"car/a.png": 0, "train/b.png": 1},
    "split words in class names": {"bullet_train/a.png": 0, "test_tube/b.png": 1},
    "a split's word and its opposite": {"invalid/a.png": 0, "valid/b.png": 1},
    "letters in both cases": {"A/0.png": 0, "a/1.png": 1},
    "classes beside their archives": {"n1/a.png": 0, "n2/b.png": 1, "n1.tar": "", "code.zip": ""},
    "the same file in each class": PETS | {"cat/order.pkl": "", "dog/order.pkl": ""},
    "a mask's word in the names of splits": pets("seg_train", "seg_test", "val"),
    "padded numbers": {"09/a.png": 0, "10/b.png": 1},
    "numbers within names": {"Audi 100/a.png": 0, "BMW 3/b.png": 1},
    "a list that agrees": PETS | {"list.txt": "cat/c.png 1\ndog/d.png 2"},
    "folds": {"a/1.png": 0, "b/2.png": 1, "folds.csv": "file,fold\n1.png,0\n2.png,0\n3.png,1"},
    "people with masks": {"with_mask/0.png": 0, "without_mask/0.png": 1},
    "company": PETS | {"cat/c.xml": "", "cat/c.npy": "", "dog/LICENSE": "", "model.pt": ""},
    "cub": pets("images") | {"parts/parts.txt": "1 back"},
    "doubled": pets("train/train", "test/test"),
    "wrapped twice": pets("archive/data/train", "archive/data/val"),
    "wrapped within a split": pets("train/images", "val/images"),
}


@pytest.mark.parametrize("tree", CLEAN)
def test_clean_trees_load_without_a_word(made, caplog, tree):
    assert_true_labels(quiet_load(caplog, made(CLEAN[tree]), fields=[]), [0, 1])


SPLITS = [
    ("training_set", "test_set"),
    ("seg_train", "seg_test"),
    ("Train Data", "Test Data"),
    ("train2017", "test2017"),
    ("seg_train/seg_train", "seg_test/seg_test"),
    ("train/train", "test/test"),
    ("TRN", "tst"),
    ("myTrainSet", "myTestSet"),
    ("Trainingsdaten", "Testdaten"),
    ("entrai\u0302nement", "essai"),
    ("EĞİTİM", "TEST"),
    ("训练集", "测试集"),
]


@pytest.mark.parametrize("train, test", SPLITS)
def test_splits_of_any_spelling_stay_apart_and_share_their_classes(made, caplog, train, test):
    path = made(pets(train) | {f"{test}/dog/0.png": 1, "seg_pred/0.png": 7})
    for split, labels in ((None, [0, 1]), ("train", [0, 1]), ("test", [1])):
        assert_true_labels(quiet_load(caplog, path, split), labels)
    assert summary(quiet_load(caplog, path, "seg_pred")) == [7]
    if path.is_dir():
        assert_true_labels(quiet_load(caplog, path / test), [1])


@pytest.mark.parametrize(
    "names",
    [
        *(("train", other) for other in ("test1", "val_v2", "holdout", "unlabeled2017")),
        *(("trainA", "testA"), ("entrenamiento", "prueba"), ("data_latih", "data_uji")),
    ],
)
def test_splits_without_class_folders(made, caplog, names):
    path = made({f"{names[0]}/a.png": 3, f"{names[1]}/a.png": 4})
    train, test = quiet_load(caplog, path), quiet_load(caplog, path, names[1])
    assert (greys(train), greys(test), list(train.spec)) == ([3], [4], ["image"])


def test_a_label_file_for_a_split_with_a_longer_name(tmp_path, caplog):
    put(tmp_path, {"train_images/a.png": 3, "test_images/b.png": 4, "y.csv": "a,3"})
    assert_true_labels(quiet_load(caplog, tmp_path, "train", labels=tmp_path / "y.csv"), [3])
    (train,) = refused(caplog, "are splits", tmp_path, labels=tmp_path / "y.csv")
    assert_true_labels(train, [3])


def test_the_error_shows_the_tree(tmp_path, caplog):
    put(tmp_path, pets("data/train") | {"data/val/dog/0.png": 1, "data/notes\x1b.txt": ""})
    tree = r"\n    data/  'notes\\x1b.txt'\n      train/  2 folder\(s\)\n      val/"
    assert list(map(greys, refused(caplog, tree, tmp_path, "test"))) == [[0, 1], [1]]


def test_flat_splits_and_annotation_folders_lead_to_their_label_file(tmp_path, caplog):
    files = {"images/a.png": 1, "images/b.png": 0, "boxes/a.xml": "", "y.csv": "id,label\na,1\nb,0"}
    assert_true_labels(refused(caplog, "y.csv has labels", put(tmp_path / "x", files))[0], [1, 0])


RIGHT = [(0, 0), (1, 1)]
ELEVEN = sorted(range(11), key=str)
BY_NUMBER = [[(n, n) for n in ELEVEN], [(n, place) for place, n in enumerate(ELEVEN)]]
# Each has the files, the load's options, words of the error, and the rows of each suggested call.
# A zip gets no call for one of its inner folders, and those results are tuples.
DOUBTS = {
    "versions": (
        pets("v1/train", "v1/test") | {"v2/train/cat/0.png": 5, "v2/test/cat/0.png": 6},
        {},
        "splits of their own",
        [tuple(RIGHT), ((5, 0),), [(0, 0), (1, 0), (0, 0), (1, 0), (6, 1), (5, 1)]],
    ),
    "splits within classes, without labels": (
        {"cat/train/0.png": 1, "cat/test/0.png": 2, "dog/train/0.png": 3, "dog/test/0.png": 4},
        {"labels": False},
        "splits of their own",
        [(1,), (3,), [2, 1, 4, 3]],
    ),
    "two sets, or splits under unknown names": (
        pets("fit") | {"score/cat/0.png": 5, "score/dog/0.png": 6},
        {},
        "several folders",
        [tuple(RIGHT), ((5, 0), (6, 1)), [0, 1, 5, 6], [(0, 0), (1, 0), (5, 1), (6, 1)]],
    ),
    "two training sets": (
        {"trainA/0.png": 1, "trainB/0.png": 2, "testA/0.png": 3},
        {},
        "no split 'train'",
        [[1], [2], [3]],
    ),
    "a split among classes": (
        PETS | {"test/0.png": 2},
        {},
        "named like splits",
        [[2], [*RIGHT, (2, 2)]],
    ),
    "a train and its station": (
        {"train/a.png": 0, "train_station/b.png": 1},
        {},
        "named like splits",
        [[0], RIGHT],
    ),
    "splits in the names of files": (
        {"Train_1.png": 1, "Train_2.png": 2, "Test_1.png": 3},
        {},
        "of several splits",
        [[1, 2], [3], [3, 1, 2]],
    ),
    **{
        f"parts such as {a}": (
            {f"{a}/a.png": 0, f"{b}/b.png": 1},
            {},
            "named for parts",
            [[0, 1], (0,), RIGHT],
        )
        for a, b in (("skin_part_1", "skin_part_2"), ("100APPLE", "101APPLE"), ("HR", "LR"))
    },
    **{
        f"chunks such as {b}": ({f"{a}/a.png": 0, f"{b}/b.png": 1}, {}, "chunks", [[0, 1], RIGHT])
        for a, b in (("00000", "00001"), ("0", "1000"), ("2021-03-01", "2021-03-02"))
    },
    **{
        f"one class as {name}": ({"Cat/a.png": 0, f"{name}/b.png": 1}, {}, "two names", [RIGHT])
        for name in ("cat", "Cat - Copy", "Cat copy 2", "Cat (1)")
    },
    "a class that is still packed": (
        {"n01/a.png": 0, "n03/b.png": 1, "n02.tar": ""},
        {},
        r"n02.tar.*unpack it",
        [RIGHT],
    ),
    **{
        f"numbered as {form}": (
            {f"{form.format(n)}/a.png": n for n in range(11)},
            {},
            "in one way as text",
            BY_NUMBER,
        )
        for form in ("{}", "class{}", "{}-x")
    },
    **{
        f"a class that only validation has, in {split}": (
            pets("train", "val") | {"val/bird/0.png": 9},
            {"split": split},
            "'bird' are not in the split 'train'",
            [RIGHT, [(9, 0)] * (split == "val") + [(0, 1), (1, 2)]],
        )
        for split in ("train", "val")
    },
    "a class in another letter case": (
        pets("training_set") | {"test_set/cat/0.png": 0, "test_set/Dog/0.png": 1},
        {"split": "test"},
        "'Dog' are not in",
        [[(0, 0)], [(1, 2), (0, 0)]],
    ),
    "a test split with other classes": (
        pets("test") | {"train/ant/0.png": 0, "train/bee/0.png": 1},
        {"split": "test"},
        "none is among the classes",
        [RIGHT, [0, 1]],
    ),
    "a misspelt class": (
        PETS,
        {"classes": ["cat", "dogs"]},
        "names 'dogs'",
        [RIGHT, [(0, 0)]],
    ),
    "an image without a class": (PETS | {"z.png": 5}, {}, "have no class", [RIGHT, [0, 1, 5]]),
    "an image without a split": (
        pets("train", "val") | {"z.png": 5},
        {},
        "its splits",
        [RIGHT, [5]],
    ),
    "an empty training split": (pets("val") | {"train/a.txt": ""}, {}, "no split .train", [RIGHT]),
    "pictures that cannot be read": (
        PETS | {"dog/1.HEIC": "", "cat/2.heic": "", "raw.cr2": "", "cat/notes.txt": ""},
        {},
        "2 .heic, 1 .cr2. ",
        [RIGHT],
    ),
    "a class that cannot be read": (PETS | {"bee/1.heic": ""}, {}, "1 .heic", [RIGHT]),
    "a picture without extension": (PETS | {"dog/download": 1}, {}, "1 without ext", [RIGHT]),
    "samples of an unknown type": (
        PETS | {"cat/1.mp4": "", "dog/2.mp4": ""},
        {},
        "2 .mp4",
        [RIGHT],
    ),
    "two versions of each image": (
        {"a.png": 1, "a_flipped.png": 2, "b.png": 3, "b_flipped.png": 4},
        {},
        "other versions",
        [[1, 3], [1, 3], [1, 2, 3, 4]],
    ),
    "two doubts at once": (
        {f"{n}/a.png": n for n in range(11)} | {"z.heic": ""},
        {},
        "1 .heic",
        BY_NUMBER[:1],
    ),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_doubt_stops_the_load_and_each_suggested_call_works(made, caplog, doubt):
    files, options, words, results = DOUBTS[doubt]
    path = made(files)
    expected = [list(rows) for rows in results if path.is_dir() or isinstance(rows, list)]
    assert list(map(summary, refused(caplog, words, path, **options))) == expected


def test_a_broken_link_to_a_class_does_not_shift_the_labels(tmp_path, caplog):
    (put(tmp_path, PETS) / "bee").symlink_to(tmp_path / "gone")
    assert list(map(summary, refused(caplog, "bee.*broken link", tmp_path))) == [RIGHT]


def test_a_suggested_call_spells_out_any_number_of_classes(tmp_path, caplog):
    put(tmp_path, {f"c{n:02}/0.png": n for n in range(60)} | {"boxes/0.xml": ""})
    without, kept = refused(caplog, "'boxes' .* no images", tmp_path)
    assert_true_labels(without, list(range(60)))
    assert kept["label"].tolist() == list(range(1, 61))


def test_a_suggested_call_keeps_every_other_option_and_shows_no_secret(tmp_path):
    put(tmp_path, PETS | {"z.png": 5})
    given = {"class_names": ["Katze", "Hund"], "storage_options": {"token": "dummy-secret"}}
    with pytest.raises(jd.DataError, match="have no class") as error:
        jd.load(tmp_path, **given)
    call = next(line for line in str(error.value).splitlines() if "jd.load(" in line)
    assert "storage_options=storage_options" in call and "dummy-secret" not in str(error.value)
    assert eval(call, {"jd": jd, **given}).class_names == ("Katze", "Hund")


def test_the_url_of_one_split_has_the_classes_of_them_all(tmp_path, caplog):
    fsspec = pytest.importorskip("fsspec")
    put(tmp_path, pets("train") | {"val/dog/0.png": 1})
    fsspec.filesystem("memory").put(str(tmp_path), "/one-split", recursive=True)
    try:
        assert_true_labels(quiet_load(caplog, "memory://one-split/val"), [1])
    finally:
        fsspec.filesystem("memory").rm("/one-split", recursive=True)


def test_only_the_chosen_split_and_its_label_file_are_downloaded(tmp_path, cache_dir):
    fsspec = pytest.importorskip("fsspec")
    needed = {"train/a.png": 3, "train.csv": "a,3"}
    files = needed | {"train/a.xml": "box", "test/b.png": 4, "test.csv": "b,4"}
    fsspec.filesystem("memory").put(str(put(tmp_path / "d", files)), "/some/d", recursive=True)
    try:
        source = jd.load("memory://some/d", "train", labels="memory://some/d/train.csv")
    finally:
        fsspec.filesystem("memory").rm("/some", recursive=True)
    assert_true_labels(source, [3])
    held = {file.read_bytes() for file in cache_dir.rglob("*") if file.is_file()}
    assert [name for name in files if (tmp_path / "d" / name).read_bytes() in held] == [*needed]


def test_a_held_out_split_whose_neighbours_cannot_be_listed(tmp_path, caplog, monkeypatch):
    def scandir(path, scan=os.scandir):
        if str(path) == str(tmp_path):
            raise PermissionError(path)
        return scan(path)

    put(tmp_path, pets("train") | {"val/dog/0.png": 1})
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        (alone,) = refused(caplog, "without the splits beside", tmp_path / "val")
        assert_true_labels(quiet_load(caplog, tmp_path / "train"), [0, 1])
    assert alone.class_names == ("dog",)


def test_img2datasets_folders_are_not_classes(made, caplog):
    files = {f"0000{n}/0000{n}0000.png": n for n in range(2)}
    files |= {name.replace("png", "txt"): f"photo {n}" for name, n in files.items()}
    path = made(files | {f"0000{n}_stats.json": "{}" for n in range(2)})
    source = quiet_load(caplog, path, fields=["txt"])
    assert summary(source) == [0, 1] and source["txt"].tolist() == ["photo 0", "photo 1"]


def test_one_class(tmp_path, caplog):
    assert quiet_load(caplog, put(tmp_path / "x", {"faces/0.png": 0})).class_names == ("faces",)
    assert summary(quiet_load(caplog, put(tmp_path / "y", {"images/0.png": 3}))) == [3]


def test_a_split_that_cannot_be_read_is_named_for_that(tmp_path):
    with pytest.raises(jd.DataError, match="does not read.*1 .heic"):
        jd.load(put(tmp_path, pets("train") | {"val/dog/1.heic": ""}), "val")
