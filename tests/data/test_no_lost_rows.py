"""No flushed row is lost to a save, a fork or a second writer, and none to a forgotten flush."""

import os
import pickle
import shutil

import filelock
import numpy as np
import pytest
from servers import moto, no_pauses, s3
from support import python, source

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.data.source import roles_of, with_roles

__all__ = ["moto", "no_pauses", "s3"]


def values(path, **options):
    return jd.load(path, **options)["value"].tolist()


@pytest.mark.parametrize("part", [None, 3])
def test_nothing_is_saved_over_flushed_rows(tmp_path, part):
    root = tmp_path / "rows"
    target = root if part is None else root / "jaxdata.parts/3"
    jd.save(source(2), tmp_path / "other")
    with jd.writer(root, part=part) as out:
        out.append(value=[1, 2])
        with pytest.raises(jd.DataError, match="is open in a jd.writer"):
            jd.save(source(2), target)
    for save in (
        lambda: jd.save(source(2), target),
        lambda: jd.save([{"value": [7]}], target),
        lambda: jd.Shelf(target.parent).save(target.name, np.zeros(2)),
    ):
        with pytest.raises(jd.DataError, match="flushed, which are never replaced"):
            save()
    with pytest.raises(SystemExit, match="flushed, which are never replaced"):
        main(["pack", f"--data={tmp_path / 'other'}", f"--out={target}"])
    assert values(root) == [1, 2]


def test_a_save_that_a_writer_added_to_is_not_replaced(tmp_path):
    jd.save(jd.from_arrays(value=[1]), tmp_path)
    with jd.writer(tmp_path) as out:
        out.append(value=[2])
        with pytest.raises(jd.DataError, match="is open in a jd.writer"):
            jd.save(source(2), tmp_path)
    with pytest.raises(jd.DataError, match="never replaced"):
        jd.save(source(2), tmp_path)
    assert values(tmp_path) == [1, 2]


def test_nothing_is_saved_over_flushed_rows_in_a_bucket(s3, tmp_path):
    url, options = f"s3://{s3.name}/rows", {"storage_options": s3.options}
    with jd.writer(url, part=0, **options) as out:
        out.append(value=[1, 2])
    with jd.writer(tmp_path) as out:
        out.append(value=[3])
    for file in tmp_path.iterdir():
        s3.client.upload_file(str(file), s3.name, f"copy/{file.name}")
    keys = [x["Key"] for x in s3.client.list_objects_v2(Bucket=s3.name)["Contents"]]
    store = next(key for key in keys if "~" in key).rpartition("/")[0]
    for target in ("rows", store, "copy"):
        with pytest.raises(jd.DataError, match="never replaced"):
            jd.save(source(2), f"s3://{s3.name}/{target}", **options)
    assert values(url, **options) == [1, 2] and values(f"s3://{s3.name}/copy", **options) == [3]


@pytest.mark.parametrize("second_is_open", [False, True])
@pytest.mark.parametrize("has_flushed", [False, True])
def test_a_writer_whose_lock_was_taken_harms_no_row(tmp_path, has_flushed, second_is_open):
    first = jd.writer(tmp_path)
    if has_flushed:
        first.append(value=[1])
        first.flush()
    first.append(value=[2])
    (tmp_path / "jaxdata.lock").unlink()
    with jd.writer(tmp_path) as second:
        second.append(value=[7, 8, 9])
        second.flush() if second_is_open else second.close()
        for call in (lambda: first.append(value=[3]), first.flush, first.close):
            with pytest.raises(jd.DataError, match="was opened by another writer"):
                call()
    assert values(tmp_path) == [1] * has_flushed + [7, 8, 9]


def test_a_writer_goes_on_if_its_lock_was_only_removed(tmp_path):
    with jd.writer(tmp_path) as out:
        out.append(value=[1])
        (tmp_path / "jaxdata.lock").unlink()
        out.append(value=[2])
        with pytest.raises(jd.DataError, match="open in another writer"):
            jd.writer(tmp_path)
    assert values(tmp_path) == [1, 2]


@pytest.mark.parametrize("has_flushed", [False, True])
@pytest.mark.parametrize("second_flushes", [False, True])
def test_the_later_writer_keeps_the_part_where_locks_do_not_hold(
    tmp_path, monkeypatch, has_flushed, second_flushes
):
    monkeypatch.setattr(
        filelock.FileLock, "acquire", lambda self: open(self.lock_file, "a").close()
    )
    first = jd.writer(tmp_path)
    first.append(value=[1])
    if has_flushed:
        first.flush()
    first.append(value=[2])
    with jd.writer(tmp_path) as second:
        second.append(value=[7, 8])
        if second_flushes:
            second.flush()
        for call in (lambda: first.append(value=[3]), first.close):
            with pytest.raises(jd.DataError, match="was opened by another writer"):
                call()
    assert values(tmp_path) == [1] * has_flushed + [7, 8]


