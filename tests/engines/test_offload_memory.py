"""Pinned host memory, and the planner's count of it. Without a GPU, a mock is CUDA's runtime."""

import mmap

import pytest
import torch

from megatron.engines.zero import base
from megatron.planner import GPUS
from megatron.planner.memory import host_memory
from tests.planner.helpers import MODEL, job_of

OFFLOAD = {"zero_optimization": {"stage": 1, "cpu_offload": True}}


@pytest.mark.parametrize("shape", [(0, 8), (3,), (1024,), (1025, 1024)])
def test_only_a_tensors_own_pages_are_pinned_and_only_while_it_lives(monkeypatch, shape):
    locked = {}
    monkeypatch.setattr(base.cuda_host, "pin_memory", locked.__setitem__)
    monkeypatch.setattr(base.cuda_host, "unpin_memory", locked.pop)
    alias = base.empty_pinned(torch.Size(shape)).data
    assert (alias.shape, alias.dtype, len(locked)) == (shape, torch.float32, alias.numel() > 0)
    for start, size in locked.items():
        assert (start, start % mmap.PAGESIZE, size % mmap.PAGESIZE) == (alias.data_ptr(), 0, 0)
        assert 0 <= size - alias.nbytes < mmap.PAGESIZE
    del alias
    assert not locked


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_copies_reach_it_from_a_gpu():
    values = torch.randn(1025, 1024, device="cuda")
    host = base.empty_pinned(values.shape).copy_(values, non_blocking=True)
    torch.cuda.synchronize()
    assert torch.equal(host, values.cpu())


def test_the_planner_rounds_up_what_pytorchs_allocator_pins():
    ours, theirs = (
        job_of(MODEL | OFFLOAD | {"engine": engine}, 2, GPUS["h100"])
        for engine in ("torch", "deepspeed")
    )
    masters = 4 * ours.parts[0].weights.total / 2
    assert 2**18 < masters < 2**19
    assert (host_memory(ours)[0], host_memory(theirs)[0]) == (4 * masters, 2 * masters + 2 * 2**19)

    inputs = {"checkpoint_activations": True, "checkpoint_in_cpu": True, "hidden_size": 96}
    job = job_of(MODEL | inputs, 1, GPUS["h100"])
    assert job.stream_bytes == 3 * 2**15
    assert host_memory(job)[0] == MODEL["num_layers"] * 2**17
