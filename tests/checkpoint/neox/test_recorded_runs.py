"""Carrying on from checkpoints that GPT-NeoX wrote, against what GPT-NeoX then computed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron.checkpoint import NativeCheckpoint, config_with, load_weights, open_checkpoint
from megatron.config import Settings, read_files
from megatron.engines import ShardedModel
from megatron.errors import UserError
from megatron.model import Context
from megatron.mpu import Mesh
from megatron.mpu.sharding import whole
from megatron.training.run import plan_run
from tests.support.checkpoints import steps_in
from tests.support.harness import column, read_metrics, run_script, train, write_config

TOLERANCE = {"bf16-zero1-dp2-tp2": 1e-2, "fp16-zero1-dp2": 2e-3}
CHECKPOINTS = [
    ("pythia", "step0"),
    ("pythia", "step10"),
    ("pythia-fused-gelu", "../pythia/step0"),
    ("pythia-zero1-dp2", "step0"),
    ("pythia-zero1-dp2", "step10"),
    ("llama", "step0"),
    ("tp2-pp2", "step0"),
    ("tp2-pp2", "step10"),
    ("pythia-tp2", "step0"),
    ("bf16-zero1-dp2-tp2", "step10"),
    ("fp16-zero1-dp2", "step10"),
]
EVALUATION_KEYS = ("valid_loss", "final_valid_loss", "test_loss")
ALONE = {"model_parallel_size": 1, "pipe_parallel_size": 0}


@pytest.fixture
def enter(neox_dir, tmp_path, monkeypatch):
    """Change into a copy of a run, and return its config with `load` set."""

    def enter(run, load):
        for folder in {"data", run, Path(run, load).parts[-2]}:
            shutil.copytree(
                neox_dir / "runs" / folder, tmp_path / folder, copy_function=shutil.copyfile
            )
        for path in tmp_path.rglob("*"):
            path.chmod(0o700)
        monkeypatch.chdir(tmp_path / run)
        return read_files(["config.yml"]).values | {
            "load": load,
            "log_dir": "logs",
            "compile": False,
        }

    return enter


def expected():
    return json.loads(Path("expected.json").read_text())


def assert_follows_neox(run, metrics, start):
    steps, evals = expected()["steps"][start:], expected()["evals"]
    evals = [line for line in evals if line["after_step"] > start]
    trained = [line for line in metrics if "loss" in line]
    assert column(trained, "step") == column(steps, "step")
    later = [line for line in metrics if line["step"] > start]
    pairs = {
        "loss": (column(trained, "loss"), column(steps, "loss")),
        "grad_norm": (column(trained, "grad_norm"), column(steps, "grad_norm")),
        "evaluation": (
            [loss for key in EVALUATION_KEYS for loss in column(later, key)],
            column(evals, "loss"),
        ),
    }
    if steps[0]["grad_norm"] is None:  # GPT-NeoX computes it only to clip
        del pairs["grad_norm"]
    if run == "pythia-tp2":  # there each tensor rank trains its own output biases
        pairs = {"loss": ([trained[0]["loss"]], [steps[0]["loss"]])}
    differences = {key: np.abs(np.subtract(*pair)).max() for key, pair in pairs.items()}
    print(run, start, {key: f"{value:.1e}" for key, value in differences.items()})
    assert column(trained, "lr") == pytest.approx(column(steps, "lr_logged"), rel=1e-9)
    assert max(differences.values()) < TOLERANCE.get(run, 1e-4)
    assert trained[-1]["tokens"] == 30 * 8 * 64


def start_of(load):
    return int(load.rpartition("step")[2])


@pytest.mark.parametrize(
    ("run", "load"),
    [("llama", "step0"), ("tp2-pp2", "step10"), ("bf16-zero1-dp2-tp2", "step10")],
)
def test_one_process_carries_on(enter, run, load):
    metrics = train(enter(run, load) | ALONE | {"train_batch_size": 8})
    assert_follows_neox(run, metrics, start_of(load))


@pytest.mark.slow
@pytest.mark.parametrize(("run", "load"), CHECKPOINTS)
def test_unchanged_config_carries_on(enter, run, load):
    values = enter(run, load)
    assert_follows_neox(run, train(values, expected()["world_size"]), start_of(load))


@pytest.mark.slow
@pytest.mark.parametrize(("run", "load"), CHECKPOINTS)
def test_another_layout_carries_on(enter, run, load):
    values = enter(run, load) | {"train_micro_batch_size_per_gpu": 2}
    if values["model_parallel_size"] > 1:
        layout = ALONE | {"zero_optimization": {"stage": 3}}
    elif start_of(load):
        layout = {"pipe_parallel_size": 2}
    else:
        layout = {"model_parallel_size": 2}
    assert_follows_neox(run, train(values | layout, 2), start_of(load))


@pytest.mark.slow
def test_the_command_carries_on_with_its_defaults(enter):
    enter("pythia", "step10")
    extra = write_config(Path("load.yml"), {"load": "step10", "log_dir": "logs"})
    result = run_script("deepy.py", "train.py", "config.yml", extra)
    assert result.returncode == 0, result.stderr
    assert_follows_neox("pythia", read_metrics("logs"), 10)


@pytest.mark.parametrize(("run", "load"), [case for case in CHECKPOINTS if ".." not in case[1]])
def test_logits_with_the_stored_config_alone(enter, run, load):
    enter(run, load)
    checkpoint = open_checkpoint(load)
    config = config_with(Settings(), checkpoint)
    assert config.tokenizer.vocab_file == "../data/tokenizer.json"
    model = ShardedModel(config, checkpoint.vocab_size, Mesh(), torch.device("cpu"), training=False)
    load_weights(model, checkpoint.tensors(config.model))
    logits = model.forward(Context(torch.tensor([expected()["logits_input"]])))
    difference = np.abs(logits.numpy() - np.load(f"logits_{load}.npy")).max()
    print(run, load, f"logits {difference:.1e}")
    assert difference < {"bf16": 5e-2, "fp16": 5e-3}.get(run[:4], 1e-5)


@pytest.mark.parametrize("tensor_size", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_output_biases_of_tensor_ranks_count_once_each(enter, tensor_size):
    values = enter("pythia-tp2", "step0") | {"model_parallel_size": tensor_size}
    metrics = train(values | {"exit_interval": 1})
    assert metrics[0]["loss"] == pytest.approx(expected()["steps"][0]["loss"], abs=1e-5)


@pytest.mark.parametrize("removed", ["*_optim_states.pt", "*rank_1_mp_rank_00_optim*", "nothing"])
def test_finetuning_at_rate_zero_keeps_the_weights(enter, removed):
    values = enter("bf16-zero1-dp2-tp2", "step10") | ALONE
    for path in Path("step10/global_step10").glob(removed):
        path.unlink()
    still = {"optimizer": {"type": "Adam", "params": {"lr": 0}}, "min_lr": 0, "eval_iters": 0}
    metrics = train(values | still | {"finetune": True, "train_iters": 2})
    assert column(metrics, "step") == [1, 2]
    source = open_checkpoint("step10")
    model = config_with(Settings(), source).model
    loaded, saved = source.tensors(model), open_checkpoint("checkpoints").tensors(model)
    for name, shape in loaded.shapes.items():
        assert torch.equal(saved.read(name, whole(shape)), loaded.read(name, whole(shape)).float())


def test_saving_beside_neox_checkpoints_leaves_them_and_resumes_from_ours(enter):
    values = enter("pythia", "step10")
    values |= {"save": "step10", "checkpoint_factor": 5, "keep_last_n_checkpoints": 1}
    theirs = Path("step10/global_step10")

    def contents():
        return {path: path.read_bytes() for path in theirs.rglob("*") if path.is_file()}

    before = contents()
    train(values | {"exit_interval": 20})
    resumed = plan_run(Settings().updated(values, "the test"), 1)
    assert isinstance(resumed.source, NativeCheckpoint) and resumed.start.counters.step == 20
    assert_follows_neox("pythia", train(values), 10)
    assert contents() == before
    kept = sorted(path.name for path in Path("step10").glob("global_step*"))
    assert kept == ["global_step10", "global_step30"]

    Path("step10/latest").write_text("global_step10")
    train(values | {"exit_interval": 11})
    assert steps_in("step10") == {"10", "11", "30.superseded"}
    assert contents() == before


def test_a_partly_removed_state_stops_only_a_run_that_needs_it(enter):
    values = enter("fp16-zero1-dp2", "step10")

    def start(**changes):
        return plan_run(Settings().updated(values | changes, "the test"), 2).start

    assert (start().optimizer_steps, start().loss_scale.scale) == (10, 4096)
    Path("step10/global_step10/zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    with pytest.raises(UserError, match=r"zero_pp_rank_1_mp_rank_00\S+ is missing.*no_load_optim"):
        start()
    assert start(no_load_optim=True).counters.samples == 80
    Path("step10/global_step10/zero_pp_rank_0_mp_rank_00_optim_states.pt").unlink()
    assert (start().optimizer_steps, start().counters.updates) == (0, 10)
