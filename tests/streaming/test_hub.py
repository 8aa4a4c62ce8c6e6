"""`hf://` against an imitation of the Hub. The reference is the same images as local files."""

import io
import json
import pickle
import re
import zipfile

import numpy as np
import pytest
from hub_support import OTHER_TOKEN, TOKEN
from image_support import encode, picture
from servers import flipped
from streaming_support import CROP, ROOMY, assert_same_batches, batches, disk_use

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.errors import DataError

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

NAMES = ["cat", "dog", "eel"]
FILES = [encode(picture(130 + row % 7, 140, row), quality=90) for row in range(24)]
SPLITS = [{"split": x, "path": f"data/{x}-*"} for x in ("train", "validation")]
CONFIGS = [{"config_name": "default", "data_files": SPLITS}]
BOTH = pytest.mark.parametrize("limit", [None, ROOMY])


def shard(rows, **options):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": NAMES}}
    table = pa.table(
        {
            "image": [{"bytes": FILES[row], "path": f"{row}.jpg"} for row in rows],
            "label": [row % 3 for row in rows],
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, file := io.BytesIO(), row_group_size=4, **options)
    return file.getvalue()


def usual():
    return {
        "data/train-00000-of-00002-f1e2d3c4b5a69788.parquet": shard(range(8)),
        "data/train-00001-of-00002-0a1b2c3d4e5f6071.parquet": shard(range(8, 16)),
        "data/validation-00000-of-00001.parquet": shard(range(16, 24)),
    }


def assert_has(source, rows, folder):
    for row in rows:
        (folder / f"{row}.jpg").write_bytes(FILES[row])
    local = jd.from_files([folder / f"{x}.jpg" for x in rows], label=np.array(rows) % 3)
    assert len(source) == len(local)
    for found, expected in zip(source["image"], local["image"], strict=True):
        np.testing.assert_array_equal(found, expected)
    assert source["label"].tolist() == local["label"].tolist()
    return local


@BOTH
@pytest.mark.parametrize("configs", [CONFIGS, None])
def test_splits_and_class_names_with_and_without_a_card(hub, tmp_path, limit, configs):
    url, commit = hub.push("me/pets", usual(), configs)
    train = jd.load(url, cache_bytes=limit)
    assert_has(train, range(16), tmp_path)
    assert train.class_names == tuple(NAMES) and f"{url}@{commit}" in repr(train)
    assert_has(jd.load(url, "val", cache_bytes=limit), range(16, 24), tmp_path)
    assert_has(jd.load(f"{url}/data/val*", cache_bytes=limit), range(16, 24), tmp_path)
    with pytest.raises(DataError, match="no split 'test'"):
        jd.load(url, "test", cache_bytes=limit)


def test_a_stream_asks_the_hub_once_for_each_file_until_its_redirect_expires(hub, web, tmp_path):
    url, _ = hub.push("me/pets", usual(), CONFIGS, access="private")
    hub.busy += ["revision", "revision", "resolve"]
    remote = jd.load(url, cache_bytes=20_000, storage_options={"token": TOKEN})
    expected, _ = batches(assert_has(remote, range(16), tmp_path), host=CROP, epochs=2)
    for renewed in (0, 2):
        assert_same_batches(batches(remote, host=CROP, epochs=2)[0], expected)
        assert hub.asked.count("revision") == 3 and hub.asked.count("resolve") == 3 + renewed
        hub.epoch += 1
    assert not any("Authorization" in headers for headers in web.headers)


@pytest.mark.parametrize("has_index", [False, True])
def test_batches_outlast_five_minutes_of_429s_an_expired_redirect_and_a_flipped_byte(
    hub, web, clock, tmp_path, has_index
):
    """Without an index, it takes the checksums of pages to see a flip within a JPEG."""
    data = shard(range(16), write_page_checksum=not has_index)
    url, _ = hub.push("me/pets", {"train.parquet": data})
    index = {"index": str(tmp_path / "index")} if has_index else {}
    if has_index:
        main(["index", url, f"--out={tmp_path / 'index'}"])
    remote = jd.load(url, cache_bytes=ROOMY, **index)
    hub.pause, hub.busy, hub.epoch = 30, ["resolve"] * 10, 1
    faults = iter([flipped(len(FILES[0]) - 200)])
    web.rule = lambda request: next(faults, 200) if hub.judge(request) == 200 else 403
    found, _ = batches(remote, host=CROP, epochs=2, shuffle=False)
    local = assert_has(remote, range(16), tmp_path)
    assert_same_batches(found, batches(local, host=CROP, epochs=2, shuffle=False)[0])
    assert clock.now >= 300 and not list(faults)


@BOTH
def test_the_endpoint_is_an_option(hub, monkeypatch, limit):
    url, _ = hub.push("me/pets", usual(), CONFIGS)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.cdn.url)
    assert len(jd.load(url, cache_bytes=limit, storage_options={"endpoint": hub.url})) == 16


