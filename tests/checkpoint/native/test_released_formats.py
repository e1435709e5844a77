"""`format1/` to `format3/` are runs of the releases: checkpoint, data, caches and later losses."""

import json
import shutil
from pathlib import Path

import pytest

from megatron.errors import UserError
from tests.support.checkpoints import flip_last_bit, plan, stored
from tests.support.harness import column, train


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The config that carries the run on from step 3, past its planned 6 steps, to step 12."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "format1", tmp_path / "run"))
    return json.loads(Path("config.json").read_text())


def test_format_1_resumes_to_the_losses_that_the_release_gave(released):
    caches = set(Path("index_cache").iterdir())
    train(released | {"exit_interval": 7})
    metrics = [line for line in train(released) if line["step"] > 3]
    for key, expected in json.loads(Path("expected.json").read_text()).items():
        assert column(metrics, key) == pytest.approx(expected, abs=1e-5)
    assert set(Path("index_cache").iterdir()) == caches


def test_format_1_can_be_steered_but_not_masked(released):
    phases = [{"step": 5, "seq_length": 4, "train_data_weights": [1, 2]}]
    metrics = train(released | {"data_phases": phases, "exit_interval": 5})
    assert column(metrics, "seq_length") == [8, 4]
    first_loss = json.loads(Path("expected.json").read_text())["loss"][0]
    assert column(metrics, "loss")[0] == pytest.approx(first_loss, abs=1e-5)
    Path("save/latest").write_text("global_step3")
    with pytest.raises(UserError, match="document_masking is True, but False there"):
        plan(released | {"document_masking": True})


def test_format_2_resumes_between_two_phases_and_two_lines_of_the_log(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "format2", tmp_path / "run"))
    values, caches = json.loads(Path("config.json").read_text()), set(Path("index_cache").iterdir())
    metrics = [line for line in train(values, 2) if line["step"] > 3]
    for key, expected in json.loads(Path("expected.json").read_text()).items():
        assert column(metrics, key) == pytest.approx(expected, abs=1e-5)
    assert set(Path("index_cache").iterdir()) == caches
    flip_last_bit(Path("save/global_step3/rank00001.safetensors"))
    with pytest.raises(UserError, match=r"rank00001\.safetensors is corrupt"):
        stored("save", 3)


def test_format_3_resumes_to_the_same_losses_and_continues_its_log(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "format3", tmp_path / "run"))
    values = json.loads(Path("config.json").read_text())
    train(values | {"exit_interval": 7})
    metrics = train(values)
    for key, expected in json.loads(Path("expected.json").read_text()).items():
        assert column(metrics, key) == pytest.approx(expected, abs=1e-5)
    assert not Path("run-logs/metrics.superseded.jsonl").exists()
