"""CPU processes over gloo."""

import os
import resource
import sys

import torch

from megatron.backends.base import Backend, can_build_extensions


class CpuBackend(Backend):
    name = "cpu"
    process_group_backend = "gloo"
    pins_memory = False
    # 256 rows of GPT-2's vocabulary. Fewer slow the matmuls, and more leave the cache.
    logits_per_chunk = 13 * 10**6
    compiler_needs = "a C++ compiler and Python's headers"

    def claim_device(self, local_rank: int) -> torch.device:
        return torch.device("cpu")

    def can_compile(self) -> bool:
        default = "clang++" if sys.platform == "darwin" else "g++"
        return can_build_extensions(os.environ.get("CXX", default))

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def peak_memory(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
