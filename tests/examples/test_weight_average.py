"""examples/weight_average.py, copied out of the repository and run by the `deepy` command."""

import shutil

import pytest
import torch

from megatron.commands import checkpoints
from megatron.errors import UserError
from tests.support.checkpoints import assert_bit_equal, named, stored
from tests.support.harness import ROOT, column, read_metrics, run_script, train, write_config
from tests.support.probes import layout

DECAY, STEPS = 0.6, 6
PREFIX = "callback:weight_average:average:"


@pytest.fixture
def values(tiny, tmp_path, in_scratch_folder):
    shutil.copy(ROOT / "examples" / "weight_average.py", tmp_path)
    return named(tiny, tmp_path, "save") | {
        "plugins": ["./weight_average.py"],
        "callbacks": [{"type": "weight_average", "decay": DECAY}],
        "num_layers": 2,
        "train_iters": STEPS,
        "checkpoint_factor": 1,
    }


def averages(save, step=None):
    tensors = stored(save, step)
    return {name.removeprefix(PREFIX): t for name, t in tensors.items() if name.startswith(PREFIX)}


def assert_is_weighted_mean_of_steps(actual, save):
    steps = [stored(save, step) for step in range(1, STEPS + 1)]
    shares = DECAY ** torch.arange(STEPS - 1, -1, -1, dtype=torch.float64)
    assert actual.keys() == {name for name in steps[0] if ":" not in name}
    for name, tensor in actual.items():
        history = torch.stack([step[name].double() for step in steps], -1)
        torch.testing.assert_close(
            tensor.double(), history @ shares / shares.sum(), rtol=0, atol=5e-7
        )


def test_the_average_moves_between_layouts_and_becomes_a_model(values, tmp_path):
    values, save = values | {"exit_interval": 2}, values["save"]
    result = run_script("deepy.py", "train", write_config(tmp_path / "a.yml", values))
    assert result.returncode == 0, result.stderr

    # A job on another layout that trains no step saves just what it has loaded.
    moved = named(values, tmp_path, "moved") | layout(2, 2, zero=1) | {"load": save}
    train(moved | {"train_iters": 2, "override_lr_scheduler": True}, 4)
    assert_bit_equal(averages(moved["save"]), averages(save))

    train(values | layout(2, zero=3), 2)
    train(values | layout(pipe=2), 2)
    assert_is_weighted_mean_of_steps(averages(save), save)
    weights = stored(save)
    squares = sum((weights[name] - mean).square().sum() for name, mean in averages(save).items())
    distances = column(read_metrics(values["log_dir"]), "distance_from_average")
    assert len(distances) == STEPS and distances[-1] == pytest.approx(
        float(squares) ** 0.5, rel=1e-4
    )

    command = ["average", save, "--last", "1", "--output", "mean", "--state"]
    with pytest.raises(UserError, match=r"no sharded callback state called weight_average\.steps"):
        checkpoints.main([*command, "weight_average.steps"])
    checkpoints.main([*command, "weight_average.average"])
    assert_bit_equal(stored("mean"), averages(save))
    train(
        named(values, tmp_path, "tuned")
        | {"load": "mean", "plugins": [], "callbacks": [], "finetune": True}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        layout(2, zero=1, precision="bf16"),
        layout(2, zero=2, engine="deepspeed"),
        layout(1, 2, moe_num_experts=2),
        layout(2, zero=1, moe_num_experts=2, expert_parallel_size=2),
    ],
)
def test_a_resume_on_the_same_layout_is_exact(values, tmp_path, keys):
    unbroken = named(values, tmp_path, "unbroken") | keys
    train(unbroken, 2)
    for _ in range(2):
        train(values | keys | {"exit_interval": 3}, 2)
    assert_bit_equal(stored(values["save"]), stored(unbroken["save"]))
    assert_is_weighted_mean_of_steps(averages(values["save"]), values["save"])
