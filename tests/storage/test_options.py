"""Each key of `storage_options` has one effect, with and without `cache_bytes`, or is refused."""

import asyncio
import time

import aiobotocore.session
import botocore.session
import pytest
import vendors
from vendor_support import KEYS, KINDS, both_modes, loads, located, refusal

from jaxdata.io.clients import client_for
from jaxdata.io.web import WebCall


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return vendors.write_certificate(tmp_path_factory.mktemp("tls") / "server.pem")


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
