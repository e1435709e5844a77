"""Inputs behind URLs: a real S3 server, a web server, and a stand-in for the Hub's API."""

import gzip
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from megatron.errors import UserError
from megatron.preprocessing import blocks, preprocess, remote
from megatron.preprocessing.files import input_files
from megatron.preprocessing.reading import TextCorpus
from megatron.storage import retries
from megatron.tasks.reading import read_records
from tests.preprocessing.commands import BYTES, deepy, documents, refused, write_texts

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
PREPROCESS = f"preprocess {BYTES} --overwrite --output-prefix p --input"
TEXTS = [f"text {number} " * 20 for number in range(60)]


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(remote, "RANGE_BYTES", 4000)
    monkeypatch.setattr(remote, "AHEAD_BYTES", 12000)
    monkeypatch.setattr(retries, "RETRY_SECONDS", 1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


def write_corpus(folder):
    write_texts(folder / "a/x.jsonl", TEXTS)
    (folder / "a.json.gz").write_bytes(gzip.compress(json.dumps([{"text": "array"}]).encode()))
    (folder / "b,[1].csv").write_text("\n".join(["text", *TEXTS]))
    parquet.write_table(pa.table({"text": TEXTS}), folder / "c.parquet", 7, compression="none")
    feather.write_feather(pa.table({"text": TEXTS}), folder / "d.feather", "uncompressed")
    shutil.make_archive(folder / "e", "zip", folder / "a")
    write_texts(folder / ".cache/x.jsonl", ["hidden"])
    (folder / "README.md").write_text("About")


def read(source):
    said = deepy(f"{PREPROCESS} {source}")
    return documents("p_text_document"), re.findall(r"^(.*); the first is", said, re.MULTILINE)


def test_a_folder_a_glob_and_a_file_give_what_the_disk_gives(s3):
    write_corpus(s3.path)
    for part in ("", "/", "/**/*.jsonl", "/[a-c]*", "/c.parquet"):
        assert read(f"'{s3.url}{part}'")[0] == read(f"'{s3.path}{part}'")[0], part
    assert read(s3.url) == read(s3.path) and len(documents("p_text_document")) == 301
    refused(f"{PREPROCESS} {s3.url}/gone", f"there is no file {s3.url}/gone")
    refused(f"{PREPROCESS} s3://user:pass,word@bucket/a", "^error: a URL must not hold a password")


def test_shards_and_the_other_readers_take_urls(s3):
    write_corpus(s3.path)
    for shard in range(2):
        deepy(f"preprocess {BYTES} --input {s3.url} --output-prefix shards/p --shard {shard}/2")
    deepy("merge-data --input shards --output-prefix merged")
    assert documents("merged") == read(s3.path)[0]
    for name, source in [("disk", s3.path), ("store", s3.url)]:
        deepy(f"train-tokenizer --input {source}/a --vocab-size 270 --output {name}.json")
    assert Path("disk.json").read_text() == Path("store.json").read_text()
    (records,) = read_records(input_files([f"{s3.url}/a"]), ["text"])
    assert records[-1] == (f"{s3.url}/a/x.jsonl, line 60", {"text": TEXTS[-1]})


def test_a_saved_data_set_is_streamed(s3):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(s3.path, num_shards=2)
    assert read(s3.url) == (TEXTS, [])


def test_failed_requests_are_repeated(s3):
    write_texts(s3.path / "a.jsonl", TEXTS)
    faults = iter(["500", "reset", "short body"])
    s3.proxy.fault = lambda request: next(faults, None) if request.range else None
    assert read(s3.url)[0] == TEXTS and next(faults, None) is None


@pytest.mark.parametrize("name", ["y.jsonl", "y.csv", "y.parquet", "y.tar"])
def test_an_outage_is_never_skipped_as_bad_input_and_the_job_resumes(s3, name, monkeypatch):
    for module in (blocks, preprocess):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1000)
    write_corpus(Path("all"))
    shutil.make_archive("all/f", "tar", "all/a")
    (s3.path / "x.jsonl").write_bytes(Path("all/a/x.jsonl").read_bytes())
    shutil.copy(max(Path("all").rglob(f"*{Path(name).suffix}")), s3.path / name)
    s3.proxy.fault = lambda r: "403" if name in r.path and "=4000-" in (r.range or "") else None
    with pytest.raises(SystemExit, match="2"):
        deepy(f"{PREPROCESS} {s3.url} --skip-bad")
    s3.proxy.reset()
    assert "resuming after" in deepy(f"{PREPROCESS} {s3.url} --skip-bad")
    assert documents("p_text_document") == read(s3.path)[0]


def test_a_job_starts_again_if_a_finished_object_was_replaced(s3):
    write_texts(s3.path / "a.jsonl", ["old"])
    (s3.path / "b.jsonl").write_text("junk")
    with pytest.raises(SystemExit, match="2"):
        read(s3.url)
    write_texts(s3.path / "a.jsonl", ["new"])
    write_texts(s3.path / "b.jsonl", ["b"])
    assert read(s3.url)[0] == ["new", "b"]


