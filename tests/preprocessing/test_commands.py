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
from megatron.data.files.token_record import check_token_file
from megatron.errors import UserError
from megatron.preprocessing.formats import zstd
from megatron.preprocessing.merge import find_prefixes
from megatron.preprocessing.shards import check_complete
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


def outputs():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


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
    other = build_tokenizer(TokenizerConfig(tokenizer_type="CharLevelTokenizer"))
    with pytest.raises(UserError, match="was made with HFTokenizer /"):
        check_token_file(TokenFile("out/p_text_document"), other, 512)


@pytest.mark.parametrize("workers", ["1", "3"])
def test_documents_keep_their_order_over_files_and_workers(workers):
    texts = [f"{number} " * (number % 700 + 1) for number in range(3000)]
    texts[5] = "larger than a worker's slot " * 80_000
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
        ("b.xlsx", b"text", [], "b.xlsx is in an unsupported format"),
        ("b.parquet", b"PAR1", [], "b.parquet: cannot read the file"),
        ("b.jsonl", b'{"text": "a"}', ["--shard", "2/2"], "--shard is 2/2"),
        ("b.jsonl", b'{"text": "a"}', ["--shard", "0/3"], "there are 2 for 3 shards"),
        ("b.jsonl", b'{"text": "a"}\n{"text": \n', [], "b.jsonl, line 2: not one JSON object"),
        ("b.jsonl", b'{"text": "a"}', ["--dataset-impl", "lazy"], "--dataset-impl"),
        ("b.jsonl", b'{"text": "a"}', ["--output-prefix", "a.jsonl/p"], "cannot write a.jsonl/p"),
    ],
)
def test_a_failure_is_one_message_and_no_output(name, content, flags, message):
    Path("a.jsonl").write_bytes(json_lines(["good"]))
    Path(name).write_bytes(content)
    result = run(*PREPROCESS, *BYTES, "--input", f"a.jsonl,{name}", "--workers", "1", *flags)
    assert result.returncode == 2
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not list(Path().glob("out/**/*.idx"))


def test_a_compressed_copy_gives_the_same_bytes():
    content = json_lines(["one", "two", "three"])
    Path("a.jsonl").write_bytes(content)
    Path("a.jsonl.zst").write_bytes(zstd.compress(content))
    results = []
    for name in ("a.jsonl", "a.jsonl.zst"):
        run(*PREPROCESS, *BYTES, "--input", name, "--append-eod", "--workers", "1")
        assert documents() == ["one\0", "two\0", "three\0"]
        results.append(outputs())
    assert results[0] == results[1]


def test_skipped_faults_are_shown_and_counted():
    Path("in").mkdir()
    Path("in/a.jsonl").write_bytes(json_lines(["one"]) + b"junk\n" * 30 + json_lines(["two", " "]))
    Path("in/b.xlsx").write_text("text")
    result = run(*PREPROCESS, *BYTES, "--input", "in", "--skip-bad", "--workers", "2")
    assert "1 empty texts skipped" in result.stdout
    assert "31 bad records or files skipped" in result.stdout
    assert result.stderr.count("skipped: in/a.jsonl, line") == 20
    assert documents() == ["one", "two"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"b/p-00000-of-00002_text_document": "x"}, "p-00000-of-00002_text_document twice"),
        ({"a/p-00000-of-00002_title_document": "x"}, "several keys"),
        ({"a/p-00001-of-00002_text_document": "y"}, "different lists of files"),
    ],
)
def test_shards_that_are_not_one_corpus_are_refused(more, message):
    whole = {f"a/p-0000{number}-of-00002_text_document": "x" for number in range(2)}
    check_complete(whole)
    with pytest.raises(UserError, match=message):
        check_complete(whole | more)


def test_shards_merge_to_the_bytes_of_one_job_and_the_tools_read_them():
    for number in range(3):
        Path(f"{number}.jsonl").write_bytes(json_lines([f"caf\xe9 {number}", "x" * 100]))
    flags = [*BYTES, "--input", "*.jsonl", "--workers", "1"]
    run(*PREPROCESS, *flags)
    expected = outputs()
    merge = [sys.executable, TOOLS / "merge_datasets.py", "--input", "shards"]
    merge += ["--output-prefix", "out/p_text_document"]
    run(*PREPROCESS, *flags, "--output-prefix", "shards/p", "--shard", "1/2")
    assert "p-00000-of-00002_text_document is missing" in run(*merge).stderr
    first = [*PREPROCESS, *flags, "--output-prefix", "shards/p", "--shard", "0/2"]
    run(*first, "--input", "[01].jsonl")
    assert "different lists of files" in run(*merge).stderr
    run(*first)
    assert "from 2 files: 6 documents" in run(*merge).stdout
    assert outputs() == expected
    assert find_prefixes(map(str, sorted(Path("shards").iterdir()))) == find_prefixes(["shards"])

    shown = run(sys.executable, TOOLS / "inspect_dataset.py", "out", "--show", "-2").stdout
    assert "6 documents, 321 uint16 tokens" in shown
    assert "64 to 127 3 93.5%" in " ".join(shown.split())
    assert shown.endswith("document 4, 7 tokens\ncaf\xe9 2\n")

    verify = [sys.executable, TOOLS / "verify_dataset.py", "out", "shards", *BYTES]
    with Path("out/p_text_document.bin").open("r+b") as content:
        content.write(b"C")
    result = run(*verify)
    assert result.returncode == 2 and "out/p_text_document.bin is corrupt" in result.stderr
    assert result.stdout.count("the checksum matches") == 2


def test_preprocessing_does_not_import_torch():
    Path("a.jsonl").write_bytes(json_lines(["one"]))
    result = run(sys.executable, "-X", "importtime", *PREPROCESS[1:], *BYTES, "--input", "a.jsonl")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and "torch" not in imported


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_leaves_no_output_and_no_worker_and_carries_on(stop):
    texts = [f"{number} " * 200 for number in range(12_000)]
    Path("a.jsonl").write_bytes(json_lines(texts))
    os.mkfifo("b.jsonl")  # nobody writes to it, so the job cannot finish
    command = [*PREPROCESS, *BYTES, "--input", "a.jsonl,b.jsonl", "--workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        while job.poll() is None and not list(Path().glob("out/*/journal.json")):
            time.sleep(0.01)
        second = run(*command)
        job.send_signal(stop)
        # Workers hold the other end of stderr, so this returns only once they are gone.
        _, errors = job.communicate(timeout=20)
    assert "another job is writing out/p" in second.stderr
    assert job.returncode != 0 and "Traceback" not in errors
    assert [path.name for path in Path("out").iterdir()] == ["p_preprocess.partial"]

    Path("b.jsonl").unlink()
    Path("b.jsonl").write_bytes(json_lines(["last"]))
    assert "resuming after" in run(*command, "--workers", "1").stderr
    assert documents() == [*texts, "last"]
    assert len(outputs()) == 3


def test_a_full_disk_is_one_message_and_the_job_carries_on_later():
    texts = [f"{number} " * 200 for number in range(3000)]
    Path("a.jsonl").write_bytes(json_lines(texts))
    command = [*PREPROCESS, *BYTES, "--input", "a.jsonl", "--workers", "1"]
    result = run("bash", "-c", 'ulimit -f 3000; exec "$@"', "bash", *command)
    assert result.returncode == 2 and result.stderr.startswith("error: cannot write out/p")
    assert run(*command).returncode == 0
    assert documents() == texts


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
