"""Trainium 2 and later as an ordinary eager device, through AWS's native torch-neuronx."""

import importlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron.backends.base import RankLists
from megatron.backends.trainium import TrainiumBackend
from megatron.config import Config
from megatron.errors import UserError
from megatron.runtime.trainium import host, variables


class NeuronBackend(TrainiumBackend):
    name = "neuron"
    process_group_backend = "cpu:gloo,neuron:neuron"
    packages = ("torch_neuronx",)
    dummy_run_variable = "TORCH_NEURONX_COMPILE_ONLY"
    logits_per_chunk = 2**27
    compiler_needs = "AWS's neuronx-cc"
    has_fused_adamw = False  # It has one, which neither scales nor skips.
    compiles_own_operators = False

    def check_usable(self) -> None:
        super().check_usable()
        if host.core().chip.family == "trn1" or not host.missing("libneuronxla"):
            raise UserError(
                "device: neuron needs trn2 or later, and torch-neuronx 2.13 or later. This host's "
                "chips or packages are those for XLA: use --set device=xla."
            )

    def prepare(self, config: Config) -> None:
        super().prepare(config)
        if config.parallel.pipe > 1:
            variables.use_efa("pipe_parallel_size, even on one host,")

    def use_cache(self, folder: str) -> None:
        variables.set_native_cache(folder)

    def claim_device(self, local_rank: int) -> torch.device:
        """Register the device. The process group picks the core, so make no tensor before that."""
        self.set_place()
        importlib.import_module("torch_neuronx")  # registers the device and its backends
        return torch.device("neuron")

    def new_group(self, rank_lists: RankLists, own: list[int], timeout: timedelta) -> Any:
        """Create all of an axis's groups, since torch-neuronx compiles a collective for all."""
        if len(rank_lists[0]) > 1:
            groups = [dist.new_group(ranks, timeout) for ranks in rank_lists]
            if own in rank_lists:
                return groups[rank_lists.index(own)]
        return super().new_group(rank_lists, own, timeout)

    def can_compile(self) -> bool:
        return not host.missing("neuronxcc")

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Compile with graph breaks: an operator that AWS's compiler lacks runs eagerly."""
        return torch.compile(function, backend="neuron", dynamic=False)

    def seed(self, seed: int) -> None:
        torch.get_device_module("neuron").manual_seed(seed)

    def synchronize(self) -> None:
        torch.get_device_module("neuron").synchronize()

    def peak_memory(self) -> int:
        return torch.get_device_module("neuron").max_memory_allocated()
