"""Downloads from a web server that stalls, cuts the body, refuses and goes away."""

import gzip
import pickle
import re
import threading
import traceback

import numpy as np
import pytest
from servers import Web, cut, npz, stall
from support import arrays, assert_same

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.io import clients

DATA, OTHER = (arrays(300, (32, 32, 3), seed) for seed in (0, 1))
BODY = npz(DATA)
PIECE = 1 << 16


@pytest.fixture
def url(web):
    web.files["/a.npz"] = BODY
    return f"{web.url}/a.npz"


def starts(web):
    return [start for _, start in web.gets]


def test_only_silence_times_out(web, url):
    def trickle(handler, body):  # In all it takes longer than the timeout.
        for start in range(0, len(body), PIECE):
            handler.wfile.write(body[start : start + PIECE])
            web.stopped.wait(0.1)

    web.faults = [trickle]
    assert_same(jd.load(url, storage_options={"timeout": 1})[:], DATA)
    assert starts(web) == [0]


def test_a_stall_is_resumed_and_lasting_silence_is_named(web, url, monkeypatch):
    monkeypatch.setattr("jaxdata.io.web.SILENCE_SECONDS", 0.2)
    web.faults = [stall(0)] * 5
    with pytest.raises(jd.DataError, match="a.npz.*silent for 0.2 s"):
        jd.load(url)
    web.gets, web.faults = [], [stall(2 * PIECE)]
    assert_same(jd.load(url)[:], DATA)
    assert starts(web)[-1] == 2 * PIECE


def test_any_number_of_cuts_is_survived_while_bytes_arrive(web, url):
    web.faults = [cut(PIECE)] * 9
    assert_same(jd.load(url)[:], DATA)
    assert starts(web) == [n * PIECE for n in range(10)]


def test_a_later_load_continues_a_download_that_failed(web, url):
    web.faults = [cut(3 * PIECE)] + [502] * 6
    with pytest.raises(jd.DataError, match="a.npz.*502 Bad Gateway. Try again later"):
        jd.load(url)
    assert_same(jd.load(url)[:], DATA)
    assert starts(web)[-1] == 3 * PIECE


def test_a_server_without_ranges_is_read_from_the_start(web, url):
    web.ranges, web.faults = False, [cut(PIECE)] * 20
    with pytest.raises(jd.DataError, match="connection was cut"):
        jd.load(url)
    web.faults = [cut(2 * PIECE)] * 3
    assert_same(jd.load(url)[:], DATA)


@pytest.mark.parametrize("new", [OTHER, arrays(7)])
def test_a_file_that_changes_during_its_download_is_not_spliced(web, url, new):
    def replace(handler, body):
        web.files["/a.npz"] = npz(new)
        handler.wfile.write(body[:PIECE])

    web.faults = [replace]
    assert_same(jd.load(url)[:], new)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_overloaded_server_is_asked_again(web, url, status):
    web.head_status, web.faults = status, [status, status, 200, status]
    assert_same(jd.load(url)[:], DATA)


@pytest.mark.parametrize(("status", "advice"), [(403, "expired"), (404, "Check the URL")])
def test_a_refusal_is_not_tried_again(web, url, status, advice):
    web.head_status, web.faults = status, [status] * 5
    with pytest.raises(FileNotFoundError, match=f"{url}.*{status}.*{advice}"):
        jd.load(url)
    assert len(web.gets) == 1


@pytest.mark.parametrize("extra", [{"Content-Length": None}, {"Content-Encoding": "gzip"}])
def test_a_body_of_unknown_size_loads(web, url, extra):
    web.extra = extra
    web.files["/a.npz"] = gzip.compress(BODY, 1) if "Content-Encoding" in extra else BODY
    assert_same(jd.load(url)[:], DATA)