def test_a_flush_does_not_replace_a_manifest_that_is_not_its_own(tmp_path):
    out = jd.writer(tmp_path)
    out.append(value=[1])
    out.flush()
    backup = (tmp_path / "jaxdata.json").read_bytes()
    out.append(value=[2])
    out.flush()
    (tmp_path / "jaxdata.json").write_bytes(backup)
    out.append(value=[3])
    with pytest.raises(jd.DataError, match="was opened by another writer"):
        out.close()
    assert values(tmp_path) == [1]


def test_a_save_whose_lock_was_removed_leaves_a_writers_rows(tmp_path):
    def batches():
        yield {"value": [7]}
        (tmp_path / "jaxdata.lock").unlink()
        with jd.writer(tmp_path) as out:
            out.append(value=[1, 2])

    with pytest.raises(jd.DataError, match="never replaced"):
        jd.save(batches(), tmp_path)
    assert values(tmp_path) == [1, 2]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_linked_copies_grow_apart(tmp_path, link):
    def add(name, rows):
        with jd.writer(tmp_path / name) as out:
            out.append(value=rows)

    add("a", [1])
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=link)
    (tmp_path / "b/jaxdata.lock").unlink()
    add("b", [7])
    add("a", [2, 3])
    add("b", [8])
    assert values(tmp_path / "a") == [1, 2, 3] and values(tmp_path / "b") == [1, 7, 8]


def test_a_save_whose_files_were_cleared_away_leaves_the_earlier_one(tmp_path):
    jd.save([{"value": [1]}], tmp_path)
    earlier = set(tmp_path.iterdir())

    def batches():
        yield {"value": [7]}
        (file,) = set(tmp_path.glob("*.bin")) - earlier
        file.unlink()

    with pytest.raises(jd.DataError, match="was removed or cut short"):
        jd.save(batches(), tmp_path)
    assert values(tmp_path) == [1]


def test_a_buckets_writer_publishes_no_rows_that_were_cleared_from_the_cache(s3, cache_dir):
    url, options = f"s3://{s3.name}/rows", {"storage_options": s3.options}
    first = jd.writer(url, **options)
    first.append(value=[1])
    (lock,) = cache_dir.glob("upload-*/jaxdata.lock")
    lock.unlink()
    with jd.writer(url, **options) as second:
        second.append(value=[7])
        with pytest.raises(jd.DataError, match="was opened by another writer"):
            first.close()
    assert values(url, **options) == [7]


@pytest.mark.programs
def test_a_forked_child_is_refused_and_the_end_of_the_program_flushes(tmp_path, s3):
    program = f"""if True:
        import os, sys
        import jaxdata as jd
        out = jd.writer(sys.argv[1])
        out.append(value=[1, 2])
        if not os.fork():
            for call in (lambda: out.append(value=[9]), out.flush):
                try:
                    call()
                except jd.DataError as error:
                    print(error)
            with jd.writer(sys.argv[1], part=1) as own:
                own.append(value=[4])
            out.close()
            sys.exit()
        os.wait()
        print(jd.load(sys.argv[1])["value"].tolist())
        out.append(value=[3])
        remote = jd.writer(sys.argv[2], storage_options={s3.options!r})
        remote.append(value=[5])
    """
    *refusals, seen = python("-c", program, tmp_path, f"s3://{s3.name}/a").stdout.splitlines()
    assert len(refusals) == 2 and all("with a part of its own" in line for line in refusals)
    assert seen == "[4]" and values(tmp_path) == [1, 2, 3, 4]
    assert values(f"s3://{s3.name}/a", storage_options=s3.options) == [5]


def test_a_writer_is_not_sent_to_another_process(tmp_path):
    with jd.writer(tmp_path) as out, pytest.raises(jd.DataError, match="a part of its own"):
        pickle.dumps(out)


def test_roles_survive_a_save_a_pack_and_further_rows(tmp_path, s3):
    roles = {"parts": "mask", "where": "boxes"}
    batch = {
        "image": np.ones((2, 32, 32, 3), np.uint8),
        "parts": np.ones((2, 32, 32), np.uint8),
        "where": [np.zeros((n, 4), np.float32) for n in (1, 2)],
    }
    known = with_roles(jd.from_arrays(**batch), roles)
    for path, options in ((tmp_path / "a", {}), (f"s3://{s3.name}/a", s3.options)):
        jd.save(known, path, storage_options=options)
        for part in (None, 0):
            with jd.writer(path, part=part, storage_options=options) as out:
                out.append(**batch)
        grown = jd.load(path, storage_options=options)
        assert len(grown) == 6 and roles_of(grown) == roles_of(grown.subset([5])) == roles
    main(["pack", f"--data={tmp_path / 'a'}", f"--out={tmp_path / 'b'}", "--max_side=16"])
    assert roles_of(jd.load(tmp_path / "b")) == roles
