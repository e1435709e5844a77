import json
import shutil
from pathlib import Path

import pytest

from tests.support.harness import column, read_metrics


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_run_continues_on_gpt_neoxs_own_curve(neox_dir, follow):
    run = neox_dir / "runs/pythia-zero1-dp2"
    shutil.copytree(neox_dir / "runs/data", "../data")
    shutil.copytree(run / "step10", "checkpoints")
    shutil.copy(run / "config.yml", ".")
    follow("guides/gpt-neox.md")
    expected = column(json.loads((run / "expected.json").read_text())["steps"], "loss")[10:]
    assert column(read_metrics("continued/logs"), "loss") == pytest.approx(expected, abs=1e-5)
    assert contents(Path("checkpoints")) == contents(run / "step10")
    assert json.loads(Path("my-model/config.json").read_text())["model_type"] == "gpt_neox"