@BOTH
def test_a_saved_folder_on_the_hub_keeps_its_own_splits(hub, tmp_path, limit):
    datasets, saved = pytest.importorskip("datasets"), tmp_path / "saved"
    rows = datasets.Dataset(pq.read_table(io.BytesIO(shard(range(6)))))
    datasets.DatasetDict(train=rows, extra=rows.select([4, 2])).save_to_disk(saved)
    files = {str(x.relative_to(saved)): x.read_bytes() for x in saved.rglob("*.*")}
    source = jd.load(hub.push("me/saved", files)[0], "extra", cache_bytes=limit)
    assert_has(source, [4, 2], tmp_path)
    assert source.class_names == tuple(NAMES)


def test_a_load_reads_no_image(hub, web):
    url, _ = hub.push("me/pets", {"data/train-0.parquet": (data := shard([*range(24)] * 20))}, None)
    assert len(jd.load(url, cache_bytes=ROOMY)) == 480
    assert sum(web.sent) < len(data) / 4


@BOTH
def test_a_source_keeps_its_commit_and_other_files_commits_cost_nothing(hub, web, tmp_path, limit):
    url, first = hub.push("me/pets", usual(), CONFIGS)
    assert_has(jd.load(url, cache_bytes=limit), range(16), tmp_path)
    hub.push("me/pets", usual() | {"README.md": b"# Better words"}, CONFIGS)
    web.sent.clear()
    assert_has(old := jd.load(url, cache_bytes=limit), range(16), tmp_path)
    assert sum(web.sent) < 2000
    state = jd.Pipeline(old, batch_size=4, host=CROP).state_at(3)

    hub.push("me/pets", {"data/train-0.parquet": shard(range(8, 24))}, CONFIGS)
    assert_has(pickle.loads(pickle.dumps(old)), range(16), tmp_path)
    assert_has(new := jd.load(url, cache_bytes=limit), range(8, 24), tmp_path)
    with pytest.raises(ValueError, match="different pipeline"):
        jd.Pipeline(new, batch_size=4, host=CROP).state_at(state)
    again = jd.load(f"{url}@{first}", cache_bytes=limit)
    assert jd.Pipeline(again, batch_size=4, host=CROP).state_at(state) == state


