"""examples/focal_loss.py, copied out of the repository and run by the `deepy` command."""

import shutil

import pytest
import torch

from megatron.config import Settings
from megatron.training.run import plan_run
from tests.checkpoint.huggingface.test_export import exported
from tests.support.checkpoints import named
from tests.support.harness import ROOT, read_metrics, run_script, write_config
from tests.support.probes import PYTHIA, layout

GAMMA = 20.0
"""Large, so that the weights are far from 1 in a model that has learned little."""


def reference(folder, tokens, labels):
    """The metrics and the gradient norm, from the whole logits of the model in `transformers`."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    logits = model(tokens).logits
    p = logits.softmax(-1).gather(-1, labels[..., None])[..., 0]
    loss = (-((1 - p) ** GAMMA) * p.log()).mean()
    loss.backward()
    values = {
        "loss": loss,
        "cross_entropy": -p.log().mean(),
        "focal_weight": ((1 - p) ** GAMMA).mean(),
        "accuracy": (logits.argmax(-1) == labels).double().mean(),
        "grad_norm": torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm(),
    }
    return {name: value.item() for name, value in values.items()}


def test_a_split_run_matches_plain_pytorch_and_exports_without_the_plugin(
    tiny, tmp_path, in_scratch_folder
):
    shutil.copy(ROOT / "examples" / "focal_loss.py", tmp_path)
    plain = tiny | PYTHIA | {"train_iters": 9, "eval_interval": 9}
    values = named(plain, tmp_path, "run") | layout(tensor=2, pipe=2, sequence=True)
    values |= {"plugins": ["./focal_loss.py"], "task": {"type": "focal", "gamma": GAMMA}}
    values["extra_save_iters"] = [8]
    result = run_script("deepy.py", "train", write_config(tmp_path / "a.yml", values))
    assert result.returncode == 0, result.stderr

    samples = list(plan_run(Settings().updated(plain, "the test"), 1).show_step(9))
    tokens, labels = (torch.tensor([each[key] for each in samples]) for key in ("tokens", "labels"))
    folder = exported(f"{values['save']}/global_step8", tmp_path / "out")
    expected = reference(folder, tokens, labels)
    assert expected["focal_weight"] < 0.9 and expected["accuracy"] > 0
    step, validation = [line for line in read_metrics(values["log_dir"]) if line["step"] == 9][:2]
    assert {name: step[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert validation["valid_loss"] < validation["valid_cross_entropy"]
    assert 0 < validation["valid_focal_weight"] < 1
