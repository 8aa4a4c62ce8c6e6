"""Options, policies, throttling and redirects, against imitations of what the vendors document."""

import asyncio
import base64
import gzip
import json
import os
import pickle
import re
import threading
import time
import traceback

import aiobotocore.session
import botocore.session
import numpy as np
import pytest
import vendors
from servers import flipped, npz
from streaming_support import assert_same_batches, batches
from support import arrays, assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata.io import clients, requests
from jaxdata.io.clients import client_for
from jaxdata.io.objects import RemoteObject
from jaxdata.io.web import WebCall

DATA = arrays(64, (16, 16, 3))
KEYS = {"key": "hush-id", "secret": "di-hsuh"}
both_modes = pytest.mark.parametrize("mode", [{}, {"cache_bytes": 4000}], ids=["copy", "stream"])


@pytest.fixture
def start(no_pauses, monkeypatch, tmp_path):
    """Starts servers that have "set/a.npz". The machine's own credentials are out of reach."""
    for name in [x for x in os.environ if x.startswith(("AWS_", "GOOGLE_")) or "CA_BUNDLE" in x]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "NETRC", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    servers = []

    def start(kind, *arguments):
        servers.append(server := kind(*arguments))
        server.objects["set/a.npz"] = npz(DATA)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return vendors.write_certificate(tmp_path_factory.mktemp("tls") / "server.pem")


def loads(url, options, mode):
    assert_same(jd.load(url, storage_options=options, **mode)[:], DATA)


def refusal(url, options, mode, match):
    with pytest.raises(jd.DataError, match=match) as caught:
        jd.load(url, storage_options=options, **mode)[:]
    assert "hush" not in "".join(traceback.format_exception(caught.value, limit=0))


def session_of(key, make=botocore.session.Session):
    (session := make()).set_credentials(key, key[::-1])
    return session


def signer(name):
    return lambda request: request.signer == name


def header(name, value):
    return lambda request: request.headers[name] == value


def host(name):
    return lambda request: request.host == name and request.is_proxied


def is_signed_for_region(request):
    return "/us-east-1/" in request.headers["Authorization"]