def test_configs_choose_their_files(hub, tmp_path):
    files = {"a/x.parquet": shard([0, 1, 2]), "a/y.parquet": shard([3, 4]), "z.parquet": shard([6])}
    configs = [
        {"config_name": "listed", "data_files": ["z.parquet", "./a/*"]},
        {"config_name": "inside", "data_dir": "a", "data_files": "y.*"},
        {"config_name": "odd", "data_files": [{"split": "part.one", "path": ["**/x.parquet"]}]},
    ]
    url, _ = hub.push("me/many", files, configs)
    for config, rows in {"listed": [6, 0, 1, 2, 3, 4], "inside": [3, 4], "odd": [0, 1, 2]}.items():
        assert_has(jd.load(url, config=config, cache_bytes=ROOMY), rows, tmp_path)
    for config in (None, "other"):
        with pytest.raises(DataError, match=re.escape("['listed', 'inside', 'odd'] with config=")):
            jd.load(url, config=config)
    hub.push("me/many", files, [configs[0], configs[1] | {"default": True}])
    assert_has(jd.load(url), [3, 4], tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "train.parquet test.parquet figures/a.jpg examples/b.jpg",
        "data/train-00000-of-00001.parquet data/test_ood-00000-of-00001-abcdef01.parquet x.parquet",
        "my_train_file.parquet dev.parquet eval-0.parquet latest.parquet",
        "data/v1/en/training/a.parquet data/v1/en/training/test.parquet data/v1/en/val2/a.parquet",
        "default/train-part0/0.parquet default/train-part1/0.parquet default/test/0.parquet",
        "data/shard_10.parquet data/shard_2.parquet data/pretrained.parquet .hidden/0.parquet",
    ],
)
def test_without_a_card_the_splits_are_those_that_datasets_finds(hub, tmp_path, names):
    reference = pytest.importorskip("datasets.data_files")
    names, root = names.split(), tmp_path / "repository"
    files = {x: FILES[0] if "jpg" in x else shard([n, n + 8]) for n, x in enumerate(names)}
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(files[name])
    url, _ = hub.push("me/bare", files)
    for split, globs in reference.get_data_patterns(str(root)).items():
        paths = reference.DataFilesList.from_patterns(globs, str(root))
        places = [names.index(path.removeprefix(f"{root}/")) for path in paths]
        source = jd.load(url, str(split), cache_bytes=ROOMY)
        assert_has(source, [row for n in places for row in (n, n + 8)], tmp_path)


def test_folders_that_may_be_configs_are_not_joined(hub, tmp_path):
    files = {"a/train/0000.parquet": shard([0, 1]), "b/train/0000.parquet": shard([2, 3])}
    url, _ = hub.push("me/two", files)
    with pytest.raises(DataError, match="several sets of shards"):
        jd.load(url, cache_bytes=ROOMY)
    assert_has(jd.load(url, config="b", cache_bytes=ROOMY), [2, 3], tmp_path)


@pytest.mark.parametrize("glob", ["data/*", "data/**", "**.parquet"])
def test_a_cards_glob_gives_the_shards_without_their_company(hub, tmp_path, glob):
    files = {"data/0.parquet": shard([0, 1]), "data/state.json": b"{}", "data/a.jpg": FILES[5]}
    url, _ = hub.push("me/mixed", files, [{"config_name": "default", "data_files": glob}])
    assert_has(jd.load(url, cache_bytes=ROOMY), [0, 1], tmp_path)


@BOTH
def test_loose_images_load_as_their_folder(hub, tmp_path, limit):
    files = {f"{'ab'[x > 5]}/{NAMES[x % 3]}/{x}.jpg": FILES[x] for x in range(9)}
    splits = [{"split": "train", "path": "a/**"}, {"split": "test", "path": "**/0.jpg"}]
    url, _ = hub.push("me/loose", files, [{"config_name": "default", "data_files": splits}])
    assert_has(jd.load(url, cache_bytes=limit), [0, 3, 1, 4, 2, 5], tmp_path)
    with pytest.raises(DataError, match="some of the images.*3.jpg"):
        jd.load(url, "test", cache_bytes=limit)


