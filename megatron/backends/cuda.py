"""NVIDIA GPUs over NCCL."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from megatron.backends.base import Backend, can_build_extensions
from megatron.errors import UserError

# Dense 16-bit TFLOP/s. The first name found in the device's own wins.
PEAK_TFLOPS = {
    "H100 PCIe": 756.0,
    "H100 NVL": 835.0,
    "H200 NVL": 835.0,
    "H100": 989.0,
    "H200": 989.0,
    "GB200": 2500.0,
    "B200": 2250.0,
    "A100": 312.0,
    "L40S": 362.0,
    "V100": 125.0,
}


class CudaBackend(Backend):
    name = "cuda"
    process_group_backend = "nccl"
    pins_memory = True
    logits_per_chunk = 2**28
    compiler_needs = "Triton, a C compiler and Python's headers"

    @staticmethod
    def is_expected() -> bool:
        """Whether this job was given GPUs, working or not."""
        if torch.cuda.is_available():
            return True
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            return visible not in ("", "-1", "NoDevFiles")
        if "SLURM_JOB_ID" in os.environ:
            return os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
        return any(Path("/dev").glob("nvidia[0-9]*"))

    def check_usable(self) -> None:
        if not torch.cuda.is_available():
            cause = "finds no working GPU" if torch.version.cuda else "was built without CUDA"
            raise UserError(
                f"this job is meant for GPUs, but PyTorch {torch.__version__} {cause}. Check "
                "nvidia-smi and CUDA_VISIBLE_DEVICES, or ask for the CPU with --set device=cpu."
            )
        if torch.__version__ < "2.11.0a0":  # it compares as a version, and NVIDIA ships alphas
            raise UserError(
                f"GPUs need PyTorch 2.11 or later, and this is {torch.__version__}. "
                "Run: pip install --upgrade torch"
            )

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def claim_device(self, local_rank: int) -> torch.device:
        # Slurm may show each task its own GPU alone, as device 0.
        device = torch.device("cuda", local_rank if self.device_count() > 1 else 0)
        torch.cuda.set_device(device)
        return device

    def can_compile(self) -> bool:
        # Triton builds its launchers with the host's C compiler.
        compilers = (os.environ.get("CC", "gcc"), "clang")
        return importlib.util.find_spec("triton") is not None and can_build_extensions(*compilers)

    def make_deterministic(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    def allow_tf32(self) -> None:
        torch.set_float32_matmul_precision("high")

    def check_fp8(self) -> None:
        if torch.cuda.get_device_capability() < (8, 9):
            raise UserError(
                f"FP8 (precision: fp8, or te_fp8_mha) needs an Ada or Hopper GPU, or a later one, "
                f"but this is a {torch.cuda.get_device_name()}. Use precision: bf16."
            )

    def add_matmul_(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == left.dtype:
            super().add_matmul_(total, left, right)
        else:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)

    def capture_graph(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        # The first run compiles, and sets the libraries up for the stream that is then recorded.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            first = work()
        # `thread_local`: other threads go on pinning batches and writing checkpoints.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = work()
        first.record_stream(torch.cuda.current_stream())

        def replay() -> Tensor:
            graph.replay()
            return result

        return first, replay

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated()

    def peak_tflops(self, dtype: torch.dtype) -> float | None:
        name = torch.cuda.get_device_name()
        rates = (rate for model, rate in PEAK_TFLOPS.items() if model in name)
        return None if dtype == torch.float32 else next(rates, None)