REGION, ELSEWHERE = {"region_name": "us-east-1"}, {"AWS_DEFAULT_REGION": "eu-west-3"}
VPC = "bucket.vpce-1a-2b.s3.us-east-1.vpce.amazonaws.com"
CLIENT_KEYS = {"aws_access_key_id": "inner", "aws_secret_access_key": "renni"}
VIRTUAL = {"config_kwargs": {"s3": {"addressing_style": "virtual"}}}
# Each row has options, variables, and what must hold for every request. HERE is the server's URL.
S3_OPTIONS = {
    "anon": ({"anon": True}, {}, signer(None)),
    "key": (KEYS | {"token": "t"}, {}, header("x-amz-security-token", "t")),
    "variables": ({}, {}, signer("ambient")),
    "profile": ({"profile": "lab"}, {}, signer("lab")),
    "session": ({"session": session_of("mine")}, {}, signer("mine")),
    "client_kwargs": ({"client_kwargs": CLIENT_KEYS}, {}, signer("inner")),
    "endpoint_url": ({"endpoint_url": "HERE"}, {"AWS_ENDPOINT_URL_S3": "OTHER"}, signer("ambient")),
    "client_kwargs' endpoint_url": (
        {"client_kwargs": {"endpoint_url": "HERE"}},
        {"AWS_ENDPOINT_URL_S3": "OTHER"},
        signer("ambient"),
    ),
    "region_name": ({"client_kwargs": REGION}, ELSEWHERE, is_signed_for_region),
    "config_kwargs' region_name": ({"config_kwargs": REGION}, ELSEWHERE, is_signed_for_region),
    "endpoint of a profile": ({"profile": "lab"}, {"AWS_ENDPOINT_URL": ""}, signer("lab")),
    "VPC": ({"endpoint_url": f"http://{VPC}"}, {"HTTP_PROXY": "HERE"}, host(VPC)),
    "virtual": (
        VIRTUAL | {"endpoint_url": "http://s3.test"},
        {"HTTP_PROXY": "HERE"},
        host("data.s3.test"),
    ),
    "proxies": (
        {"endpoint_url": "http://s3.test", "config_kwargs": {"proxies": {"http": "HERE"}}},
        {"HTTP_PROXY": "OTHER"},
        host("s3.test"),
    ),
    "requester_pays": ({"requester_pays": True}, {}, header("x-amz-request-payer", "requester")),
    "signature_version": (
        {"config_kwargs": {"signature_version": botocore.UNSIGNED}},
        {},
        signer(None),
    ),
    "tuning": (
        {"cache_regions": True, "config_kwargs": {"request_checksum_calculation": "when_required"}},
        {},
        signer("ambient"),
    ),
}
GCS_OPTIONS = {
    "anon": ({"token": "anon"}, {}, header("Authorization", None)),
    "token": ({"token": "raw"}, {}, header("Authorization", "Bearer raw")),
    "endpoint_url": (
        {"token": "anon", "endpoint_url": "HERE"},
        {"STORAGE_EMULATOR_HOST": "OTHER"},
        bool,
    ),
    "project": (
        {"token": "raw", "requester_pays": True, "project": "ours"},
        {},
        lambda request: request.query["userProject"] == "ours",
    ),
    "requester_pays": (
        {"token": "raw", "requester_pays": "theirs", "project": "ours"},
        {},
        lambda request: request.query["userProject"] == "theirs",
    ),
}
WEB_OPTIONS = {
    "headers": ({"headers": {"X-Team": "vision"}}, {}, header("X-Team", "vision")),
    "netrc": ({}, {}, header("Authorization", "Basic bWU6c2VjcmV0")),
    "NO_PROXY": ({}, {"HTTP_PROXY": "OTHER", "NO_PROXY": "127.0.0.1"}, bool),
}
TABLES = {"s3": S3_OPTIONS, "gs": GCS_OPTIONS, "http": WEB_OPTIONS}
KINDS = {"s3": vendors.Aws, "gs": vendors.Google, "http": vendors.Imitation}


def located(scheme, server):
    """The URL of a server's file, and options that reach it."""
    if scheme == "http":
        return f"{server.url}/set/a.npz", {}
    login = KEYS if scheme == "s3" else {"token": "hush-token"}
    return f"{scheme}://data/set/a.npz", login | {"endpoint_url": server.url}


@pytest.mark.parametrize("scheme, name", [(x, name) for x in TABLES for name in TABLES[x]])
def test_each_option_has_one_effect_with_and_without_cache_bytes(
    start, monkeypatch, tmp_path, scheme, name
):
    server, other = start(KINDS[scheme]), start(KINDS[scheme])
    options, variables, holds = TABLES[scheme][name]

    def filled(value):
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        return {"HERE": server.url, "OTHER": other.url}.get(value, value)

    usual = dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"), "HERE")
    usual |= {"AWS_ACCESS_KEY_ID": "ambient", "AWS_SECRET_ACCESS_KEY": "tneibma"}
    for variable, value in filled(usual | variables).items():
        monkeypatch.setenv(variable, value)
    profile = f"aws_access_key_id=lab\naws_secret_access_key=bal\nendpoint_url={server.url}"
    (tmp_path / "AWS_CONFIG_FILE").write_text(f"[profile lab]\n{profile}")
    (tmp_path / "NETRC").write_text("machine 127.0.0.1 login me password secret")
    url = located(scheme, server)[0].removesuffix("/a.npz" * (scheme != "http"))
    for mode in ({}, {"cache_bytes": 4000}):
        monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / str(len(mode))))
        server.seen.clear()
        loads(url, filled(options), mode)
        assert all(map(holds, server.seen)) and not other.seen
        gets = [x for x in server.seen if x.method == "GET" and x.query.get("alt") != "json"]
        assert all("Range" in x.headers for x in gets if x.path.endswith(".npz")) == bool(mode)