def test_a_repository_of_zips_says_how_to_load_them(hub, tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for row in range(3):
            archive.writestr(f"{NAMES[row]}/{row}.jpg", FILES[row])
    url, _ = hub.push("me/zipped", {"data/train.zip": file.getvalue()})
    with pytest.raises(DataError, match="path of a zip"):
        jd.load(url)
    assert_has(jd.load(f"{url}/data/train.zip"), range(3), tmp_path)


def test_a_script_is_never_run_and_the_advice_loads(hub, tmp_path):
    url, _ = hub.push("me/old", {"old.py": b"raise SystemExit", "data.zip": b"PK"})
    converted = {"plain/train/0000.parquet": shard(range(6)), "plain/test/0000.parquet": shard([7])}
    hub.push("me/old", converted, revision="refs/convert/parquet")
    with pytest.raises(DataError, match="script, which is never run") as caught:
        jd.load(url)
    advice = re.search("'(hf://.*)'", str(caught.value))[1]
    assert_has(jd.load(advice, cache_bytes=ROOMY), range(6), tmp_path)
    assert_has(jd.load(advice, "test", config="plain"), [7], tmp_path)


@BOTH
@pytest.mark.parametrize(
    ("access", "token", "said"),
    [
        ("gated", None, "is gated.*Accept its terms at http.*me/pets and then run `hf auth login`"),
        ("gated", OTHER_TOKEN, "is gated.*with the account of your token"),
        ("private", None, "is private or does not exist.*HF_TOKEN"),
        ("private", OTHER_TOKEN, "does not exist for the account of your token"),
        ("public", "hf_dummy_revoked", "refuses your token"),
    ],
)
def test_a_refusal_says_why(hub, tmp_path, cache_dir, monkeypatch, limit, access, token, said):
    url, _ = hub.push("me/pets", usual(), CONFIGS, access=access)
    with pytest.raises(DataError, match=said) as caught:
        jd.load(url, cache_bytes=limit, storage_options={"token": token})
    assert "hf_dummy" not in str(caught.value)
    (tmp_path / "token").write_text(TOKEN)
    source = jd.load(url, cache_bytes=limit)
    assert len(source) == 16
    kept = [x.read_bytes() for x in cache_dir.rglob("*") if x.is_file()] + [pickle.dumps(source)]
    assert not any(b"hf_dummy" in data for data in kept)


@pytest.mark.parametrize(
    ("ending", "files", "configs", "said"),
    [
        ("@v2", {}, None, "has no revision 'v2'"),
        ("s", {}, None, "private or does not exist"),
        ("/nothing.parquet", {}, None, "nothing is there"),
        ("", {"data/train-00000-of-00002.parquet": b"x"}, CONFIGS, "lacks.*00001-of-00002"),
        ("", {"data/train-00000-of-00002.parquet": b"x"}, None, "lacks.*00001-of-00002"),
        ("", {}, CONFIGS, "no file that matches 'data/train-"),
        ("", {}, [{"config_name": "a", "data_files": [{"path": "*"}]}], "not as the Hub defines"),
        ("", {}, "text", "not as the Hub defines"),
    ],
)
def test_what_is_missing_is_named(hub, cache_dir, ending, files, configs, said):
    url, _ = hub.push("me/pets", files, configs)
    with pytest.raises(DataError, match=said):
        jd.load(url + ending, cache_bytes=ROOMY)
    assert "resolve" not in hub.asked and disk_use(cache_dir) < 1000


def test_a_download_is_held_against_the_hubs_checksum(hub, web, tmp_path):
    url, _ = hub.push("me/pets", {"train.parquet": shard(range(8))})
    web.extra["ETag"] = '"no-md5"'
    web.rule = lambda request: 200 if request.headers["Range"] else flipped(9000)
    with pytest.raises(DataError, match="failed its server's checksum"):
        jd.load(url)
    faults = iter([flipped(9000)])
    web.rule = lambda request: 200 if request.headers["Range"] else next(faults, 200)
    assert_has(jd.load(url), range(8), tmp_path)
    assert not list(faults)


def test_the_hubs_token_is_not_sent_to_gcs(hub, web, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", web.url)
    url, _ = hub.push("me/pets", usual(), CONFIGS)
    with pytest.raises(DataError, match="both the Hub and GCS.*HF_TOKEN"):
        jd.load(url, index="gs://data/index", storage_options={"token": TOKEN})
    assert not web.gets and not hub.asked


def test_a_download_of_a_named_commit_serves_when_the_hub_is_down(hub, tmp_path):
    url = "@".join(hub.push("me/pets", usual(), CONFIGS))
    jd.load(url)
    hub.busy += ["revision"] * 50
    assert_has(jd.load(url), range(16), tmp_path)
    assert len(hub.busy) == 48


def test_a_download_serves_offline_and_nothing_is_written(hub, tmp_path, monkeypatch):
    url, _ = hub.push("me/pets", usual(), CONFIGS)
    with pytest.raises(DataError, match="cannot be written.*hf upload"):
        jd.save(jd.load(url), f"{url}/saved")
    hub.asked.clear()
    monkeypatch.setenv("JAXDATA_OFFLINE", "1")
    assert_has(jd.load(url), range(16), tmp_path)
    assert not hub.asked
