"""Runs SeaweedFS, a real S3 server, on 127.0.0.1 with dummy keys."""

import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
import botocore.config
import botocore.exceptions

KEY, SECRET, BUCKET = "dummy-key", "dummy-secret", "data"
_IDENTITIES = [
    {
        "name": "owner",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    },
    {"name": "anonymous", "actions": ["Read"]},
]
_PORTS = [
    f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def options(port: int) -> dict[str, str]:
    """The `storage_options` of the server, or of a proxy to it, at this port."""
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}


def client(port: int, retries: int = 5) -> Any:
    """A boto3 client, for putting data there without jaxdata."""
    return boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=options(port)["endpoint_url"],
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"max_attempts": retries}, max_pool_connections=16),
    )


@contextlib.contextmanager
def running(program: str, folder: Path) -> Iterator[int]:
    """Starts `weed` with its data in `folder`, makes the bucket, and gives the port of its S3."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        ports = {flag: one.getsockname()[1] for flag, one in zip(_PORTS, free, strict=True)}
    command = [program, "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.preStopSeconds=0"]
    command += ["-volume.max=200", "-master.volumeSizeLimitMB=2000", "-master.electionTimeout=1s"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    with (
        open(folder / "log.txt", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            _make_bucket(client(ports["-s3.port"], retries=0), process, folder / "log.txt")
            yield ports["-s3.port"]
        finally:
            process.kill()


def _make_bucket(s3: Any, process: subprocess.Popen, log: Path) -> None:
    """The server answers before it has settled, so it must take several objects in a row."""
    deadline, taken = time.monotonic() + 120, 0
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not s3.list_buckets()["Buckets"]:
                s3.create_bucket(Bucket=BUCKET)
            s3.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
            if (taken := taken + 1) == 10:
                return
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            taken = 0
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