def test_an_object_that_is_replaced_while_it_is_read_stops_the_job(s3):
    write_texts(s3.path / "a.jsonl", TEXTS)
    (file,) = input_files([s3.url])
    file.read_range(0)
    write_texts(s3.path / "a.jsonl", TEXTS[::-1])
    with pytest.raises(UserError, match=r"a\.jsonl changed while it was being read"):
        file.read_range(1)


def test_small_files_are_requested_ahead_but_not_without_bound(s3):
    for number in range(60):
        (s3.path / f"{number:02}.py").write_text(str(number))
    files, counter, together = input_files([s3.url]), itertools.count(), threading.Barrier(8)
    s3.proxy.reset()
    s3.proxy.fault = lambda request: next(counter) < 8 and together.wait(20) < 0
    texts = TextCorpus(files, stated="text").texts()
    assert next(texts) == "0" and not together.broken
    assert len(s3.proxy.requests) <= remote.AHEAD_REQUESTS
    assert list(texts) == list(map(str, range(1, 60))) and len(s3.proxy.requests) == 60


class Web(SimpleHTTPRequestHandler):
    """The working folder, with byte ranges. The server's `errors` are answered first."""

    def send_head(self):
        if status := next(self.server.errors, None):
            return self.send_error(status)
        if "Range" not in self.headers:
            return super().send_head()
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        content = Path(self.translate_path(self.path)).read_bytes()[start : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return io.BytesIO(content)


@pytest.fixture
def web():
    pytest.importorskip("aiohttp")
    write_texts("web/a.jsonl", TEXTS)
    with ThreadingHTTPServer(("127.0.0.1", 0), Web) as server:
        server.errors, server.url = iter([]), f"http://127.0.0.1:{server.server_port}/web"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_a_web_server_gives_files_and_globs_and_its_index_is_no_corpus(web):
    write_texts("web/b.jsonl", ["b"])
    assert read(f"{web.url}/a.jsonl")[0] == TEXTS
    assert read(f"'{web.url}/*.jsonl'")[0] == [*TEXTS, "b"]
    refused(f"{PREPROCESS} {web.url}/", "is a web page")
    refused(f"{PREPROCESS} {web.url}/gone.jsonl", "there is no file")
    web.errors = itertools.repeat(403)
    refused(f"{PREPROCESS} {web.url}/a.jsonl", "cannot read .*403")


def test_a_web_servers_outage_is_retried_and_a_replaced_file_is_noticed(web):
    web.errors = iter([503] * 2)
    (file,) = input_files([f"{web.url}/a.jsonl"])
    web.errors = iter([503] * 2)
    assert file.read_range(0) == Path("web/a.jsonl").read_bytes()[:4000]
    write_texts("web/a.jsonl", TEXTS[::-1])
    os.utime("web/a.jsonl", (1, 1))
    with pytest.raises(UserError, match="changed while it was being read"):
        file.read_range(1)


class Hub(BaseHTTPRequestHandler):
    """The calls of the Hub's API that `HfFileSystem` makes, for the data set owner/name."""

    def entry(self, path):
        kind = "directory" if path.is_dir() else "file"
        name = str(path.relative_to("hub"))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": name}

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.calls.append(url.path)
        _, call, name = re.split(r"/(tree|resolve)/main/?|$", unquote(url.path), maxsplit=1)
        path = Path("hub", name)
        if not path.exists() or (call == "tree" and path.is_file()):
            return self.answer(404, b"{}", **{"X-Error-Code": "EntryNotFound"})
        if call == "resolve":
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self.answer(206, path.read_bytes()[start : last + 1])
        paths = path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()
        content = list(map(self.entry, paths)) if call else {"id": "owner/name"}
        return self.answer(200, json.dumps(content).encode())

    def do_POST(self):
        self.server.calls.append(self.path)
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        paths = filter(Path.exists, (Path("hub", name) for name in form["paths"]))
        self.answer(200, json.dumps(list(map(self.entry, paths))).encode())

    def answer(self, status, body, **headers):
        self.send_response_only(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


def test_a_data_set_on_the_hub_is_read_with_few_calls_of_its_api():
    write_corpus(Path("hub"))
    url = "hf://datasets/owner/name"
    script = f"""from megatron.launch.cli import main
from megatron.preprocessing import remote
from megatron.storage import retries
remote.RANGE_BYTES, retries.RETRY_SECONDS = 500, 2
for number, part in enumerate(["/c.parquet", "/*.parquet", ""]):
    main(f"preprocess {BYTES} --input {url}{{part}} --output-prefix {{number}}".split())
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.calls = []
        hub.socket.listen(64)
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": "home",
            "HF_TOKEN": "dummy",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
        hub.shutdown()
    assert documents("0_text_document") == documents("1_text_document") == TEXTS
    assert documents("2_text_document") == read("hub")[0]
    api_calls = [call for call in hub.calls if call.startswith("/api/")]
    assert len(api_calls) < 20 and len(hub.calls) > 100, api_calls  # the Hub limits their rate
