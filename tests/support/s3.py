"""A real S3 server on loopback (`rclone serve s3`), and a proxy that adds latency and faults."""

import http.client
import os
import re
import shutil
import socket
import struct
import subprocess
import threading
import time
import uuid
from collections import namedtuple
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
BUCKET = "bucket"
FAULTS = ("500", "503", "reset", "short body", "stall")

Request = namedtuple("Request", "method path range")
Folder = namedtuple("Folder", "url path proxy")


@contextmanager
def serving_s3(root, etags=True):
    """Serve each folder in `root` as a bucket, and yield the port. Requests must be signed.

    For an ETag, rclone hashes the whole file at every request. Serve large files without.
    """
    command = [
        *("rclone", "serve", "s3", str(root), "--addr", "127.0.0.1:0", "--config", os.devnull),
        *("--auth-key", f"{ACCESS_KEY},{SECRET_KEY}", "--dir-cache-time", "0s"),
        *("--etag-hash", "CRC32" if etags else ""),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ports = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in server.stderr)
            port = int(next(filter(None, ports))[1])
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield port
        finally:
            server.kill()


class Proxy(ThreadingHTTPServer):
    """A proxy to a loopback port. It waits `latency` seconds before each answer.

    `fault(request)` returns one of `FAULTS` or an HTTP status as text, or None to pass the request.
    """

    request_queue_size = 1024

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target, self.url = port, f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.latency, self.fault = 0.0, lambda request: None
        self.requests, self.body_sizes = [], []

    def handle_error(self, request, client_address):
        """Stay quiet when a client hangs up."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.target)
        try:
            super().handle()
        finally:
            self.upstream.close()

    def forward(self):
        proxy, request = self.server, Request(self.command, self.path, self.headers["Range"])
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        proxy.requests.append(request)
        fault = proxy.fault(request)
        time.sleep(proxy.latency)
        if fault == "stall":
            with suppress(OSError):
                self.connection.recv(1)  # until the client gives up
        if fault in ("stall", "reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return self.connection.close()
        if fault and fault.isdigit():
            return self.answer(int(fault), [("Content-Length", "0")], b"")
        self.upstream.request(self.command, self.path, sent, dict(self.headers))
        response = self.upstream.getresponse()
        body = response.read()
        headers = [pair for pair in response.getheaders() if pair[0] != "Transfer-Encoding"]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(body))))
        if fault == "short body":
            body, self.close_connection = body[: len(body) // 2], True
        proxy.body_sizes.append(len(body))
        return self.answer(response.status, headers, body)

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


def s3_environment(endpoint):
    """The variables that point a client at `endpoint`, and away from any real account."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The folder behind `s3://bucket`, and the proxy in front of its server."""
    pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("rclone, the S3 server, is not on PATH")
    root = tmp_path_factory.mktemp("s3")
    (root / BUCKET).mkdir()
    with serving_s3(root) as port, Proxy(port) as proxy:
        yield root / BUCKET, proxy


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path_factory):
    """An empty folder in S3. A file written to `s3.path / NAME` is the object `{s3.url}/NAME`."""
    import fsspec

    (bucket, proxy), name = s3_server, uuid.uuid4().hex
    (bucket / name).mkdir()
    for variable in [key for key in os.environ if key.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(variable)
    for variable, value in s3_environment(proxy.url).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    proxy.reset()
    yield Folder(f"s3://{BUCKET}/{name}", bucket / name, proxy)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
