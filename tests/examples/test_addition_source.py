"""examples/addition_source.py, copied out of the repository and run by the `deepy` command."""

import json
import re
import shutil

import pytest

from tests.support.checkpoints import named
from tests.support.harness import ROOT, column, read_metrics, run_script, train, write_config
from tests.support.probes import layout


@pytest.fixture
def values(tiny, tmp_path, in_scratch_folder):
    shutil.copy(ROOT / "examples" / "addition_source.py", tmp_path)
    return tiny | {
        "plugins": ["./addition_source.py"],
        "data_source": {"type": "addition", "digits": 2},
        "tokenizer_type": "CharLevelTokenizer",
        "vocab_file": None,
        "data_path": None,
        "max_position_embeddings": 32,
        "document_masking": True,
        "train_iters": 6,
        "eval_interval": 2,
    }


def test_a_resume_is_exact_and_another_layout_trains_on_the_same_batches(values, tmp_path):
    expected = train(named(values, tmp_path, "whole"))
    assert column(expected, "valid_loss")[-1] < column(expected, "valid_loss")[0]

    values = named(values, tmp_path, "parts") | {"exit_interval": 2}
    train(values)
    result = run_script("deepy.py", "train", write_config(tmp_path / "a.yml", values))
    assert result.returncode == 0, result.stderr
    assert (
        "data source: addition, digits 2, valid_percent 10; splits: train, valid" in result.stdout
    )
    assert column(read_metrics(values["log_dir"]), "loss") == column(expected, "loss")[:4]

    actual = train(values | layout(data=2, zero=1, train_micro_batch_size_per_gpu=1), 2)
    for key in ("loss", "valid_loss", "grad_norm"):
        assert column(actual, key) == pytest.approx(column(expected, key), abs=1e-5)


def test_deepy_text_shows_right_sums_with_loss_on_the_answers(values, tmp_path):
    config = write_config(tmp_path / "a.yml", values)
    result = run_script("deepy.py", "text", config, "--step", 3, "--json")
    samples = list(map(json.loads, result.stdout.splitlines()))
    assert len(samples) == 8, result.stderr
    for sample in samples:
        problems = re.findall(r"(\d+)\+(\d+)=(\d+)\0", sample["text"])
        assert len(problems) >= 3
        sums = [f"{int(a) + int(b)}\0" for a, b, _ in problems]
        assert sample["answers"][: len(sums)] == sums
