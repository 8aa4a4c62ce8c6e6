"""What is asked of the server, and what is kept on the disk. The server does the counting."""

import shutil
import types

import numpy as np
import pytest
from streaming_support import CROP, ROOMY, assert_same_batches, batches, disk_use, photos
from support import arrays, assert_same, python

import jaxdata as jd
from jaxdata.errors import DataError
from jaxdata.host import preparing
from jaxdata.io import lookahead, requests, row_cache
from jaxdata.store import entries

ROWS, ROW_BYTES = 2048, 32 * 32 * 3


@pytest.fixture
def url(web, tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 60)  # A busy machine must cause no retry.
    jd.save(jd.from_arrays(**arrays(ROWS, (32, 32, 3))), tmp_path / "set")
    return web.put_folder("set", tmp_path / "set")


@pytest.mark.parametrize(
    ("shuffle", "most_requests"), [(True, 256), (jd.BlockShuffle(block=32, window=8, lanes=8), 32)]
)
@pytest.mark.parametrize("start", [0, 11])
def test_a_host_fetches_its_own_rows(web, url, tmp_path, cache_dir, shuffle, most_requests, start):
    remote, limit = jd.load(url, cache_bytes=100_000), 100_000
    web.sent.clear()
    host = {"process_index": 5, "process_count": 8, "start": start}
    options = {"batch_size": 64, "shuffle": shuffle, "epochs": 1, "stream": host}
    found, stats = batches(remote, **options)
    assert_same_batches(found, batches(jd.load(tmp_path / "set"), **options)[0])
    assert sum(web.sent) == stats["fetched_bytes"] == (32 - start) * 8 * ROW_BYTES
    assert len(web.sent) == stats["requests"] <= most_requests
    assert limit - 2 * ROW_BYTES < disk_use(cache_dir) <= limit


@pytest.mark.programs
def test_later_epochs_and_other_processes_read_the_cache(web, url):
    remote = jd.load(url, cache_bytes=ROOMY)
    web.sent.clear()
    batches(remote, batch_size=256, epochs=3)
    assert sum(web.sent) == ROWS * ROW_BYTES
    web.sent.clear()
    script = f"import jaxdata as jd; print(jd.load({url!r}, cache_bytes={ROOMY})['image'].sum())"
    assert int(python("-c", script).stdout) == arrays(ROWS, (32, 32, 3))["image"].sum()
    assert sum(web.sent) < 2000  # Only the manifest.


def test_two_loads_that_fill_one_cache_keep_to_its_limit(url, cache_dir):
    loads = [jd.load(url, cache_bytes=500_000) for _ in range(2)]
    streams = [jd.Pipeline(x, batch_size=32, seed=n).as_numpy() for n, x in enumerate(loads)]
    expected = arrays(ROWS, (32, 32, 3))["image"]
    for batch in (next(stream) for _ in range(12) for stream in streams):
        np.testing.assert_array_equal(batch["image"], expected[batch["_index"]])
    for stream in streams:
        stream.close()
    assert 490_000 < disk_use(cache_dir) <= 500_000
    jd.load(url, cache_bytes=50_000)
    assert disk_use(cache_dir) <= 50_000


def test_damage_in_the_cache_is_fetched_again(url, cache_dir):
    expected = jd.load(url, cache_bytes=ROOMY)[:100]
    rows, arrays = list(cache_dir.rglob(row_cache.ROWS)), list(cache_dir.rglob("*.bin"))
    assert rows and arrays
    for file in rows + arrays:
        with open(file, "r+b") as opened:
            opened.write(bytes(range(200)))
    assert_same(jd.load(url, cache_bytes=ROOMY)[:100], expected)


@pytest.mark.parametrize("limit", [ROOMY, 200_000])
@pytest.mark.programs
def test_a_damaged_cached_row_is_counted_and_replaced(web, url, cache_dir, limit):
    remote, options = jd.load(url, cache_bytes=limit), {"batch_size": 256, "epochs": 1}
    expected, _ = batches(remote, **options)
    _, clean = batches(remote, **options)
    (rows,) = cache_dir.rglob(row_cache.ROWS)
    with open(rows, "r+b") as opened:
        opened.seek(ROW_BYTES - 1)
        opened.write(bytes(x ^ 1 for x in rows.read_bytes()[ROW_BYTES - 1 : ROW_BYTES + 1]))
    for damaged in (2, 0):
        found, stats = batches(remote, **options)
        assert_same_batches(found, expected)
        assert stats["retries"] == damaged
        assert stats["fetched_bytes"] == clean["fetched_bytes"] + damaged * ROW_BYTES


@pytest.mark.parametrize("kind", ["arrays", "photos"])
def test_an_answer_with_a_flipped_byte_is_fetched_again_and_not_cached(web, url, tmp_path, kind):
    local, options = jd.load(tmp_path / "set"), {"batch_size": 8, "epochs": 1, "host": CROP}
    if kind == "photos":
        jd.save(local := photos(tmp_path / "photos", 16), tmp_path / "pack")
        url = web.put_folder("pack", tmp_path / "pack")
    remote = jd.load(url, cache_bytes=ROOMY).subset(range(16))
    expected, _ = batches(local.subset(range(16)), **options)
    web.faults.append(
        lambda handler, body: handler.wfile.write(body[:-1] + bytes([~body[-1] % 256]))
    )
    for retries in (1, 0):
        found, stats = batches(remote, **options)
        assert_same_batches(found, expected)
        assert stats["retries"] == retries and bool(stats["requests"]) == bool(retries)


