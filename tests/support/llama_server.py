"""llama.cpp's server, on loopback."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from tests.support.harness import TIMEOUT

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on PATH"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# By default the cache and the attention are rounded to fp16.
_EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
_SMALL = ["--threads", "1", "--parallel", "1", "--ctx-size", "256", "--fit", "off", "--no-warmup"]


class Server:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def ask(self, path, **body):
        data = json.dumps(body).encode() if body else None
        with _DIRECT.open(f"{self._url}/{path}", data, TIMEOUT) as response:
            return json.load(response)

    def tokenize(self, text):
        return self.ask("tokenize", content=text, add_special=True)["tokens"]

    def complete(self, prompt, count, **options):
        """A greedy continuation, with its `content` and its `tokens`."""
        greedy = {"temperature": 0, "return_tokens": True, "cache_prompt": False}
        return self.ask("completion", prompt=prompt, n_predict=count, **greedy, **options)

    def chat(self, messages, count):
        request = {"messages": messages, "temperature": 0, "max_tokens": count}
        return self.ask("v1/chat/completions", **request)["choices"][0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(model):
    port, log = free_port(), model.with_suffix(".log")
    command = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        flags = ["--offline", *_EXACT, *_SMALL]
        process = subprocess.Popen([*command, *flags], stdout=output, stderr=output)
    try:
        server, deadline = Server(port), time.monotonic() + TIMEOUT
        while not _is_ready(server):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.02)
        yield server
    finally:
        process.kill()
        process.wait()


def _is_ready(server):
    with suppress(OSError):
        return server.ask("health")
    return False
