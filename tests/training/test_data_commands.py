"""Sample order, changed files and typed configs, through `deepy.py`."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from megatron.data import write_token_file
from tests.checkpoint.neox.writer import NeoxRun
from tests.support.checkpoints import plan
from tests.support.harness import ROOT, TIMEOUT, run_script, write_config

TOKENS = np.random.default_rng(0).integers(2, 256, (20, 4000))


@pytest.fixture
def values(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_token_file("a", TOKENS, 512)
    keys = {"tokenizer_type": "CharLevelTokenizer", "vocab_file": None, "num_layers": 1}
    return tiny | keys | {"data_path": None, "train_data_paths": ["a"], "eval_iters": 0}


def deepy(command, values, *words):
    return run_script("deepy.py", command, write_config(Path("a.yml"), values), *words)


def assert_stops(done, message):
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_one_epoch_holds_every_document_once_and_nothing_of_weight_0(values):
    write_token_file(
        "docs", [[256 + n // 20, 276 + n % 20, *[1] * (n % 9)] for n in range(400)], 512
    )
    values |= {"train_data_paths": ["a", "docs"], "train_data_weights": [0, 1], "train_iters": 1}
    tokens = sum(2 + n % 9 for n in range(400))
    values |= {"train_batch_size": -(-tokens // 16), "train_micro_batch_size_per_gpu": 1}
    done = deepy("text", values, "--step", 1, "--json")
    samples = [json.loads(line) for line in done.stdout.splitlines()]
    assert {sample["prefix"] for sample in samples} == {"docs"}
    pairs = [pair for s in samples for pair in zip(s["tokens"], s["labels"], strict=True)]
    documents = Counter(pair for pair in pairs[:tokens] if 256 <= pair[0] < 276)
    assert len(documents) == documents.total() == 400


def test_a_neox_checkpoint_without_progress_keeps_its_order_unless_fine_tuned(tiny, tmp_path):
    run = NeoxRun()
    run._metadata = dict  # as a converter writes it
    keys = tiny | run.keys | {"load": str(run.write(tmp_path / "neox"))}
    assert plan(keys).data_plan.sample_order == "neox"
    assert plan(keys | {"finetune": True}).data_plan.sample_order == "whole_epochs"


@pytest.mark.slow
def test_a_billion_steps_start_at_once_or_are_refused(values):
    values |= {"train_iters": 10**9, "train_batch_size": 512, "exit_interval": 1}
    values |= {"train_micro_batch_size_per_gpu": 512}
    assert deepy("train", values).returncode == 0
    neox = values | {"sample_order": "neox", "log_dir": None}
    assert_stops(deepy("train", neox), "GiB of memory, more than there is")


@pytest.mark.slow
def test_a_resume_takes_a_copy_and_refuses_edited_or_corrupt_text(values):
    def preprocess(letter):
        lines = [json.dumps({"text": f"{'a' * 3000}{letter}{'b' * 999}"})] + [
            json.dumps({"text": "c" * 4000})
        ] * 19
        Path("c.jsonl").write_text("\n".join(lines))
        words = ["--input", "c.jsonl", "--output-prefix", "d/c", "--workers", 1, "--overwrite"]
        done = run_script(
            "deepy.py", "preprocess", *words, "--tokenizer-type", "CharLevelTokenizer"
        )
        assert done.returncode == 0, done.stderr

    values |= {"train_data_paths": ["d/c_text_document"], "save": "run", "exit_interval": 2}
    preprocess("y")
    assert deepy("train", values).returncode == 0
    shutil.copytree("d", "copy")
    preprocess("z")
    assert_stops(deepy("train", values), "d/c_text_document does not hold what it held")
    values |= {"train_data_paths": ["copy/c_text_document"]}
    assert "at step 2" in deepy("train", values).stdout
    with Path("copy/c_text_document.bin").open("r+b") as file:
        file.seek(5000)
        file.write(bytes(2000))
    assert_stops(deepy("train", values), "copy/c_text_document.bin or its index has changed")


@pytest.mark.slow
def test_a_live_run_stops_when_its_file_is_written_over(values):
    config = write_config(Path("a.yml"), values | {"train_iters": 10**6})
    command = [sys.executable, str(ROOT / "deepy.py"), "train", config]
    log, deadline = Path(values["log_dir"], "metrics.jsonl"), time.monotonic() + TIMEOUT
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            while not (log.exists() and log.stat().st_size):
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            with Path("a.bin").open("r+b") as file:
                file.seek(6000)
                file.write(bytes(2))
            errors = job.communicate(timeout=TIMEOUT)[1]
        finally:
            job.terminate()
    assert job.returncode and "Traceback" not in errors
    assert "a is not the data that this run was planned on" in errors


@pytest.mark.slow
def test_a_mask_is_no_label_file(values):
    write_token_file("mask", TOKENS > 99, 512)
    done = deepy("train", values | {"train_label_data_paths": ["mask"]})
    assert_stops(done, "mask seems to hold a mask of 0 and 1")


@pytest.mark.slow
def test_names_as_typed_gas_and_the_line_about_ungated_experts(values, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    Path("b.yml").write_text("save: $SCRATCH/run\nlog_dir: 2024_01_05\ngas: 1")
    del values["log_dir"]
    values |= {"moe_num_experts": 8, "moe_top_k": 2, "activation": "swiglu", "train_iters": 1}
    done = deepy("train", values, "b.yml")
    assert "not gated despite swiglu" in done.stdout, done.stderr
    assert Path("scratch/run/latest").exists() and Path("2024_01_05/metrics.jsonl").exists()
