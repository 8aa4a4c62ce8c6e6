import os
import pickle

import numpy as np
import pytest
import support

import jaxdata as jd
from jaxdata import ops, splits

LABELS = np.repeat(np.arange(5), [100, 53, 200, 2, 145])
DATA = jd.from_arrays(label=LABELS, row=np.arange(500))
FOLDS = splits.kfold(DATA, 5, seed=0)
GREY = np.zeros((4, 4), np.uint8)


def rows(*sources):
    return sorted(row for source in sources for row in source["row"].tolist())


def write_folds(folder, folds, protocol=2):
    for number, fold in enumerate(folds):
        (folder / f"data_fold_{number}.pkl").write_bytes(pickle.dumps(fold, protocol))


@pytest.mark.parametrize("count", [2, 3, 7, 500])
def test_folds_hold_every_row_once_and_their_share_of_each_class(count):
    folds = splits.kfold(DATA, count, seed=1)
    assert len(folds) == count and rows(*folds) == list(range(500))
    found = np.array([np.bincount(fold["label"], minlength=5) for fold in folds])
    assert np.ptp(found.sum(axis=1)) <= 1
    assert (abs(found - np.outer(found.sum(axis=1), np.bincount(LABELS)) / 500) <= 1).all()


@pytest.mark.parametrize(("test_fold", "validation_fold"), [(0, 1), (1, 0), (4, 0)])
def test_the_lowest_other_fold_validates_and_only_training_loses_outliers(
    test_fold, validation_fold
):
    others = rows(*(f for k, f in enumerate(FOLDS) if k not in (test_fold, validation_fold)))
    assert rows(splits.novelty(FOLDS, test_fold=test_fold).train) == others
    train, validation, test = splits.novelty(FOLDS, test_fold=test_fold, inliers={0, 4})
    assert rows(train) == [row for row in others if LABELS[row] in (0, 4)]
    assert rows(validation) == rows(FOLDS[validation_fold])
    assert rows(test) == rows(FOLDS[test_fold])


@pytest.mark.parametrize(
    ("share", "inliers", "outliers"),
    [(0, 20, 0), (0.1, 20, 2), (0.5, 20, 20), (0.8, 20, 80), (0.9, 9, 80), (1, 0, 80)],
)
def test_outlier_share_drops_rows_and_repeats_none(share, inliers, outliers):
    roles = splits.novelty(FOLDS, test_fold=2, inliers=0, outlier_share=share)
    for part, fold in ((roles.validation, FOLDS[0]), (roles.test, FOLDS[2])):
        assert np.bincount(part["label"] != 0, minlength=2).tolist() == [inliers, outliers]
        assert rows(part) == sorted(set(rows(part)) & set(rows(fold)))
    assert len(roles.train) == 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_fold": 5}, "test_fold must be from 0 to 4"),
        ({"inliers": [0, 7]}, r"inliers=\[0, 7\].*\[0 1 2"),
        ({"inliers": []}, r"inliers=\[\]"),
        ({"inliers": "cat"}, "found 'cat'"),
        ({"outlier_share": 0.5}, "needs inliers="),
        ({"inliers": 0, "outlier_share": 50}, "outlier_share must be from 0.0 to 1.0"),
        ({"inliers": 0, "outlier_share": 0.001}, "20 inliers and 80 outliers, too few"),
        ({"folds": FOLDS[:2]}, "Give 3 or more"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        splits.novelty(**{"folds": FOLDS, "test_fold": 0, **options})


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_fold_files_load_in_number_order_as_grey_images(tmp_path, protocol):
    data = [support.arrays(3, (32, 32), seed) for seed in range(11)]
    pairs = [list(zip(fold["label"], fold["image"], strict=True)) for fold in data]
    write_folds(tmp_path, pairs, protocol)
    folds = splits.load_folds(tmp_path)
    for fold, expected in zip(folds, data, strict=True):
        support.assert_same(fold[:], expected | {"image": expected["image"][..., None]})
    test = splits.novelty(folds, test_fold=10).test
    pipeline = jd.Pipeline(test, batch_size=3, shuffle=False, device=[ops.to_float()])
    image = pipeline.on_device(pipeline.batch_at(0))["image"]
    np.testing.assert_allclose(image, data[10]["image"][..., None] / 255, rtol=1e-6)


def test_a_rewritten_fold_is_read_again(tmp_path):
    for label in (1, 2):
        write_folds(tmp_path, [[(label, GREY)]])
        assert splits.load_folds(tmp_path)[0]["label"].tolist() == [label]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": 1}, "holds dict"),
        ([], "holds no rows"),
        ([(0, GREY), 3], "row 1 is int, not a pair"),
        ([(GREY, 0)], r"row 0 is \(uint8 \[4, 4\], int\)"),
        ([(0, GREY), (1, GREY[:2])], r"row 1 is \(int, uint8 \[2, 4\]\)"),
        ([(0, GREY / 2)], "Pixels must be uint8"),
        ([(2**32 + 5, GREY)], "holds 4294967301"),
    ],
)
def test_bad_fold_files_are_named(tmp_path, content, message):
    write_folds(tmp_path, [[(0, GREY)], content])
    with pytest.raises(jd.DataError, match=f"data_fold_1.pkl.*{message}"):
        splits.load_folds(tmp_path)


def test_a_missing_fold_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no data_fold_0.pkl"):
        splits.load_folds(tmp_path)
    write_folds(tmp_path, [[(0, GREY)]] * 3)
    (tmp_path / "data_fold_1.pkl").unlink()
    with pytest.raises(FileNotFoundError, match=r"no data_fold_1.pkl; found the folds \[0, 2\]"):
        splits.load_folds(tmp_path)


def test_code_in_a_fold_file_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_folds(tmp_path, [[(0, MakesFolder())]])
    with pytest.raises(jd.DataError, match="data_fold_0.pkl.*never run"):
        splits.load_folds(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_labels_that_are_names_have_one_number_in_all_folds(tmp_path):
    write_folds(tmp_path, [[("vole", GREY)], [("otter", GREY), (None, GREY), ("vole", GREY)]])
    folds = splits.load_folds(tmp_path)
    assert [fold["label"].tolist() for fold in folds] == [[1], [0, -1, 1]]
    assert folds[0].class_names == ("otter", "vole")
