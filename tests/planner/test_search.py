"""Traffic, time, and the ranking."""

from dataclasses import replace

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.fake_job import fake_job
from megatron.config import Config, read_files
from megatron.config.training import divisors
from megatron.errors import UserError
from megatron.mpu.startup import join_job
from megatron.planner import GPUS, Estimate, Search, peak_memory
from megatron.planner.fitting import largest_that_fits
from megatron.planner.memory import fits
from megatron.planner.search import TIERS, as_written, grids, variants
from tests.planner.helpers import LLAMA, MODEL, job_of, two_steps
from tests.support.harness import ROOT

H100 = GPUS["h100"]


class BytesSent(TorchDispatchMode):
    """What rings would send for the collectives that really are called."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "deepy":  # Overlapped collectives run inside these.
            with self:
                return operator.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs or {})
        if operator.namespace == "c10d" and "recv" not in operator.name():
            leaves = tree_leaves(args)
            size = max(leaf.nbytes for leaf in leaves if hasattr(leaf, "nbytes"))
            group = next(leaf for leaf in leaves if type(leaf).__name__ == "ScriptObject")
            share = 1 - 1 / dist.ProcessGroup.unbox(group).size()
            factors = {"c10d::send": 1, "c10d::alltoall_base_": 1, "c10d::allreduce_": 2 * share}
            self.total += size * factors.get(operator.name(), share)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("values", "world_size"),
    [
        *(({"zero_optimization": {"stage": stage}}, 4) for stage in range(4)),
        ({"zero_optimization": {"stage": 3}, "zero_shard_size": 2}, 8),
        ({"model_parallel_size": 2}, 2),
        ({"model_parallel_size": 2, "sequence_parallel": True, "gpt_j_residual": True}, 2),
        ({"pipe_parallel_size": 3, "num_layers": 7, "make_vocab_size_divisible_by": 512}, 3),
    ],
    ids=str,
)
def test_the_traffic_is_what_a_rank_sends(values, world_size):
    job = job_of(MODEL | LLAMA | values, world_size)
    with fake_job(1, world_size):
        mesh, device = join_job(job.config)
        with BytesSent() as sent:
            two_steps(job, mesh, device)
    assert sum(Estimate.of(job).speed.traffic.values()) == pytest.approx(sent.total / 2, rel=0.05)


def test_the_bubble_of_equal_stages_is_the_textbook_one():
    values = MODEL | {"num_layers": 8, "pipe_parallel_size": 4, "gradient_accumulation_steps": 12}
    assert Estimate.of(job_of(values, 4, H100)).speed.bubble == pytest.approx(3 / 15, abs=0.002)


def test_a_slow_network_favours_hybrid_sharding():
    values = read_files([ROOT / "configs/llama-8B.yml"]).values
    slow = replace(H100, network_bandwidth=2)
    flat, hybrid = (job_of(values | {"zero_shard_size": size}, 64, slow) for size in (None, 8))
    assert Estimate.of(hybrid).speed.seconds < Estimate.of(flat).speed.seconds / 2
    assert peak_memory(hybrid).total > peak_memory(flat).total


def test_pruning_loses_no_better_layout():
    values = MODEL | {"hidden_size": 2048, "max_position_embeddings": 1024, "precision": "bf16"}
    config, device, times = Config.from_values(values), H100.with_memory(8), {}
    for grid in grids(config, 4, 2, device):
        for keys in variants(config, grid, device, TIERS[0]):
            for micro in divisors(4 // grid.data):
                batch = {"train_micro_batch_size_per_gpu": micro, "train_batch_size": 4}
                batch["gradient_accumulation_steps"] = None
                try:
                    job = job_of(values | as_written(keys) | batch, 2, device)
                except UserError:
                    continue
                if fits(job) and job.batching.accumulation >= grid.pipe:
                    times.setdefault(grid, []).append(Estimate.of(job).speed.seconds)
    found = [
        choice.estimate.speed.seconds for choice in Search(config, 128, 4, 2, device).ranked(2)
    ]
    assert len(times) == 3
    assert found == sorted(map(min, times.values()))[:2]


@settings(max_examples=10)
@given(
    world_size=st.sampled_from([1, 2, 6, 12, 16]),
    batch_size=st.sampled_from([6, 16, 48]),
    gib=st.sampled_from([4.5, 80]),
    model=st.sampled_from([{}, LLAMA, {"moe_num_experts": 4}, {"optimizer": {"type": "muon"}}]),
)
def test_every_choice_is_a_valid_config_that_keeps_the_batch(world_size, batch_size, gib, model):
    values = MODEL | model | {"hidden_size": 1024, "max_position_embeddings": 2048}
    device = H100.with_memory(gib)
    choices = Search(Config.from_values(values), 128, batch_size, world_size, device).ranked(3)
    assert choices or gib < 80
    for overrides, estimate in choices:
        job = job_of(values | overrides, world_size, device)
        assert job.batching.size == batch_size
        assert Estimate.of(job)[1:] == estimate[1:]
        assert estimate.memory.total <= 0.9 * gib * 2**30


def test_auto_leaves_a_pipeline_enough_micro_batches():
    job = job_of(MODEL | {"pipe_parallel_size": 2}, 2, H100)
    job = replace(job, batching=job.batching.resized(48, growth=1))
    assert largest_that_fits(job).batching.accumulation == 8
