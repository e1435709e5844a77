"""The scripts in tools/datasets, run as a user runs them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from megatron.config.data import TokenizerConfig
from megatron.data import TokenFile
from megatron.data.json_lines import zstd
from megatron.tokenizer import build_tokenizer

TOOLS = Path(__file__).parents[2] / "tools" / "datasets"
PREPROCESS = [sys.executable, TOOLS / "preprocess_data.py", "--output-prefix", "out/p"]
BYTES = ["--tokenizer-type", "CharLevelTokenizer"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def documents(key="text"):
    file = TokenFile(f"out/p_{key}_document")
    return [bytes(file[i].tolist()).decode() for i in range(len(file))]


def test_the_bytes_that_gpt_neox_wrote(neox_dir):
    data = neox_dir / "runs" / "data"
    tokenizer = ["--tokenizer-type", "HFTokenizer", "--vocab", data / "tokenizer.json"]
    result = run(*PREPROCESS, "--input", data / "corpus.jsonl", *tokenizer, "--append-eod")
    assert "332 documents, 135,782 tokens" in result.stdout, result.stderr
    for extension in ("bin", "idx"):
        expected = (data / f"corpus_text_document.{extension}").read_bytes()
        assert Path(f"out/p_text_document.{extension}").read_bytes() == expected


@pytest.mark.parametrize("workers", ["1", "3"])
def test_documents_keep_their_order_over_files_and_workers(workers):
    texts = [f"{number} " * (number % 700 + 1) for number in range(3000)]
    Path("a.jsonl").write_bytes(json_lines([*texts[:2000], ""]))
    Path("b.jsonl.zst").write_bytes(zstd.compress(json_lines(texts[2000:])))
    flags = ["--work", workers, "--num-docs", "3000", "--log-interval", "9", "--append-eod"]
    result = run(*PREPROCESS, *BYTES, "--input", "a.jsonl,b.jsonl.zst", *flags)
    assert "1 empty texts skipped" in result.stdout, result.stderr
    assert documents() == [text + "\0" for text in texts]


def test_each_key_is_read_and_ftfy_mends_it():
    Path("a.jsonl").write_text(json.dumps({"title": "caf\xc3\xa9", "body": "text"}))
    run(*PREPROCESS, *BYTES, "--input", "a.jsonl", "--jsonl-keys", "title", "body", "--ftfy")
    assert (documents("title"), documents("body")) == (["caf\xe9"], ["text"])


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("b.jsonl", b"", [], "b.jsonl holds no documents"),
        ("b.parquet", b"PAR1", [], "b.parquet is in an unsupported format"),
        ("b.jsonl", b'{"text": "a"}\n{"text": \n', [], "b.jsonl, line 2: not one JSON object"),
        ("b.jsonl", b'{"text": "a"}', ["--dataset-impl", "lazy"], "--dataset-impl"),
        ("b.jsonl", b'{"text": "a"}', ["--output-prefix", "a.jsonl/p"], "cannot write a.jsonl/p"),
    ],
)
def test_a_failure_is_one_message_and_no_output(name, content, flags, message):
    Path("a.jsonl").write_bytes(json_lines(["good"]))
    Path(name).write_bytes(content)
    result = run(*PREPROCESS, *BYTES, "--input", f"a.jsonl,{name}", *flags)
    assert result.returncode == 2
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_leaves_no_output_and_no_worker(stop):
    os.mkfifo("a.jsonl")
    command = [*PREPROCESS, *BYTES, "--input", "a.jsonl", "--workers", "1"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job,
        Path("a.jsonl").open("wb", buffering=0) as pipe,
    ):
        while not any(path.stat().st_size for path in Path().glob("out/.*.bin.*")):
            pipe.write(json_lines(["x" * 2**18]))
            time.sleep(0.01)
        job.send_signal(stop)
        # Workers hold the other end of stderr, so this returns only once they are gone.
        _, errors = job.communicate(timeout=20)
    assert job.returncode != 0 and "Traceback" not in errors
    assert not list(Path().glob("out/*" if stop == signal.SIGTERM else "out/p_*"))


def test_a_trained_tokenizer_compresses_its_corpus_and_spells_anything():
    Path("a.jsonl").write_bytes(json_lines([f"the cat number {n} sat" for n in range(200)]))
    flags = ["--input", "a.jsonl", "--vocab-size", "280", "--output", "out/tokenizer.json"]
    result = run(sys.executable, TOOLS / "train_tokenizer.py", *flags)
    assert "280 tokens" in result.stdout, result.stderr
    config = TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file="out/tokenizer.json")
    tokenizer = build_tokenizer(config)
    assert len(tokenizer.tokenize("the cat sat")) == 3
    assert tokenizer.tokenize("<|endoftext|>") == [tokenizer.eod]
    unseen = "Zo\xeb\n\t\U0001f600"
    assert tokenizer.detokenize(tokenizer.tokenize(unseen)) == unseen