def test_the_cache_finds_every_row_as_its_table_grows_and_survives_a_damaged_one(tmp_path):
    random, caches = np.random.default_rng(0), [row_cache.RowCache(ROOMY) for _ in range(2)]
    for cache in caches:
        cache.open(tmp_path, ROOMY, afresh=False)
    keys = np.concatenate([np.arange(3000) << 16, random.integers(2**63, size=3000)]).astype("u8")
    rows = {key: random.bytes(1 + key % 50) for key in keys.tolist()}

    def found():
        entries = caches[0].find(keys).tolist()
        return [entry[2] and caches[0].read(*entry) for entry in entries]

    for turn, some in enumerate(np.split(keys, 20)):
        assert not caches[turn % 2].find(some)["length"].any()
        caches[turn % 2].keep(some, [rows[key] for key in some.tolist()])
    assert found() == list(rows.values())
    with open(tmp_path / row_cache.KEYS, "r+b") as table:
        table.write(random.bytes(100_000))
    assert all(not x or x == row for x, row in zip(found(), rows.values(), strict=True))
    caches[1].keep(keys, list(rows.values()))
    assert sum(x == row for x, row in zip(found(), rows.values(), strict=True)) > 4000


def test_new_data_at_the_url_replaces_the_cached_rows(web, url, tmp_path, cache_dir):
    jd.load(url, cache_bytes=ROOMY)[:]
    jd.save(jd.from_arrays(**arrays(16, (32, 32, 3), seed=1)), tmp_path / "set")
    web.put_folder("set", tmp_path / "set")
    assert_same(jd.load(url, cache_bytes=ROOMY)[:], arrays(16, (32, 32, 3), seed=1))
    assert disk_use(cache_dir) < 20 * ROW_BYTES
    assert [(entry.names, entry.outdated) for entry in entries.scan()] == [([url], None)]


def test_an_index_that_passes_the_limit_is_refused(url, cache_dir):
    with pytest.raises(DataError, match="needs at least.*cache_bytes=5,000. Raise cache_bytes"):
        jd.load(url, cache_bytes=5000)
    assert disk_use(cache_dir) == 0


def test_a_download_that_cannot_fit_names_the_option(web, monkeypatch):
    web.files["/a.npz"] = bytes(5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    with pytest.raises(DataError, match="needs 5,000 bytes.*cache_bytes=N"):
        jd.load(f"{web.url}/a.npz")
    assert web.gets == []


def test_runs_cover_their_rows_and_waste_little(monkeypatch):
    monkeypatch.setattr(lookahead, "LONGEST_REQUEST", 50_000)
    random = np.random.default_rng(0)
    for _ in range(50):
        lengths = random.integers(1000, 9000, 300)
        starts = np.cumsum(lengths + random.choice([0, 16, 200, 5000], 300)) - lengths
        places = np.sort(random.integers(0, 3, 300))
        firsts = lookahead._firsts_of_runs(starts, starts + lengths, places)
        runs = np.split(np.arange(300), firsts[1:])
        spans = [starts[run[-1]] + lengths[run[-1]] - starts[run[0]] for run in runs]
        assert all(len(set(places[run])) == 1 for run in runs)
        assert max(spans) < 59_000 and sum(spans) < 1.07 * lengths.sum()
        assert len(runs) < 150


@pytest.mark.programs
@pytest.mark.programs
def test_a_step_that_fetches_little_does_not_lift_the_limit_on_memory(web, url, monkeypatch):
    """The first step of this mix is of a local source, and so tells nothing about the others."""
    monkeypatch.setattr(preparing, "_LEAST_BYTES", limit := 128 * ROW_BYTES)
    sources = [jd.load(url, cache_bytes=100_000), jd.from_arrays(**arrays(9, (8, 8, 3)))]
    pipeline = jd.Pipeline(jd.mix(sources, [1, 1], rounding="step"), batch_size=8, epochs=1)
    web.sent.clear()
    with pipeline.as_numpy() as stream:
        assert next(stream)["_source"][0] == 1
        ahead, used = [], 0
        for batch in stream:
            used += ROW_BYTES * (batch["_mask"] & (batch["_source"] == 0)).sum()
            ahead.append(sum(web.sent) - used)
    assert max(ahead) < 2 * limit and ahead[-1] == 0


def test_the_buckets_of_a_mix_are_fetched_by_whole_blocks(web, url, monkeypatch):
    monkeypatch.setattr(preparing, "_LEAST_BYTES", 1)
    remote = jd.load(url, cache_bytes=ROOMY)
    buckets = [remote.subset(slice(n, n + 128)) for n in range(0, ROWS, 128)]
    data = jd.mix(buckets, [1] * len(buckets), rounding="step")
    _, stats = batches(data, shuffle=jd.BlockShuffle(block=8, window=4), epochs=1)
    assert stats["fetched_bytes"] == ROWS * ROW_BYTES and stats["requests"] < 1.2 * ROWS / 8
