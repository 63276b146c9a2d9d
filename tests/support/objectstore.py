"""S3 servers on loopback, and fixtures that run a test on a disk and on each of them.

A test module asks for the fixtures with `from objectstore import bucket, folder  # noqa: F401`.
"""

import atexit
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import fsspec
import pytest

from xlatrain.runs.folder import RunFolder

SERVERS = ["moto", pytest.param("seaweedfs", marks=pytest.mark.slow)]
BUCKET = "runs"
KEY = "testing"


@dataclass(frozen=True)
class Store:
    url: str
    env: dict[str, str]


@contextmanager
def object_store(server="moto"):
    """Yield an unused s3:// URL and the environment that reaches it, set in this process too."""
    endpoint = _shared_server(server)
    with pointing_at(endpoint) as env:
        yield Store(f"s3://{BUCKET}/{uuid.uuid4().hex}", env)


@contextmanager
def pointing_at(endpoint):
    env = {
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    # fsspec reads its variables once, when it is imported.
    settings = {"s3": {"endpoint_url": endpoint}}
    with mock.patch.dict(os.environ, env), mock.patch.dict(fsspec.config.conf, settings):
        yield env


@pytest.fixture(params=SERVERS)
def bucket(request):
    """An unused folder in each object store."""
    with object_store(request.param) as store:
        yield RunFolder(store.url)


@pytest.fixture(params=["disk", *SERVERS])
def folder(request, tmp_path):
    """An unused folder on the disk and in each object store."""
    if request.param == "disk":
        yield RunFolder(str(tmp_path / "run"))
    else:
        with object_store(request.param) as store:
            yield RunFolder(store.url)


@contextmanager
def failing_reads():
    """Puts a proxy before the store. It cuts a GET's answer off for each True in the list yielded.

    The clients' own retries are turned off, so that xlatrain's are what is tested.
    """
    upstream = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    cuts = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            with closing(HTTPConnection(upstream)) as store:
                store.request(self.command, self.path, headers=dict(self.headers))
                answer = store.getresponse()
                body = answer.read()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                self.send_header(name, value)
            self.end_headers()
            is_cut = self.command == "GET" and "?" not in self.path and cuts and cuts.pop(0)
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

        do_HEAD = do_GET

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server,
        pointing_at(f"http://127.0.0.1:{server.server_port}"),
        mock.patch("s3fs.S3FileSystem.retries", 1),
        mock.patch("xlatrain.data.io.download.PAUSES_BEFORE_RETRIES", (0, 0, 0)),
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield cuts
        finally:
            server.shutdown()


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@functools.cache
def _shared_server(server):
    """Start a server that lasts as long as this process, since starting takes seconds."""
    if server == "seaweedfs" and not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    home = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    port, *spare_ports = free_ports(8)
    if server == "moto":
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    else:
        command = _seaweedfs_command(home, port, spare_ports)
    log = home / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=home, stdout=output, stderr=output)
    cleanup.enter_context(process)
    cleanup.callback(process.kill)

    endpoint = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + 120
    with pointing_at(endpoint):
        while not _is_ready(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
    return endpoint


def _is_ready(port):
    try:
        socket.create_connection(("127.0.0.1", port)).close()
        s3 = fsspec.filesystem("s3", skip_instance_cache=True)
        s3.makedirs(BUCKET, exist_ok=True)
        s3.pipe_file(f"{BUCKET}/ready", b"ready")
    except OSError:
        return False
    return True


def _seaweedfs_command(home, port, spare_ports):
    identity = {
        "name": KEY,
        "credentials": [{"accessKey": KEY, "secretKey": KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ["master.port", "volume.port", "filer.port"]
    listeners = [*services, *(f"{name}.grpc" for name in [*services, "s3.port"])]
    return [
        *("weed", "server", f"-dir={home}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=32"),
        *("-s3", f"-s3.port={port}", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *(f"-s3.config={home}/s3.json", f"-s3.localSocket={home}/s3.sock"),
        f"-filer.localSocket={home}/filer.sock",
        *(f"-{name}={spare}" for name, spare in zip(listeners, spare_ports, strict=True)),
    ]
