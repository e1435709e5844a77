"""The CUDA paths of overlap, FP8 and experts: on GPUs, and with stand-ins where there are none."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import _symmetric_memory

from benchmarks.fake_job import fake_job
from benchmarks.step_counts import EXPERTS, MODEL, SEQUENCE, TENSOR, build
from megatron import mpu
from megatron.model.ffn.moe import grouped
from megatron.mpu import fp8, overlap, symmetric_memory
from megatron.mpu.matmul import Operand, add_matmul_
from tests.mpu.test_overlap import FP8, FP32, LORA, errors_against_plain_collectives
from tests.support.harness import run_ranks

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class SharedFiles:
    """Stands in for GPUs that map each other's memory, under PyTorch's own transfer loops."""

    def __init__(self, folder):
        self.rank, self.world_size, self.reads = dist.get_rank(), dist.get_world_size(), 0
        paths = [f"{folder}/rank{rank}" for rank in range(self.world_size)]
        self.memory = [torch.from_file(p, True, 2**20, dtype=torch.uint8) for p in paths]

    def barrier(self, channel=0):
        dist.barrier()

    def get_buffer(self, rank, shape, dtype, storage_offset=0):
        self.reads += rank != self.rank
        return self.memory[rank].view(dtype)[storage_offset:][: shape.numel()].view(shape)


def _with_shared_files(folder, cases):
    axis = mpu.initialize_model_parallel(3).tensor
    files, stream = SharedFiles(folder), mock.MagicMock()
    stream.__exit__.return_value = False
    for patch in [
        mock.patch.object(_symmetric_memory, "get_symm_mem_workspace", return_value=files),
        mock.patch.object(_symmetric_memory, "_get_backend_stream", return_value=stream),
        mock.patch.multiple(torch.cuda, current_stream=lambda: stream, _sleep=mock.DEFAULT),
        mock.patch.object(torch.accelerator, "current_stream", return_value=stream),
        mock.patch.object(symmetric_memory, "_visible_gpus", return_value=["a", "b", "c"]),
        mock.patch.object(symmetric_memory, "_are_linked", return_value=True),
    ]:
        patch.start()
    verdicts = []
    for fault in [
        mock.patch.object(symmetric_memory, "_visible_gpus", return_value=[str(axis.rank)]),
        mock.patch.object(symmetric_memory, "_are_linked", return_value=axis.rank > 0),
        mock.patch.object(files, "get_buffer", side_effect=RuntimeError("not permitted")),
        mock.patch.object(files, "get_buffer", side_effect=TypeError("another signature")),
        mock.patch.object(files, "memory", [torch.zeros_like(part) for part in files.memory]),
        mock.MagicMock(),
    ]:
        symmetric_memory._is_usable.clear()
        with fault:
            verdicts.append(symmetric_memory.enable_if_usable(axis, torch.device("cpu")))
    files.reads = 0
    return verdicts, errors_against_plain_collectives(cases), files.reads


def test_symmetric_memory_is_used_only_after_a_trial_and_changes_no_gradient(tmp_path):
    three = {"model_parallel_size": 3, "hidden_size": 48, "num_attention_heads": 3}
    three |= FP32 | {"max_position_embeddings": 48}
    cases = [SEQUENCE | three | keys for keys in (LORA, {"te_fp8_mha": True})]
    for verdicts, errors, reads in run_ranks(3, _with_shared_files, tmp_path, cases):
        assert verdicts == [False] * 5 + [True]
        assert errors[0] < 1e-5 and errors[1] < 0.05
        assert reads == 2 * (2 * 4) * 8 * 2  # cases, micro-batches, collectives and peers


def _on_fake_gpus():
    """PyTorch's shape functions check the layouts and dtypes that its CUDA kernels need."""
    scaled_mm = torch._scaled_mm

    def through_a_copy(*operands, out=None, **options):  # `out` has no shape function
        result = scaled_mm(*operands, **options)
        assert out is None or (out.shape, out.dtype) == (result.shape, result.dtype)
        return result

    dist.destroy_process_group()
    with fake_job(1, 4), FakeTensorMode(), mock.patch("torch._scaled_mm", through_a_copy):
        parallel = mpu.TensorParallel(mpu.Axis.of(dist.group.WORLD), sequence=True)
        group, device, bf16 = dist.group.WORLD.group_name, torch.device("cuda", 0), torch.bfloat16
        weight = fp8.Fp8Weight.of(torch.empty(96, 64, device=device, dtype=bf16))
        right = (weight.values.T, weight.scale)
        for rows in (16, overlap.MIN_GPU_ROWS):
            x = fp8.cast(weight.scale.new_empty((rows, 64), dtype=bf16), fp8.E4M3, parallel.axis)
            # The operators' bodies: on fake tensors, calling them runs only their shape functions.
            gathered, y = overlap.all_gather_mm._init_fn(*x, *right, None, bf16, group, True)
            for sequence in (False, True):
                options = (bf16, group, sequence, True)
                summed = overlap.mm_reduce._init_fn(gathered, x.scale, *right, y, *options)
                assert summed.shape == (rows if sequence else 4 * rows, 96)
                assert (summed.device, summed.dtype) == (device, bf16)
        _add_fp8_gradient(y, Operand(gathered, x.scale))

        experts = fp8.Fp8Weight.of(y.new_empty((4, 32, 96)))
        ends = y.new_empty(4, dtype=torch.int32)
        inner = grouped._fp8_matmul(fp8.cast_rows(y), experts.values.mT, experts.scale, ends)
        back = grouped._fp8_matmul(fp8.cast_rows(inner), experts.transposed.mT, experts.scale, ends)
        assert (back.shape, back.device, back.dtype) == (y.shape, device, bf16)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def _add_fp8_gradient(gradient, x):
    left = fp8.cast(gradient, fp8.E5M2).transposed().row_major()
    total = gradient.new_ones((gradient.shape[1], x.values.shape[1]), dtype=torch.float32)
    add_matmul_(total, left, x.column_major())
    return total, 1 + left.unscaled(torch.float32) @ x.unscaled(torch.float32)


@pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need a CUDA build")
def test_the_operators_on_fake_cuda_tensors():
    run_ranks(1, _on_fake_gpus)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_an_fp8_weight_gradient_is_added_in_fp32(device):
    gradient, x = (torch.randn(64, width, device=device).bfloat16() for width in (48, 32))
    found, expected = _add_fp8_gradient(gradient, fp8.cast(x, fp8.E4M3))
    assert (found - expected).norm() < 1e-3 * expected.norm()  # bf16 would round by more


def _over_nccl(function, *args):
    """The harness has joined the ranks over gloo."""
    store = dist.PrefixStore("nccl", dist.distributed_c10d._get_default_store())
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    return function(*args)


ON_GPUS = {"device": "cuda", "max_position_embeddings": 2 * overlap.MIN_GPU_ROWS}


def _with_each_transport(cases):
    errors = errors_against_plain_collectives(cases)  # in symmetric memory, given NVLink
    print("symmetric memory:", symmetric_memory._is_usable)
    with mock.patch.object(symmetric_memory, "is_enabled", return_value=False):
        return errors, errors_against_plain_collectives(cases)


@needs_two_gpus
def test_overlap_changes_no_gradient_on_gpus():
    cases = [FP32 | TENSOR, FP32 | SEQUENCE, FP32 | SEQUENCE | {"compile": True}]
    cases += [FP8 | SEQUENCE] * (torch.cuda.get_device_capability() >= (8, 9))
    by_rank = run_ranks(2, _over_nccl, _with_each_transport, [keys | ON_GPUS for keys in cases])
    for errors in (errors for both in by_rank for errors in both):
        assert max(errors[:3]) < 1e-4 and max(errors) < 0.15


def _gradient_norms(cases):
    norms = []
    for keys in cases:
        engine, batch = build(MODEL | ON_GPUS | keys)
        engine.accumulate(batch)
        norms.append(float(engine.update().grad_norm))
    return norms


@needs_two_gpus
def test_expert_ranks_change_no_gradient_norm_on_gpus():
    cases = [FP32 | EXPERTS | {"expert_parallel_size": size} for size in (1, 2)]
    for alone, split in run_ranks(2, _over_nccl, _gradient_norms, cases):
        assert split == pytest.approx(alone, rel=1e-3)
