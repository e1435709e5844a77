"""`deepy plan`, the file that it writes, and `train_micro_batch_size_per_gpu: auto`."""

import os
import re
from pathlib import Path

import pytest

from megatron.commands.plan import print_plan
from megatron.config import Config, Settings, read_files
from megatron.errors import UserError
from megatron.model import count_parameters
from megatron.mpu.startup import join_job
from megatron.planner import GIB, cpu_device, fit_micro_batch, fitting, peak_memory
from tests.planner.helpers import MODEL, job_of
from tests.support.harness import ROOT, column, run_ranks, run_script, train, write_config

AUTO = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": None}


def shipped(name):
    return read_files([ROOT / "configs" / f"{name}.yml"])


@pytest.mark.parametrize(
    ("name", "vocabulary", "parameters"),
    [
        ("llama-7B", 32000, 6_738_415_616),
        ("llama-405B", 128256, 405_853_388_800),
        ("gpt3-175B", 50257, 174_604_259_328),
    ],
)
def test_the_large_configs_have_the_published_sizes(name, vocabulary, parameters):
    config = Config.from_settings(shipped(name))
    assert count_parameters(config, vocabulary) == parameters
    assert config.keys_without_effect() == []


def test_a_config_whose_own_layout_needs_other_ranks_is_planned_anew(tmp_path):
    config, plan = ROOT / "configs/mixtral-8x7B.yml", tmp_path / "best plan.yml"
    options = ["--world-size", 16, "--device", "B200", "--vocab-size", 32000, "--top", 2]
    result = run_script("deepy.py", "plan", config, *options, "--output", plan, cwd=tmp_path)
    assert "own layout does not run on 16 ranks" in result.stdout, result.stderr
    assert "ESTIMATES for 16 x b200" in result.stdout
    assert list(tmp_path.iterdir()) == [plan]
    first = re.search(r"^1 +(\d+) +(\d+) +(\d+) +(\d+) ", result.stdout, re.MULTILINE)
    for files in ([config, plan], [plan, config]):
        planned = Config.from_settings(read_files(files))
        layout = planned.parallel.layout(16)
        axes = (layout.data, layout.tensor, layout.context, layout.expert)
        assert axes == tuple(map(int, first.groups()))
        assert planned.training.batching(layout.data).size == 1024


def test_the_written_plan_and_auto_train_to_the_same_losses(tiny, tmp_path):
    # As in GPT-NeoX's configs, the batch is not given, and follows from the ranks.
    values = tiny | {"train_iters": 3, "train_batch_size": None, "gradient_accumulation_steps": 2}
    files = [write_config(tmp_path / "run.json", values), tmp_path / "plan.yml"]
    print_plan(read_files(files[:1]), 2, output=str(files[1]))
    planned = read_files(files).values
    assert (planned["num_gpus"], planned["train_batch_size"]) == (2, 8)
    losses = column(train(planned, 2), "loss")
    auto = values | AUTO | {"train_batch_size": 8, "log_dir": str(tmp_path / "auto")}
    assert column(train(auto, 1), "loss") == pytest.approx(losses, abs=1e-5)
    printed = "".join(path.read_text() for path in Path(auto["log_dir"]).glob("*stdout*"))
    assert "8 micro-batch x 1 accumulation" in printed


def test_the_written_plan_replaces_the_hardware_that_the_config_names(tiny, tmp_path):
    values = tiny | {"num_gpus": 1, "num_nodes": 1}
    files = [write_config(tmp_path / "run.json", values), tmp_path / "plan.yml"]
    print_plan(read_files(files[:1]), 8, "h100", gpus_per_host=4, output=str(files[1]))
    planned = read_files(files).values
    assert (planned["device"], planned["num_nodes"], planned["num_gpus"]) == ("cuda", 2, 4)


def test_a_plan_keeps_the_batch_of_the_run_that_will_resume(tiny, tmp_path):
    values = tiny | {"train_iters": 2, "train_batch_size": None, "gradient_accumulation_steps": 2}
    values |= {"save": str(tmp_path / "run"), "exit_interval": 1}
    train(values)
    files = [write_config(tmp_path / "run.json", values), tmp_path / "plan.yml"]
    print_plan(read_files(files[:1]), 2, output=str(files[1]))
    planned = read_files(files).values
    assert planned["train_batch_size"] == 4
    assert column(train(planned, 2), "tokens")[-1] == 2 * 4 * 16


def gib_for(micro):
    """Just enough memory for that micro-batch, of 24 samples on each of two ranks."""
    batch = {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": 24 // micro}
    device = cpu_device(2)
    return peak_memory(job_of(MODEL | batch, 2, device)).total / device.usable_share / GIB + 1e-6


def _fitted(memories_by_case):
    config = Config.from_values(MODEL | AUTO | {"train_batch_size": 48})
    mesh, device = join_job(config)
    results = []
    for memories in memories_by_case:
        own = cpu_device(2).with_memory(memories[int(os.environ["RANK"])])
        fitting.device_in_use = lambda *_, own=own: own
        try:
            results.append(fit_micro_batch(config, 128, config.training.batching(2), mesh, device))
        except UserError as error:
            results.append(str(error))
    return results


def test_auto_takes_the_largest_size_that_fits_every_rank():
    short_of_six = gib_for(6) - 2e-6
    cases = [(80, 80), (80, gib_for(6)), (short_of_six, 80), (80, 0.1)]
    first, second = run_ranks(2, _fitted, cases)
    assert first == second
    assert [(found.micro, found.accumulation) for found in first[:3]] == [(24, 1), (6, 4), (4, 6)]
    assert "auto finds no size that fits" in first[3]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({}, {"world_size": 0}, "--world-size is 0"),
        ({}, {"world_size": 10**12}, "from 1 to 1,048,576"),
        ({}, {"device": "h1000"}, "choose a100-40gb, a100, h100"),
        ({}, {"output": "plan.txt"}, "ends in .yml"),
        ({}, {"output": "mine.yml"}, "mine.yml exists, and is not this command"),
        ({"precision": "fp8"}, {"device": "a100"}, "a100 has no FP8"),
        ({"model_parallel_size": 4}, {}, "needs a multiple of 4"),
        ({"model_parallel_size": 4}, {"device": "h100"}, "Or set train_batch_size"),
        ({"memory_per_rank_gib": 0.1}, {"output": "plan.yml"}, "no layout fits"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(values, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yml").write_text("seed: 1")
    with pytest.raises(UserError, match=message):
        print_plan(Settings().updated(MODEL | values, "the test"), **{"world_size": 2} | options)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("mine.yml", "seed: 1")
    ]


def test_overrides_must_be_a_block(tmp_path):
    (tmp_path / "plan.yml").write_text("overrides: [1]")
    with pytest.raises(UserError, match=r"plan\.yml:1: overrides must hold"):
        read_files([tmp_path / "plan.yml"])
