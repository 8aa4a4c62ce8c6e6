"""Data sets in parts: their order and history, many of them, and writers that are killed."""

import itertools
import random

import numpy as np
import pytest
from support import ROOT, assert_rows, python, source

import jaxdata as jd
from jaxdata.data.growth import histories
from jaxdata.data.source import columns_of
from jaxdata.store import part_writers, reader


def add(path, part, **batch):
    with jd.writer(path, part=part) as out:
        out.append(**batch)


def test_parts_join_by_name_with_one_column_each(tmp_path):
    for number, part in enumerate([10, "b", 2, None, 10, "a", 2]):
        add(tmp_path, part, x=[number])
        (tmp_path / "job.log").write_text("A file of the user's does not stop the next job.")
    with jd.writer(tmp_path, part=0) as unflushed:
        unflushed.append(x=[-1])
        data = jd.load(tmp_path)
    assert data["x"].tolist() == [3, 2, 6, 0, 4, 5, 1]
    assert len(columns_of(data)["x"]) == 5
    with pytest.raises(jd.DataError, match="in parts, which is never replaced"):
        jd.save(source(2), tmp_path)


@pytest.mark.parametrize("part", ["../up", "a/b", "", ".", "jaxdata.flushes", -1, 1.5, True])
def test_a_part_is_a_number_or_a_plain_name(tmp_path, part):
    with pytest.raises((ValueError, TypeError), match="part must be"):
        jd.writer(tmp_path / "data", part=part)
    assert not list(tmp_path.iterdir())


def test_a_part_has_one_writer_at_a_time(tmp_path):
    with jd.writer(tmp_path, part=1) as out:
        out.append(x=[1])
        with pytest.raises(jd.DataError, match="open in another writer"):
            jd.writer(tmp_path, part="1")
    assert jd.load(tmp_path)["x"].tolist() == [1]


def test_a_part_that_is_unlike_the_others_cannot_spoil_the_data_set(tmp_path):
    racing = jd.writer(tmp_path, part=2)
    racing.append(x=["text"])
    add(tmp_path, 0, x=[1])
    for attempt in (lambda: add(tmp_path, 1, x=["text"]), racing.close):
        with pytest.raises(jd.DataError, match=r"'x' is text .* int32 \[\] in the other parts"):
            attempt()
    assert jd.load(tmp_path)["x"].tolist() == [1]


def test_a_part_with_only_empty_lists_takes_the_type_of_the_others(tmp_path):
    add(tmp_path, 0, tags=[[]], boxes=[[]])
    add(tmp_path, 1, tags=[["a"]], boxes=[[[0.5, 1.0]]])
    assert_rows(jd.load(tmp_path)["tags"], [[], ["a"]])
    assert [row.shape for row in jd.load(tmp_path)["boxes"]] == [(0, 2), (1, 2)]


def earlier_rows(source, count):
    runs, _ = next(histories(source, count, count))
    return np.array([row for start, stop in runs for row in range(start, stop)], int)


def test_the_rows_of_every_earlier_size_are_known(tmp_path, monkeypatch):
    def killed_before_the_rename(*arguments):
        raise KeyboardInterrupt

    chance, ids, seen = random.Random(0), itertools.count(), []
    for _ in range(30):
        part, batch = (
            chance.choice([None, 0, 1, 2]),
            list(itertools.islice(ids, chance.randint(1, 3))),
        )
        if seen and chance.random() < 0.3:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(part_writers.os, "replace", killed_before_the_rename)
                add(tmp_path, part, id=batch)
        else:
            add(tmp_path, part, id=batch)
        seen.append(jd.load(tmp_path)["id"])
    data = jd.load(tmp_path)
    odd = data.subset(data["id"] % 2 == 1)
    for then in seen:
        assert data["id"][earlier_rows(data, len(then))].tolist() == then.tolist()
        then = then[then % 2 == 1]
        assert odd["id"][earlier_rows(odd, len(then))].tolist() == then.tolist()


def test_the_stored_sample_opens_with_its_history():
    data = jd.load(ROOT / "tests/stored/parts-v2")
    assert data["text"].tolist() == ["b", "a", "c"]
    assert [earlier_rows(data, count).tolist() for count in (1, 2)] == [[1], [0, 1]]


def test_a_load_sees_one_moment(tmp_path, monkeypatch):
    def flushing_meanwhile(folder, **options):
        if folder.name == "1":
            add(tmp_path, 0, id=[2], text=["c"])
            add(tmp_path, 1, id=[3], text=["d"])
        return open_store(folder, **options)

    for part in (0, 1):
        add(tmp_path, part, id=[part], text=["ab"[part]])
    open_store, once = reader.open_store, iter([True, True])
    monkeypatch.setattr(
        reader,
        "open_store",
        lambda *a, **k: (flushing_meanwhile if next(once, False) else open_store)(*a, **k),
    )
    assert jd.load(tmp_path)["text"].tolist() == ["a", "b"]
    (tmp_path / "jaxdata.parts/jaxdata.flushes").unlink()
    assert jd.load(tmp_path)["id"].tolist() == [0, 2, 1, 3]


@pytest.mark.programs
def test_more_parts_than_open_files_load(tmp_path):
    program = """if True:
        import pickle, resource, shutil, sys, numpy as np, jaxdata as jd
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for n in range(100):
            batch = {"image": np.full((1, 2, 2, 3), n, np.uint8), "label": [n]}
            (np.savez if n % 2 else np.savez_compressed)(f"{sys.argv[1]}/{n}.npz", **batch)
            with jd.writer(f"{sys.argv[1]}/parts", part=n) as out:
                out.append(**batch)
        for spec in ("parts", "*.npz"):
            data = pickle.loads(pickle.dumps(jd.load(f"{sys.argv[1]}/{spec}")))
            batch = jd.Pipeline(data, batch_size=100, shuffle=False).resident().batch_at(0)
            print(batch["image"][:, 0, 0, 0].tolist() == data["label"].tolist() == [*range(100)])
    """
    assert python("-c", program, tmp_path).stdout.split() == ["True", "True"]


@pytest.mark.programs
def test_nothing_is_lost_or_doubled_under_random_kills(tmp_path):
    kills, rows = map(int, python("tests/storage/kill_writers.py", tmp_path, 0).stdout.split())
    assert kills == 40 and rows == len(jd.load(tmp_path)) > kills
    assert len(np.unique(jd.load(tmp_path)["id"])) == rows
