"""An imitation of the Hugging Face Hub on 127.0.0.1, after its documentation and its own client.

Like the Hub, it answers the API and `/resolve/` itself, and redirects to a second server for the
bytes, under URLs that expire.
"""

import hashlib
import http.server
import json
import re
import threading
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

TOKEN, OTHER_TOKEN = "hf_dummy_owner", "hf_dummy_stranger"
_REQUEST = re.compile(r"(/api)?/datasets/([^/]+/[^/]+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?")


class Hub(http.server.ThreadingHTTPServer):
    """`asked` has the kind of each request, and `busy` the kinds that are to get a 429 next."""

    request_queue_size = 1024

    def __init__(self, cdn):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.cdn = f"http://127.0.0.1:{self.server_port}", cdn
        self.commits, self.access, self.asked, self.busy, self.epoch = {}, {}, [], [], 0
        self.pause, cdn.rule = 0.01, self.judge
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def judge(self, request):
        """The status with which the second server answers."""
        signed = (f"?range={x}&epoch={self.epoch}" for x in ("", request.headers.get("Range")))
        return 200 if request.path.endswith(tuple(signed)) else 403

    def push(self, name, files, configs=None, revision="main", access="public"):
        """Makes a commit with just these files, and returns the data set's URL and the commit."""
        sha = hashlib.sha1(f"{len(self.commits)}".encode()).hexdigest()
        files = {".gitattributes": b"*.parquet filter=lfs", "README.md": b"# Data", **files}
        self.commits[name, revision] = self.commits[name, sha] = sha, files, configs
        self.access[name] = access
        self.cdn.files |= {f"/{oid(body)}": body for body in files.values()}
        return f"hf://datasets/{name}", sha


def oid(body):
    return hashlib.sha1(body).hexdigest()


def pointer(body):
    """What Git LFS records of a file. Small ones are in Git itself."""
    found = {"oid": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 130}
    return found if len(body) > 1000 else None


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, parts = self.server, urlsplit(self.path)
        _, name, kind, revision, path = _REQUEST.fullmatch(parts.path).groups()
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.asked.append(kind)
        if kind in hub.busy:
            hub.busy.remove(kind)
            return self.answer(429, {"RateLimit": '"api";r=0;t=0', "Retry-After": hub.pause})
        if token not in ("", TOKEN, OTHER_TOKEN):
            return self.answer(
                401, {"X-Error-Message": "Invalid credentials in Authorization header"}
            )
        access = hub.access.get(name)
        if not access or (access == "private" and token != TOKEN):
            return self.answer(*((404, {"X-Error-Code": "RepoNotFound"}) if token else (401, {})))
        if not (commit := hub.commits.get((name, unquote(revision)))):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        sha, files, configs = commit
        if kind == "revision":
            listed = [{"rfilename": k} for k in files][:3]  # The Hub may cut this list short.
            card = {"license": "mit"} | ({"configs": configs} if configs else {})
            return self.answer(
                200, {}, {"id": name, "sha": sha, "cardData": card, "siblings": listed}
            )
        if kind == "tree":
            page = int(parse_qs(parts.query).get("cursor", [0])[0])
            listed = [{"type": "directory", "path": "data", "oid": sha}]
            listed += [
                {"type": "file", "path": k, "size": len(x), "oid": oid(x), "lfs": pointer(x)}
                for k, x in files.items()
            ]
            more = {"Link": f'<{hub.url}{parts.path}?cursor={page + 2}>; rel="next"'}
            return self.answer(200, more if listed[page + 2 :] else {}, listed[page : page + 2])
        if access == "gated" and token != TOKEN:
            return self.answer(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        # A redirect is signed for the range that was asked for, if there was one.
        query = f"range={self.headers.get('Range', '')}&epoch={hub.epoch}"
        target = f"{hub.cdn.url}/{quote(oid(files[unquote(path)]))}?{query}"
        return self.answer(302, {"Location": target, "X-Repo-Commit": sha})

    def answer(self, status, headers, document=None):
        body = json.dumps({"error": "Refused"} if document is None else document).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(web, monkeypatch, tmp_path):
    """The Hub that `hf://` leads to, for a user without a token."""
    constants = pytest.importorskip("huggingface_hub.constants")
    server = Hub(web)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "ENDPOINT": server.url,
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.shutdown()
    server.server_close()
