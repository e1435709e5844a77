"""One rank of a large job, on PyTorch's fake process group, which moves no data."""

import gc
import sys
import tracemalloc
from contextlib import ExitStack

import pytest
import torch.distributed as dist

from benchmarks.fake_job import CONFIG, fake_job, rehearse
from megatron.config import Config, Settings, read_files
from megatron.training.loop import set_up
from megatron.training.starting import start_run


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1023])
def test_a_rank_of_175b_on_1024_gpus_builds_and_steps(rank):
    run = rehearse(Config.from_settings(read_files([CONFIG])), rank, passes=1, world_size=1024)
    assert run.weights == pytest.approx(174.6e9 / 64, rel=0.04)
    assert run.masters == pytest.approx(run.weights / 16, rel=0.01)


def start_up(values, world_size):
    """The groups, Python calls and Python bytes that a rank needs until it can take a step."""
    calls = 0

    def count(frame, event, _):
        """The calls that deepy makes. PyTorch 2.14 makes some for each rank of a new group."""
        nonlocal calls
        caller = frame.f_back if event == "call" else frame
        calls += caller.f_globals.get("__name__", "").startswith("megatron.")

    with fake_job(0, world_size), ExitStack() as resources:
        gc.disable()
        tracemalloc.start()
        sys.setprofile(count)
        try:
            set_up(*start_run(Settings().updated(values, "the test")), resources)
        finally:
            sys.setprofile(None)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            gc.enable()
        return len(dist.distributed_c10d._world.pg_map), calls, peak


def test_start_up_does_not_grow_with_the_ranks(tiny, tmp_path):
    values = tiny | {
        "save": str(tmp_path / "save"),
        "model_parallel_size": 2,
        "pipe_parallel_size": 2,
        "context_parallel_size": 2,
        "zero_optimization": {"stage": 1},
        "train_batch_size": 2048,
        "train_micro_batch_size_per_gpu": 1,
        "train_iters": 1,
        "eval_iters": 0,
    }
    start_up(values, 16)  # imports, and the data's index
    (groups, calls, peak), large = start_up(values, 16), start_up(values, 16384)
    assert large[0] == groups
    assert 0 < large[1] < 1.02 * calls
    assert large[2] - peak < 300 * 16384  # PyTorch lists each group's ranks