def test_the_last_copy_serves_only_if_asked_once_the_server_is_gone(web, url, caplog, monkeypatch):
    for data in (DATA, OTHER):
        web.files["/a.npz"] = npz(data)
        assert_same(jd.load(url)[:], data)
    jd.load(url)
    assert len(web.gets) == 2 and not caplog.text
    web.stop()
    with pytest.raises(jd.DataError, match="a.npz.*Connection refused.*out of date") as caught:
        jd.load(url)
    monkeypatch.setenv(*re.search(r"variable (\w+)=(\w+)", str(caught.value)).groups())
    assert_same(jd.load(url)[:], OTHER)
    assert not caplog.text
    with pytest.raises(FileNotFoundError, match="b.npz.*Connection refused"):
        jd.load(f"{web.url}/b.npz")


@pytest.mark.parametrize(
    ("path", "is_pinned"),
    [
        ("/a.npz?versionId=3", True),
        ("/a.npz?generation=17", True),
        (f"/resolve/{'5e' * 20}/a.npz", True),
        ("/a.npz?versionId=null", False),
        ("/resolve/main/a.npz", False),
    ],
)
def test_a_copy_of_a_fixed_version_needs_no_server(web, path, is_pinned):
    web.files[path] = web.files[path.partition("?")[0]] = BODY
    jd.load(web.url + path)
    web.stop()
    if is_pinned:
        assert_same(jd.load(web.url + path)[:], DATA)
    else:
        with pytest.raises(jd.DataError, match="JAXDATA_OFFLINE"):
            jd.load(web.url + path)


def test_a_pickled_source_needs_no_server_while_the_copy_has_its_version(web, url):
    old = pickle.dumps(jd.load(url))
    web.files["/a.npz"] = npz(OTHER)
    new = pickle.dumps(jd.load(url))
    web.stop()
    assert_same(pickle.loads(new)[:], OTHER)
    with pytest.raises(jd.DataError, match="is different"):
        pickle.loads(old)


def test_a_file_that_the_server_has_removed_is_not_served(web, url):
    jd.load(url)
    web.files.clear()
    with pytest.raises(FileNotFoundError, match="404"):
        jd.load(url)


def test_a_damaged_copy_is_fetched_again(url, cache_dir, capsys):
    for found_by_verify in (False, True):
        jd.load(url)
        next(cache_dir.rglob("a.npz")).write_bytes(npz(OTHER))
        if found_by_verify:
            main(["verify", "--cache"])
            assert "Damaged" in capsys.readouterr().out
        assert_same(jd.load(url)[:], DATA)


def test_the_proxy_of_the_environment_is_used(web, monkeypatch):
    origin = Web()
    origin.stop()
    web.files["/a.npz"] = BODY
    monkeypatch.setenv("HTTP_PROXY", web.url)
    assert_same(jd.load(f"{origin.url}/a.npz")[:], DATA)
    assert web.gets == [(f"{origin.url}/a.npz", 0)]


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Date={0}&X-Amz-Signature=hush{0}",
        "X-Goog-Signature=hush{0}",
        "AWSAccessKeyId=k&Expires={0}&Signature=hush{0}",
        "sv=1&se={0}&sig=hush{0}",
        "token=hush{0}",
    ],
)
def test_every_signature_shares_one_copy_and_none_is_shown(web, url, query, cache_dir, caplog):
    def signed(number):
        return f"{url.replace('://', '://me:hush-word@')}?{query.format(number)}"

    web.head_status = 403
    sources = [jd.load(signed(n), storage_options={"headers": {"A": "hush"}}) for n in (1, 2)]
    assert_same(sources[1][:], DATA)
    assert web.gets[-1][0].endswith(query.format(2)) and web.headers[-1]["A"] == "hush"
    assert len(list(cache_dir.rglob("*.npz"))) == 1
    web.faults = [403]
    with pytest.raises(jd.DataError) as refused:
        jd.load(signed(3))
    with pytest.raises(jd.DataError) as misspelt:
        jd.load(signed(3), lable_key="y")
    web.stop()
    with pytest.raises(jd.DataError, match=url) as gone:
        jd.load(signed(4))
    files = [file for file in cache_dir.rglob("*") if file.is_file()]
    errors = [traceback.format_exception(error.value) for error in (refused, misspelt, gone)]
    assert "hush" not in f"{errors} {sources} {caplog.text} {files}"
    assert not any(b"hush" in file.read_bytes() for file in files)


