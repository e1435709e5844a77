"""The examples of docs/reference/extending.md, applied to a copy of the package and run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from megatron.config import Settings
from megatron.training.run import plan_run
from megatron.training.starting import build_engine
from tests.support.harness import ROOT, TIMEOUT, column, read_metrics, run_ranks, write_config

TRY_THE_ACTIVATION = """
import torch
from megatron.config import Config, read_files
from megatron.launch.cli import main
from megatron.model.ffn.mlp import Activation

print(Activation(Config.from_settings(read_files(["config.yml"])).model)(torch.tensor([-2, 3])))
main(["export", "--input_dir", "saved", "--output_dir", "exported"])
"""


def examples(language, start="## An optimizer"):
    text = (ROOT / "docs/reference/extending.md").read_text("utf-8").partition(start)[2]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def _initial_norm(values):
    engine = build_engine(plan_run(Settings().updated(values, "the test"), 1))
    return float(torch.cat([each.flatten() for each in engine.model.module.parameters()]).norm())


@pytest.mark.slow
def test_the_examples_train_and_resume_on_another_layout(tiny, tmp_path, monkeypatch):
    [expected_norm] = run_ranks(1, _initial_norm, tiny)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "megatron", "copy/megatron")
    shutil.copy(ROOT / "deepy.py", "copy")
    for patch in examples("diff"):
        subprocess.run(["git", "apply"], input=patch, text=True, cwd="copy", check=True)
    Path("smoothed.py").write_text(examples("python", "## An objective")[0])
    for source in examples("python"):
        Path(re.match(r"# (\S+)", source)[1]).write_text(source)
    keys = yaml.safe_load("".join(examples("yaml")))
    keys |= {"plugins": [*keys["plugins"], "./smoothed.py"], "task": "smoothed"}
    write_config(Path("config.yml"), tiny | keys | {"save": "saved", "train_iters": 30})

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "copy")}
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT, "env": environment}
        return subprocess.run([sys.executable, *words], **options)

    [command] = examples("sh")
    for layout in (["model_parallel_size=2", "exit_interval=15"], ["num_gpus=1"]):
        result = python("copy/deepy.py", *command.split()[1:], "--set", *layout)
        assert (result.returncode, result.stderr) == (0, "")
    assert "at step 15" in result.stdout
    metrics = read_metrics(tiny["log_dir"])
    norms, losses = column(metrics, "weight_norm"), column(metrics, "loss")
    assert len(norms) == len(column(metrics, "accuracy")) == 30
    assert norms[0] == pytest.approx(expected_norm, rel=1e-5)
    assert losses[-1] < losses[0] - 0.3

    result = python("-c", TRY_THE_ACTIVATION)
    assert result.stdout == "tensor([ 0, 27])\n"
    assert re.fullmatch(r"error: .*cubed_relu.*", result.stderr, re.DOTALL)
