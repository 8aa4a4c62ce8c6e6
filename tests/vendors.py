"""Imitations of what Amazon S3, Google Cloud Storage and the Hugging Face Hub document."""

import base64
import datetime
import gzip
import hashlib
import http.server
import ipaddress
import json
import ssl
import threading
import types
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials


class Imitation(http.server.ThreadingHTTPServer):
    """Holds `objects`, and notes each request in `seen`. It also answers as a proxy.

    An answer is a status, headers and a body. `rule` may give one in place of the vendor's.
    """

    request_queue_size = 1024

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http{'s' * bool(certificate)}://127.0.0.1:{self.server_port}"
        self.objects, self.seen, self.rule = {}, [], lambda request: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Clients drop connections on purpose."""

    def answer(self, request):
        return self.content(request, request.path[1:])

    def content(self, request, key, **more):
        if (body := self.objects.get(key)) is None:
            return 404, {}, b""
        headers = {"ETag": f'"{hashlib.md5(body).hexdigest()}"', **more}
        if "Range" not in request.headers:
            return 200, headers, body
        first, last = request.headers["Range"].removeprefix("bytes=").split("-")
        part = body[int(first) : int(last or len(body)) + 1]
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}"
        return 206, headers, part


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        request = types.SimpleNamespace(
            method=self.command,
            host=self.headers["Host"],
            is_proxied=bool(url.scheme),
            target=url._replace(scheme="", netloc="").geturl(),
            path=unquote(url.path),
            query=dict(parse_qsl(url.query, keep_blank_values=True)),
            headers=self.headers,
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        self.server.seen.append(request)
        status, headers, body = self.server.rule(request) or self.server.answer(request)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


class Aws(Imitation):
    """The bucket "data". A key's secret is its name backwards, and botocore checks signatures."""

    region = "us-east-1"

    def error(self, status, code):
        body = f"<Error><Code>{code}</Code></Error>".encode()
        return status, {"x-amz-bucket-region": self.region}, body

    def answer(self, request):
        request.signer = None
        if "Authorization" in request.headers:
            fields = dict(
                x.strip(",").split("=") for x in request.headers["Authorization"].split()[1:]
            )
            request.signer, _, region, *_ = fields["Credential"].split("/")
            if region != self.region:
                return self.error(301, "PermanentRedirect")
            headers = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
            copy = AWSRequest(request.method, f"http://{request.host}{request.target}", headers)
            copy.context["timestamp"] = request.headers["x-amz-date"]
            auth = S3SigV4Auth(Credentials(request.signer, request.signer[::-1]), "s3", region)
            expected = auth.signature(auth.string_to_sign(copy, auth.canonical_request(copy)), copy)
            is_all = all(x in headers for x in request.headers if x.startswith("x-amz-"))
            if fields["Signature"] != expected or not is_all:
                return self.error(403, "SignatureDoesNotMatch")
        is_virtual = request.host.startswith("data.")
        key = request.path.removeprefix("" if is_virtual else "/data")[1:]
        return self.policy(request, key) or (
            self.content(request, key) if key else self.page(request)
        )

    def policy(self, request, key):
        return None

    def page(self, request):
        """Lists one key in each page."""
        after, prefix = request.query.get("continuation-token", ""), request.query["prefix"]
        keys = sorted(key for key in self.objects if key.startswith(prefix) and key > after)
        text = "<EncodingType>url</EncodingType>"
        for key in keys[:1]:
            body, escaped = self.objects[key], quote(key).replace("%20", "+")
            text += f"<Contents><Key>{escaped}</Key><Size>{len(body)}</Size>"
            text += f'<ETag>"{hashlib.md5(body).hexdigest()}"</ETag></Contents>'
            text += f"<NextContinuationToken>{key}</NextContinuationToken>"
        text += f"<IsTruncated>{str(len(keys) > 1).lower()}</IsTruncated>"
        return 200, {}, f"<ListBucketResult>{text}</ListBucketResult>".encode()


class Google(Imitation):
    """The bucket "data", in the JSON API. It grants the token "granted" to any service account."""

    def __init__(self, certificate=None):
        super().__init__(certificate)
        self.generations, self.gzipped, self.uploads = {}, set(), {}

    def answer(self, request):
        query = request.query
        if request.path == "/token":
            return 200, {}, b'{"access_token": "granted", "expires_in": 3600}'
        if request.path.startswith("/upload/"):
            return self.upload(request)
        if not (key := request.path.partition("/b/data/o/")[2]):
            after = query.get("pageToken", "")
            keys = sorted(k for k in self.objects if k.startswith(query["prefix"]) and k > after)
            page = {"items": [self.described(key) for key in keys[:2]]}
            return 200, {}, json.dumps(page | {"nextPageToken": keys[2:] and keys[1]}).encode()
        if key not in self.objects:
            return 404, {}, b""
        if request.method == "DELETE":
            del self.objects[key]
            return 204, {}, b""
        if query.get("alt") != "media":
            return 200, {}, json.dumps(self.described(key)).encode()
        headers = {"x-goog-generation": self.generations.get(key, 1)}
        if key in self.gzipped:  # It is unpacked on the way, and a range is ignored.
            return 200, headers, gzip.decompress(self.objects[key])
        return self.content(request, key, **headers)

    def described(self, key):
        body, generation = self.objects[key], str(self.generations.get(key, 1))
        md5 = base64.b64encode(hashlib.md5(body).digest()).decode()
        item = {"name": key, "size": str(len(body)), "generation": generation, "md5Hash": md5}
        return item | ({"contentEncoding": "gzip"} if key in self.gzipped else {})

    def upload(self, request):
        key, body = request.query["name"], request.body
        if request.method == "PUT":
            span, size = request.headers["Content-Range"].removeprefix("bytes ").split("/")
            body = self.uploads[key][: int(span.split("-")[0])] + body
            if len(body) < int(size):  # It need not keep all that it was sent.
                self.uploads[key] = body[:-7]
                return 308, {"Range": f"bytes=0-{len(body) - 8}"}, b""
        elif request.query["uploadType"] == "resumable":
            self.uploads[key] = b""
            return 200, {"Location": f"{self.url}{request.target}&upload_id=1"}, b""
        elif request.query.get("ifGenerationMatch") == "0" and key in self.objects:
            return 412, {}, b""
        self.objects[key], self.generations[key] = body, self.generations.get(key, 1) + 1
        return 200, {}, b"{}"


class Resolver(Imitation):
    """Redirects to `cdn` as the Hub does. A redirect works until `epoch` is raised."""

    def __init__(self, cdn):
        super().__init__()
        self.cdn, self.epoch = cdn, 0
        cdn.rule = lambda request: request.query["Expires"] != str(self.epoch) and (403, {}, b"")

    def answer(self, request):
        location = f"{self.cdn.url}/{request.path.rpartition('/')[2]}?Expires={self.epoch}&sig=hush"
        return 302, {"Location": location, "ETag": '"own"', "X-Linked-ETag": '"linked"'}, b""


def private_key():
    """A new RSA key, and its PEM text."""
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    return key, key.private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )


def write_certificate(path):
    """Writes a key and its self-signed certificate for 127.0.0.1."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization

    (key, text), now = private_key(), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(host, critical=False).sign(key, hashes.SHA256())
    path.write_bytes(text + signed.public_bytes(serialization.Encoding.PEM))
    return str(path)