@both_modes
@pytest.mark.parametrize("scheme", KINDS)
def test_the_timeout_applies_to_the_data(start, scheme, mode):
    url, options = located(scheme, server := start(KINDS[scheme]))
    server.rule = lambda x: x.method == "GET" and x.query.get("alt") != "json" and time.sleep(0.5)
    refusal(url, options | {"timeout": 0.04}, mode, "silent for 0.04 s")


@both_modes
def test_botocores_read_timeout_and_retries_apply_to_the_data(start, mode):
    url, options = located("s3", server := start(vendors.Aws))
    server.rule = lambda request: request.method == "GET" and time.sleep(0.5)
    config = {"read_timeout": 0.04, "retries": {"total_max_attempts": 1}}
    refusal(url, options | {"config_kwargs": config}, mode, "silent for 0.04 s")
    assert [request.method for request in server.seen].count("GET") <= 1


@pytest.mark.usefixtures("start")
@pytest.mark.parametrize(
    "options, origin",
    [
        ({"config_kwargs": {"use_fips_endpoint": True}}, "https://data.s3-fips.us-east-1"),
        ({"config_kwargs": {"use_dualstack_endpoint": True}}, "https://data.s3.dualstack.us-"),
        ({"client_kwargs": {"use_ssl": False}}, "http://data.s3."),
    ],
)
def test_options_choose_among_amazons_addresses(options, origin):
    (client := client_for("s3://data/a.npz", KEYS | options)).connect()  # This sends nothing.
    address = asyncio.run(client.prepare(WebCall("GET", client.path), {}))
    assert address.startswith(origin)


