"""A web server and an S3 server on 127.0.0.1, for tests of downloads and uploads."""

import asyncio
import contextlib
import hashlib
import http.server
import io
import logging
import os
import threading
import types
import uuid
from urllib.parse import urlsplit

import numpy as np
import pytest

from jaxdata.io import requests


def npz(data):
    file = io.BytesIO()
    np.savez(file, **data)
    return file.getvalue()


class Web(http.server.ThreadingHTTPServer):
    """Serves `files` by path, also when it is asked as a proxy.

    Each GET takes the next of `faults`: a status, a status with one header's name and value, or a
    function that sends the body its own way.
    When those run out, `rule` picks the fault, given the handler.
    `gets` has the path and the first byte asked for, of every GET, and `sent` each body's size.
    """

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.gets, self.headers = {}, [], [], []
        self.head_status, self.ranges, self.extra = 200, True, {}
        self.stopped, self.rule = threading.Event(), lambda handler: 200
        self.sent, self.tags = [], {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def put_folder(self, prefix, folder):
        for file in filter(os.path.isfile, folder.rglob("*")):
            self.files[f"/{prefix}/{file.relative_to(folder)}"] = file.read_bytes()
        return f"{self.url}/{prefix}"

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer(self.server.head_status, lambda *_: None)

    def do_GET(self):
        self.server.gets.append((self.path, self.start()))
        self.server.headers.append(self.headers)
        fault = self.server.faults.pop(0) if self.server.faults else self.server.rule(self)
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            self.send_header(*fault[1:])
            return self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.answer(*((200, fault) if callable(fault) else (fault, cut(None))))

    def start(self):
        return int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0])

    def answer(self, status, send):
        files = self.server.files
        body = files.get(self.path, files.get(urlsplit(self.path).path))
        if status != 200 or body is None:
            return self.send_error(404 if status == 200 else status)
        if not (tag := self.server.tags.get(body)):
            tag = self.server.tags[body] = f'"{hashlib.md5(body).hexdigest()}"'
        if self.headers.get("If-Match", tag) != tag:
            return self.send_error(412)
        start = self.start() if self.server.ranges else 0
        if start and start >= len(body):
            return self.send_error(416)
        last = self.headers.get("Range", "").partition("-")[2] if self.server.ranges else ""
        stop = min(int(last) + 1, len(body)) if last else len(body)
        self.send_response(206 if start or last else 200)
        headers = {"ETag": tag, "Content-Length": stop - start, **self.server.extra}
        if start or last:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.server.sent += [stop - start] * (self.command == "GET")
        send(self, body[start:stop])


def cut(count):
    return lambda handler, body: handler.wfile.write(body[:count])


def flipped(at):
    return lambda handler, body: handler.wfile.write(
        body[:at] + bytes([body[at] ^ 4]) + body[at + 1 :]
    )


def stall(count):
    def send(handler, body):
        handler.wfile.write(body[:count])
        handler.server.stopped.wait(60)

    return send


@pytest.fixture
def no_pauses(monkeypatch):
    """Retries follow each other at once, and no proxy of the machine's is in the way."""
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def web(no_pauses):
    server = Web()
    yield server
    server.stop()


@pytest.fixture
def clock(monkeypatch):
    """Pauses take no real time. `now` is when the latest of them has ended."""
    clock, sleep = types.SimpleNamespace(now=0.0, pauses=[]), asyncio.sleep

    async def simulated(seconds):
        end = clock.now + seconds
        clock.pauses.append(seconds)
        await sleep(0.005)
        clock.now = max(clock.now, end)

    monkeypatch.setattr(asyncio, "sleep", simulated)
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0.5)
    return clock


class S3:
    """A new bucket on moto's server. `requests` has the method and key of each object request."""

    def __init__(self, endpoint, requests):
        import boto3

        self.name, self.endpoint, self.requests = f"b{uuid.uuid4().hex}", endpoint, requests
        self.url = f"s3://{self.name}"
        keys = {"key": "dummy-key", "secret": "dummy-secret"}
        self.options = {"endpoint_url": endpoint, **keys}
        self.client = boto3.client("s3", "us-east-1", None, True, None, endpoint, *keys.values())
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, body, **more):
        self.client.put_object(Bucket=self.name, Key=key, Body=body, **more)

    def put_folder(self, prefix, folder):
        for file in folder.rglob("*"):
            if file.is_file():
                self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())

    def keys(self):
        listed = self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        return [item["Key"] for item in listed]

    def fetched(self):
        """The keys that were read since the last call."""
        keys = {key for method, key in self.requests if method == "GET"}
        self.requests.clear()
        return sorted(keys)


@pytest.fixture(scope="module")
def moto():
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = DomainDispatcherApplication(create_backend_app)

    def watched(environ, respond):
        if key := environ["PATH_INFO"].lstrip("/").partition("/")[2]:
            server.requests.append((environ["REQUEST_METHOD"], key))
        if status := server.hook(environ["REQUEST_METHOD"], key):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        return application(environ, respond)

    server = make_server("127.0.0.1", 0, watched, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def s3(moto, no_pauses, monkeypatch):
    """A bucket. Set `moto.hook` to see each request first, and to answer it with a status."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    endpoint = f"http://127.0.0.1:{moto.server_port}"
    for name, value in {
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": endpoint,
        "MAX_ATTEMPTS": "1",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    moto.requests, moto.hook = [], lambda method, key: None
    return S3(endpoint, moto.requests)
