"""prepare_data.py, against a loopback server and a local folder."""

import json
import os
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from megatron.config.data import TokenizerConfig
from megatron.data import TokenFile
from megatron.tokenizer import build_tokenizer

SCRIPT = Path(__file__).parents[2] / "prepare_data.py"
BYTES = ["-t", "CharLevelTokenizer"]
PAGES = ["<mediawiki>\n", "  <page>\n caf\xe9\n  </page>\n", "  <page>\n cut sho"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATA_DIR", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server(tmp_path):
    with zipfile.ZipFile("enwik8.zip", "w") as archive:
        archive.writestr("enwik8", "".join(PAGES))
    Path("cut.zip").write_bytes(Path("enwik8.zip").read_bytes()[:-30])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def prepare(*arguments, **environment):
    command = [sys.executable, SCRIPT, "--workers", "1", *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )


def documents(prefix, **tokenizer):
    file, decoder = TokenFile(prefix), build_tokenizer(TokenizerConfig(**tokenizer))
    assert all(file[i][-1] == decoder.eod for i in range(len(file)))
    return [decoder.detokenize(file[i][:-1].tolist()) for i in range(len(file))]


def test_enwik8_lands_where_gpt_neox_configs_look(server):
    result = prepare("--url", f"{server}/enwik8.zip")
    assert result.returncode == 0, result.stderr
    gpt2 = {"vocab_file": "data/gpt2-vocab.json", "merge_file": "data/gpt2-merges.txt"}
    assert documents("data/enwik8/enwik8_text_document", **gpt2) == PAGES

    gone = [*BYTES, "--overwrite", "--url", f"{server}/gone.zip"]
    assert prepare(*gone).returncode == 0
    assert "cannot download enwik8.zip (HTTP Error 404" in prepare(*gone, "-f").stderr
    assert "is cut short" in prepare(*BYTES, "--url", f"{server}/cut.zip", "-f").stderr
    assert Path("data/enwik8/enwik8.zip").read_bytes() == Path("enwik8.zip").read_bytes()


def test_a_hugging_face_data_set(tmp_path):
    Path("stories").mkdir()
    for split in ("train", "test"):
        rows = [json.dumps({"story": f"{split} {number}"}) for number in range(3)]
        Path(f"stories/{split}.jsonl").write_text("\n".join(rows))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home"), "DATA_DIR": "d"}
    result = prepare("stories", *BYTES, "--split", "test", "--jsonl-keys", "story", **offline)
    assert result.returncode == 0, result.stderr
    prefix = "d/stories_test/stories_test_story_document"
    assert documents(prefix, tokenizer_type="CharLevelTokenizer") == ["test 0", "test 1", "test 2"]


def test_gpt_neoxs_other_names_are_refused():
    result = prepare("pile", *BYTES)
    assert result.returncode == 2 and "as OWNER/NAME" in result.stderr
