"""Policies, regions, credentials and uploads, against imitations of what the vendors document."""

import base64
import gzip
import json
import re
import time

import botocore.session
import pytest
import vendors
from servers import npz
from support import arrays, assert_same
from vendor_support import DATA, KEYS, KINDS, both_modes, loads, located, refusal

import jaxdata as jd
from jaxdata.io import clients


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