@pytest.mark.parametrize("path", ["/a.npz?id=", "/download?token="])
def test_a_query_that_chooses_the_file_is_no_signature(web, path):
    web.extra = {"ETag": None}
    web.files = {f"{path}1": BODY, f"{path}2": npz(OTHER)}
    assert_same(jd.load(f"{web.url}{path}1")[:], DATA)
    assert_same(jd.load(f"{web.url}{path}2")[:], OTHER)


def test_commands_show_no_secret(web, url, capsys):
    signed = f"{url}?a=1,2&sig=hush"
    main(["prepare", f"--data={signed},sample"])
    main(["verify", f"--data={signed}"])
    main(["cache"])
    said = capsys.readouterr().out
    assert web.gets[0][0].endswith("1,2&sig=hush") and said.count("Ready") == 2
    for mistake in (signed, '--options={"storage_options": {"secret": "hush"}'):
        with pytest.raises(SystemExit) as stopped:
            main(["prepare", "--data=sample", mistake])
        said += str(stopped.value)
    assert url in said and "hush" not in said


def test_parts_are_fetched_several_at_a_time_and_joined_in_order(web):
    together = threading.Barrier(3, timeout=30)
    parts = [arrays(5, seed=seed) for seed in range(3)]
    web.files = {f"/part-{n}.npz": npz(part) for n, part in enumerate(parts)}
    web.faults = [lambda handler, body: (together.wait(), handler.wfile.write(body))] * 3
    source = jd.load(web.url + "/part-{0..2}.npz")
    assert np.array_equal(source["image"], np.concatenate([part["image"] for part in parts]))
    assert len(web.gets) == 3


def test_loads_that_start_together_fetch_once(web, url):
    assert [len(source) for source in clients.each(jd.load, [url] * 3, 3)] == [300] * 3
    assert len(web.gets) == 1


def test_mistakes_are_refused_before_the_download(web, url):
    for spec, options, message in [
        (url, {"lable_key": "y"}, "no option 'lable_key'.*label_key"),
        (url, {"first_classes": 3}, "no option 'first_classes'"),
        (f"{web.url}/data", {"lable_key": "y"}, "option 'lable_key'"),
        (url, {"storage_options": {"header": {}}}, "no 'header' for HTTP"),
        (url, {"storage_options": "hush"}, "must be a dict, found str"),
        (url, {"class_names": "ab"}, "list of strings"),
    ]:
        with pytest.raises((jd.DataError, TypeError), match=message):
            jd.load(spec, **options)
    web.extra = {"Content-Length": 10**17}
    with pytest.raises(jd.DataError, match="a.npz needs 100,000,.* free. Set JAXDATA_CACHE"):
        jd.load(url)
    assert web.gets == []


def test_a_pickled_source_loads_its_url_on_a_machine_with_an_empty_cache(
    web, url, tmp_path, monkeypatch
):
    pickled = pickle.dumps(jd.load(url, storage_options={"headers": {"A": "b"}}))
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "elsewhere"))
    assert_same(pickle.loads(pickled)[:], DATA)
    assert [headers["A"] for headers in web.headers] == ["b", "b"]
    web.files["/a.npz"] = npz(OTHER)
    with pytest.raises(jd.DataError, match="changed since this source was pickled"):
        pickle.loads(pickled)


@pytest.mark.parametrize("streaming", [{}, {"cache_bytes": 1 << 20}])
@pytest.mark.parametrize(
    "options", [{"headers": "secret"}, {"headers": {"a": ["secret"]}}, {"timeout": "secret"}]
)
def test_an_option_of_the_wrong_type_is_named_without_its_value(web, options, streaming):
    with pytest.raises(jd.DataError, match=f"'{min(options)}' in storage_options must") as caught:
        jd.load(f"{web.url}/a.npz", storage_options=options, **streaming)
    assert "secret" not in str(caught.value)
