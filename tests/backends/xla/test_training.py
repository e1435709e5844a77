"""The train loop on XLA's CPU device, against the same run on one CPU process."""

import math
from statistics import mean

import pytest

from megatron.config import Settings
from megatron.training.run import plan_run
from tests.backends.xla.runs import largest_difference, train_each
from tests.support.probes import layout

LAYOUTS = {
    "data": layout(data=2, zero=1),
    "tensor": layout(tensor=2, sequence=True),
    "pipeline": layout(pipe=2),
}
# The rate rises, falls, and is exactly 0 from step 18 on.
BUSY = {
    "hidden_dropout": 0.1,
    "lr_decay_style": "linear",
    "lr_decay_iters": 17,
    "checkpoint_factor": 4,
    "log_grad_norm": True,
    "log_param_norm": True,
    "log_grad_pct_zeros": True,
    "log_optimizer_states": True,
    # More than the set has, so each of these evaluations ends in a batch that is partly padding.
    "split": "996,2,2",
    "eval_iters_per_dataset": 1000,
}
SETTLED = 4
"""Steps up to and with the first save and evaluation."""


def resumed(folder, name, step):
    return {"load": str(folder / name / "save"), "iteration": step}


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    folder, busy = tmp_path_factory.mktemp("runs"), base | BUSY
    runs = train_each(folder, 1, "cpu", {"cpu": busy})
    runs |= train_each(folder, 1, "xla", {"one": busy})
    on_two = {name: busy | keys for name, keys in LAYOUTS.items()}
    on_two["unsaved"] = on_two["data"] | {"save": None, "checkpoint_factor": None}
    on_two["data again"] = on_two["data"] | resumed(folder, "data", 4)
    on_two["from cpu"] = on_two["tensor"] | resumed(folder, "cpu", 8)
    runs |= train_each(folder, 2, "xla", on_two)
    to_cpu = {
        "data to cpu": busy | layout(pipe=2) | resumed(folder, "data", 8),
        "tensor to cpu": busy | layout(data=2, zero=1) | resumed(folder, "tensor", 8),
    }
    return runs | train_each(folder, 2, "cpu", to_cpu)


@pytest.mark.parametrize("name", ["one", *LAYOUTS])
def test_twenty_steps_are_those_of_the_cpu(runs, name):
    actual, expected = runs[name], runs["cpu"]
    assert len(actual["loss"]) == 20 and actual["lr"][-2:] == [0, 0]
    for key in ("loss", "grad_norm", "valid_loss", "test_loss"):
        difference = largest_difference(actual[key], expected[key])
        print(f"{name}: {key} within {difference:.1e}")
        assert difference < 1e-4


@pytest.mark.parametrize("name", ["one", *LAYOUTS])
def test_the_padding_of_a_last_evaluation_batch_is_not_scored(base, runs, name):
    plan = plan_run(Settings().updated(base | BUSY, "the test"), 1).data_plan
    assert plan.sets["valid"].sources[0].epoch_samples % plan.batch_size

    def by_dataset(run):
        keys = {key for line in run.metrics for key in line if key.startswith("valid_loss/")}
        return [value for key in sorted(keys) for value in run[key]]

    assert largest_difference(by_dataset(runs[name]), by_dataset(runs["cpu"])) < 1e-4


@pytest.mark.parametrize("name", ["one", *LAYOUTS])
def test_nothing_is_compiled_after_the_first_save_and_evaluation(runs, name):
    print(name, runs[name].graphs)
    for counts in runs[name].graphs:
        assert counts[0] > 0
        assert counts[1] == counts[SETTLED - 1]
        assert set(counts[SETTLED:]) == {counts[-1]}


def test_no_operator_falls_back_to_the_cpu(runs):
    assert {name: run.fallbacks for name, run in runs.items() if run.fallbacks} == {}


@pytest.mark.parametrize("name", ["from cpu", "data to cpu", "tensor to cpu"])
def test_a_run_moves_between_devices_and_layouts_with_its_optimizer(runs, name):
    assert largest_difference(runs[name]["loss"], runs["cpu"]["loss"][8:]) < 1e-4


def test_saving_and_resuming_change_no_bit_under_zero_1(runs):
    """optimum-neuron#694: the optimizer's step failed once a checkpoint had been saved."""
    assert runs["unsaved"]["loss"] == runs["data"]["loss"]
    assert runs["data again"]["loss"] == runs["data"]["loss"][4:]


def test_bf16_follows_fp32_however_often_it_logs(base, tmp_path):
    """optimum-neuron#792: logging on every step turned the loss to NaN."""
    fp32 = base | {"train_iters": 10, "train_batch_size": 4, "eval_iters": 0, "save": None}
    bf16 = fp32 | {"precision": "bfloat16", "gradient_clipping": 1.0}
    configs = {
        "every": bf16,
        "fifth": bf16 | {"log_interval": 5},
        "autocast": bf16 | {"xla_autocast": True, "checkpoint_activations": True},
        "fp32": fp32 | {"device": "cpu"},
    }
    runs = train_each(tmp_path, 1, "xla", configs)
    every = runs["every"]["loss"]
    assert all(map(math.isfinite, every))
    assert runs["fifth"]["loss"] == pytest.approx([mean(every[:5]), mean(every[5:])], rel=1e-12)
    assert runs["fifth"].graphs[0][-1] == runs["every"].graphs[0][-1]
    for name in ("every", "autocast"):
        difference = largest_difference(runs[name]["loss"], runs["fp32"]["loss"])
        print(f"{name}: within {difference:.1e} of fp32")
        assert 1e-5 < difference < 2e-2
        assert not runs[name].fallbacks