@both_modes
@pytest.mark.parametrize(
    "url, options, said",
    [
        ("s3://data/a.npz", {"kye": "hush"}, "no 'kye' for S3.*key"),
        ("s3://data/a.npz", {"config_kwargs": {"client_cert": "hush"}}, "no 'client_cert'"),
        ("s3://data/a.npz", {"s3_additional_kwargs": {"SSECustomerKey": "hush"}}, "no 'SSECus"),
        ("s3://data/a.npz", {"anon": "hush"}, "'anon' in storage_options must be True or False"),
        ("s3://data/a.npz", {"session": "hush"}, "'session' must be a session"),
        ("gs://data/a.npz", {"consistency": "md5"}, "no 'consistency' for GS"),
        ("gs://data/a.npz", {"token": "anon", "requester_pays": True}, "needs the 'project'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(start, url, options, said, mode):
    server = start(vendors.Imitation)
    refusal(url, options | {"endpoint_url": server.url}, mode, said)
    assert not server.seen


def test_a_session_of_aiobotocore_signs_as_its_own_user(start):
    session = session_of("mine", aiobotocore.session.AioSession)
    server = start(vendors.Aws)
    loads("s3://data/set/a.npz", {"endpoint_url": server.url, "session": session}, {})
    assert {request.signer for request in server.seen} == {"mine"}


@both_modes
@pytest.mark.parametrize("way", ["verify", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_authority_is_trusted_only_if_named(start, certificate, monkeypatch, way, mode):
    scheme = {"REQUESTS_CA_BUNDLE": "http", "SSL_CERT_FILE": "gs"}.get(way, "s3")
    url, options = located(scheme, server := start(KINDS[scheme], certificate))
    refusal(url, options, mode, "certificate is refused .self.signed.*SSL_CERT_FILE")
    assert not server.seen
    if way == "verify":
        options |= {"client_kwargs": {"verify": certificate}}
    else:
        monkeypatch.setenv(way, certificate)
    loads(url, options, mode)


@both_modes
@pytest.mark.parametrize("policy", ["requester pays", "one prefix", "GetObject alone"])
def test_narrow_policies_on_a_bucket_in_another_region(start, monkeypatch, policy, mode):
    server = start(vendors.Aws)
    server.region, server.objects["set/a b+é.npz"] = "eu-west-3", server.objects.pop("set/a.npz")
    allows = {
        "requester pays": lambda request, key: request.headers["x-amz-request-payer"],
        "one prefix": lambda request, key: request.query.get("prefix", key).startswith("set/"),
        "GetObject alone": lambda request, key: key in server.objects,
    }[policy]
    server.policy = lambda *asked: not allows(*asked) and server.error(403, "AccessDenied")
    monkeypatch.setenv("HTTP_PROXY", server.url)
    options = KEYS | {"use_ssl": False, "requester_pays": policy == "requester pays"}
    loads("s3://data/set" + "/a b+é.npz" * (policy == "GetObject alone"), options, mode)
    assert {request.host for request in server.seen[1:]} == {"data.s3.eu-west-3.amazonaws.com"}


@both_modes
def test_the_region_is_found_when_only_the_bucket_names_it(start, mode):
    url, options = located("s3", server := start(vendors.Aws))
    server.region = "eu-west-3"
    is_astray = lambda x: "/us-east-1/" in x.headers["Authorization"] and x.path != "/data/"  # noqa: E731
    server.rule = lambda request: is_astray(request) and (400, {}, b"")
    loads(url, options, mode)


@both_modes
@pytest.mark.parametrize("ending", ["", "/a.npz"])
def test_a_key_may_have_two_slashes_in_a_row(start, mode, ending):
    server = start(vendors.Aws)
    server.objects = {"runs//set/a.npz": npz(DATA)}
    loads(f"s3://data/runs//set{ending}", located("s3", server)[1], mode)


@pytest.mark.parametrize(
    "code, said", [("RequestTimeTooSkewed", "clock is wrong"), ("InvalidObjectState", "Restore it")]
)
def test_a_refusal_that_is_not_about_credentials_says_so(start, code, said):
    url, options = located("s3", server := start(vendors.Aws))
    server.rule = lambda request: request.method == "GET" and server.error(403, code)
    refusal(url, options, {}, said)


def test_a_download_without_a_checksum_is_made_again_once_if_it_is_damaged(web):
    web.extra["ETag"], web.files["/a.npz"] = '"no-md5"', npz(DATA)
    web.faults = [flipped(0)]
    loads(f"{web.url}/a.npz", {}, {})
    web.files["/b.npz"] = npz(DATA)[:-30]
    for _ in range(2):
        refusal(f"{web.url}/b.npz", {}, {}, "damaged")
    assert [path for path, _ in web.gets] == ["/a.npz", "/a.npz", "/b.npz", "/b.npz"]


@both_modes
def test_a_pack_loads_with_get_object_alone(start, tmp_path, mode):
    server = start(vendors.Aws)
    jd.save(jd.from_arrays(**DATA), tmp_path / "pack")
    server.objects = {f"pack/{x.name}": x.read_bytes() for x in (tmp_path / "pack").iterdir()}
    server.policy = lambda _, key: key not in server.objects and server.error(403, "AccessDenied")
    loads("s3://data/pack", located("s3", server)[1], mode)


@both_modes
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_credentials_that_expire_for_good_are_named(start, scheme, mode):
    url, options = located(scheme, server := start(KINDS[scheme]))
    said = b"<Error><Code>ExpiredToken</Code><Token-0>hush-token</Token-0></Error>"
    answer = (400, {}, said) if scheme == "s3" else (401, {}, b"")
    server.rule = lambda request: len(server.seen) > 1 and answer
    refusal(url, options, mode, "credentials have expired. Renew them")


def test_aws_credentials_are_renewed_during_a_job(start):
    server, names = start(vendors.Aws), iter(["first"])

    def fetch():
        name = next(names, "second")
        expiry = time.strftime(
            "%FT%TZ", time.gmtime(time.time() + (60 if name == "first" else 9999))
        )
        return {"access_key": name, "secret_key": name[::-1], "token": "t", "expiry_time": expiry}

    found = botocore.credentials.RefreshableCredentials.create_from_metadata(fetch(), fetch, "test")
    (session := botocore.session.Session()).get_credentials = lambda: found
    loads("s3://data/set", {"endpoint_url": server.url, "session": session}, {"cache_bytes": 4000})
    assert {request.signer for request in server.seen} == {"second"}


def test_the_key_of_a_service_account_gets_a_token(start, tmp_path, monkeypatch):
    server = start(vendors.Google)
    key = {"type": "service_account", "client_email": "a@b.test", "project_id": "ours"}
    key |= {"private_key": vendors.private_key()[1].decode(), "token_uri": f"{server.url}/token"}
    (file := tmp_path / "key.json").write_text(json.dumps(key))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    for token in (key, str(file), None):
        loads("gs://data/set", {"endpoint_url": server.url, "token": token}, {"cache_bytes": 4000})
    sent = {x.headers["Authorization"] for x in server.seen if x.path != "/token"}
    assert sent == {"Bearer granted"}


@both_modes
def test_access_is_the_scope_that_a_token_is_asked_for(start, mode):
    server = start(vendors.Google)
    key = {"type": "service_account", "client_email": "a@b.test", "project_id": "ours"}
    key |= {"private_key": vendors.private_key()[1].decode(), "token_uri": f"{server.url}/token"}
    loads("gs://data/set", {"endpoint_url": server.url, "token": key, "access": "read_only"}, mode)
    claims = re.search(rb"assertion=[\w-]+\.([\w-]+)", server.seen[0].body)[1]
    assert json.loads(base64.urlsafe_b64decode(claims + b"=="))["scope"].endswith(".read_only")


def test_a_new_generation_on_gcs_is_an_error(start):
    url, options = located("gs", server := start(vendors.Google))
    remote = jd.load(url, storage_options=options, cache_bytes=4000)
    server.generations["set/a.npz"] = 2
    with pytest.raises(jd.DataError, match=f"{url} has changed"):
        remote[19]


def test_an_object_that_gcs_unpacks_on_the_way(start):
    url, options = located("gs", server := start(vendors.Google))
    server.objects["set/a.npz"], server.gzipped = gzip.compress(npz(DATA)), {"set/a.npz"}
    refusal(url, options, {"cache_bytes": 4000}, "Content-Encoding: gzip.*without cache_bytes")
    loads(url, options, {})


def test_saves_and_writers_publish_to_gcs(start, monkeypatch):
    monkeypatch.setattr(clients, "PART_BYTES", 10_000)
    given = {"storage_options": located("gs", server := start(vendors.Google))[1]}
    for rows in (arrays(3), DATA):
        jd.save(jd.from_arrays(**rows), "gs://data/saved", **given)
    assert server.uploads and len(server.objects) == 1 + len(DATA) + 2
    with jd.writer("gs://data/written", **given) as out:
        out.append(**DATA)
    for name in ("saved", "written"):
        assert_same(jd.load(f"gs://data/{name}", **given)[:], DATA)


def test_a_server_may_take_long_over_a_short_request_while_it_keeps_answering(web):
    def trickle(handler, body):
        handler.rfile.read(5)
        for byte in body:
            handler.wfile.write(bytes([byte]))
            time.sleep(0.1)

    web.files["/join"], web.faults = b"12345678", [trickle]
    client = client_for(f"{web.url}/join", {"timeout": 0.5})
    assert client.ask(WebCall("GET", "/join", body=b"parts")).body == b"12345678"
    assert len(web.gets) == 1


def test_a_client_pickles_after_it_was_used(start):
    client = client_for(*located("s3", start(vendors.Aws)))
    file = RemoteObject(client, client.path, client.stat(client.path))
    assert file.read(5, 90) == pickle.loads(pickle.dumps(file)).read(5, 90) == npz(DATA)[5:90]


@needs_tensorflow
@pytest.mark.parametrize(
    "status, headers",
    [(429, {"Retry-After": "20"}), (429, {"RateLimit": '"resolvers";r=0;t=300'}), (503, {})],
)
def test_batches_are_unchanged_through_throttling_and_an_expiring_redirect(
    start, clock, status, headers
):
    hub = start(vendors.Resolver, cdn := start(vendors.Imitation))
    cdn.objects["a.npz"] = npz(DATA)
    options = {"headers": {"Authorization": "Bearer hush", "X-Key": "hush"}}
    remote = jd.load(f"{hub.url}/resolve/main/a.npz", storage_options=options, cache_bytes=2000)
    expiring, asked, served = cdn.rule, len(hub.seen), len(cdn.seen)

    def expire_twice(request):
        hub.epoch = 1 + (len(cdn.seen) - served > 12)
        return expiring(request)

    cdn.rule, hub.rule = expire_twice, lambda request: clock.now < 300 and (status, headers, b"")
    rows = range(0, 64, 2)  # Each of them is a request.
    found = batches(remote.subset(rows), epochs=3)[0]
    assert_same_batches(found, batches(jd.from_arrays(**DATA).subset(rows), epochs=3)[0])
    assert clock.now >= 300 and hub.epoch == 2
    assert len(hub.seen) - asked < 28 or not headers  # One for each pause, and none for a row.
    assert all(x.headers["Authorization"] == "Bearer hush" for x in hub.seen)
    assert not any("hush" in str(x.headers) for x in cdn.seen)


@both_modes
def test_a_redirect_within_a_server_keeps_the_headers_and_its_cookie(start, mode):
    server = start(vendors.Imitation)

    def share(request):
        if request.path == "/a.npz":
            return 302, {"Location": "set/a.npz", "Set-Cookie": "guest=1"}, b""
        is_known = (request.headers["Cookie"], request.headers["X-Key"]) == ("guest=1", "k")
        return not is_known and (403, {}, b"")

    server.rule = share
    loads(f"{server.url}/a.npz", {"headers": {"X-Key": "k"}}, mode)
    assert sum(request.path == "/a.npz" for request in server.seen) == 2


@pytest.mark.parametrize("url", ["http://127.0.0.1:port/a.npz?sig=hush", "http://[::1/a?sig=hush"])
def test_a_malformed_url_is_named(start, url):
    refusal(url, {}, {}, "valid")


def ranges_of(server, count):
    """Reads the first bytes of a server's file, with a request for each."""
    client = client_for(f"{server.url}/set/a.npz")
    file = RemoteObject(client, client.path, client.stat(client.path))
    with requests.Requests() as queue:
        queue.add(some := [requests.Request(file, n, n + 1) for n in range(count)])
        assert b"".join(one.result() for one in some) == npz(DATA)[:count]


def test_a_busy_server_gets_fewer_requests_at_a_time(start, clock):
    server, lock, at_once, counts = start(vendors.Imitation), threading.Lock(), [], []

    def busy(request):
        if request.method != "GET":
            return None
        with lock:
            at_once.append(None)
            counts.append(len(at_once))
            is_refused = len(counts) <= 70
        time.sleep(0.002)
        at_once.pop()
        return is_refused and (429, {"Retry-After": "10"}, b"")

    server.rule = busy
    ranges_of(server, 40)
    # The first 40 were sent before any answer came. Each later one waits for a pause of its own.
    assert counts[40:70] == [1] * 30 and clock.now >= 300


@pytest.mark.parametrize(
    "answer, least, most",
    [
        ((503, {}, b""), 3, 8),  # This is what stands in front of a dead server.
        ((404, {}, b""), 0, 0),
        ((429, {"Retry-After": "86400"}, b""), 0, 0),
        ((429, {"Retry-After": "100"}, b""), 900, 900),
        ((429, {}, b""), 600, 1200),
    ],
)
def test_patience_at_a_load_depends_on_the_answer(start, clock, answer, least, most):
    server = start(vendors.Imitation)
    server.rule = lambda request: answer
    refusal(f"{server.url}/set/a.npz", {}, {}, f"answered {answer[0]}")
    assert least <= clock.now <= most


def test_a_slow_link_carries_each_byte_once(web, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(requests, "_SLOWEST_BYTES_A_SECOND", 1e12)
    web.files["/index"] = body = np.random.default_rng(0).bytes(400_000)

    def slowly(handler, part):
        for at in range(0, len(part), 20_000):
            handler.wfile.write(part[at : at + 20_000])
            time.sleep(0.04)

    web.faults = [lambda handler, part: handler.wfile.write(part[:50_000]), slowly]
    client = client_for(f"{web.url}/index")
    assert RemoteObject(client, "/index", client.stat("/index")).read(0, len(body)) == body
    assert [first for _, first in web.gets] == [0, 50_000]
