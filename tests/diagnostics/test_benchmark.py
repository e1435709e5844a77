"""`deepy bench` runs the step that training runs. How long that takes is not asserted."""

import json
from functools import partial
from pathlib import Path

import pytest

from megatron.config import Settings
from megatron.diagnostics.benchmark import benchmark
from tests.support.harness import column, run_ranks, run_script, train, write_config
from tests.support.probes import layout


def bench(values, tmp_path):
    settings = Settings().updated(values | {"bench_output": str(tmp_path / "b.json")}, "the test")
    run_ranks(values.get("num_gpus", 1), partial(benchmark, overwrite=True), settings)
    return json.loads((tmp_path / "b.json").read_text())


def test_on_real_tokens_it_gives_trainings_losses_and_saves_nothing(tiny, tmp_path):
    values = tiny | layout(pipe=2, bench_steps=7, peak_theoretical_tflops=1e-3)
    result = bench(values | {"save": str(tmp_path / "save")}, tmp_path)
    assert not (tmp_path / "save").exists()
    assert result["losses"] == pytest.approx(column(train(tiny), "loss"), abs=1e-5)
    assert (result["steps"], result["trainable_parameters"]) == (7, 48_320)
    assert result["tokens_per_second"] == pytest.approx(128 / result["median_step_seconds"])
    flops = 6 * (3 * 12 * 32 * 32 + 301 * 32) + 6 * 3 * 32 * 16
    assert result["mfu"] == pytest.approx(result["tokens_per_second"] * flops / 2 / 1e9)


def test_ranks_stop_together_after_a_duration(tiny, tmp_path):
    values = tiny | layout(data=2, bench_seconds=0.5, bench_warmup_steps=0, bench_steps=10**6)
    result = bench(values | {"data_path": None}, tmp_path)
    assert result["steps"] == len(result["losses"])
    assert result["steps"] * result["slowest_step_seconds"] >= 0.5


def test_it_reaches_the_profiled_steps_and_times_none_of_them(tiny, tmp_path):
    values = tiny | {"train_iters": 2, "bench_warmup_steps": 1, "bench_steps": 2, "profile": True}
    early = bench(values | {"profile_step_start": 3, "profile_step_stop": 4}, tmp_path)
    assert (early["steps"], len(early["losses"])) == (2, 5)
    late = bench(values | {"log_dir": str(tmp_path / "late")}, tmp_path)
    assert (late["steps"], len(late["losses"])) == (2, 12)
    assert (tmp_path / "late/rank0.pt.trace.json").exists()


def test_the_command_prints_a_table_and_profiles(tiny, tmp_path):
    values = {key: value for key, value in tiny.items() if key not in ("data_path", "vocab_file")}
    keys = ["profile=true", "profile_step_start=2", "profile_step_stop=2", "bench_steps=2"]
    result = run_script(
        "deepy.py", "bench", write_config(tmp_path / "a.yml", values), "--set", *keys
    )
    assert result.returncode == 0, result.stderr
    assert "synthetic tokens" in result.stdout
    assert "step time, median of 2" in result.stdout
    operators = json.loads(Path(tiny["log_dir"], "rank0.operators.json").read_text())
    shapes = [row["shapes"][:2] for row in operators if row["name"] == "aten::mm"]
    assert [[32, 32], [32, 50257]] in shapes
