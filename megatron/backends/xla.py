"""Devices behind torch-xla: its CPU device, and Trainium through a subclass.

Operations are only traced. `cut_graph` compiles what has been traced, unless it has seen that graph
before, and launches it. torch-xla reads its environment on import, so nothing imports it before
`claim_device`.
"""

import importlib.util
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.backends.base import Collectives, RankLists
from megatron.backends.cpu import CpuBackend
from megatron.backends.xla_collectives import (
    DeviceCollectives,
    IsolatedCollectives,
    StagedCollectives,
)
from megatron.errors import UserError

_FALLBACK_PREFIX = "aten::"


class XlaBackend(CpuBackend):
    """An XLA device. Gloo groups send host tensors, and `collectives` send the device's."""

    name = "xla"
    # One chunk: in a traced graph, more would only lengthen the compilation.
    logits_per_chunk = 2**62
    compiles_every_shape = True
    has_fused_adamw = False

    def check_usable(self) -> None:
        if importlib.util.find_spec("torch_xla") is None:
            raise UserError(
                "device: xla needs torch-xla, in an environment with PyTorch 2.9. "
                "`make .venv-xla` sets one up; see docs/reference/trainium.md."
            )

    def claim_device(self, local_rank: int) -> torch.device:
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # never ask a cloud's metadata server
        import torch_xla

        self.start_runtime(local_rank)
        # Before any backward pass, even on the CPU: autograd counts the devices only once.
        return torch_xla.device()

    def start_runtime(self, local_rank: int) -> None:
        """Connect this process's device to the others'. On the CPU device there is no way to."""

    def new_group(self, rank_lists: RankLists, own: list[int], timeout: timedelta) -> Any:
        # `dist.new_group` may be torch-xla's replacement, which takes fewer arguments.
        return dist.distributed_c10d.new_group(own, timeout, use_local_synchronization=True)

    def collectives(
        self, rank_lists: RankLists, group: dist.ProcessGroup, spans_stages: bool
    ) -> Collectives:
        import torch_xla.runtime as xr

        if (xr.global_ordinal(), xr.world_size()) == (dist.get_rank(), dist.get_world_size()):
            own = DeviceCollectives(rank_lists, dist.get_world_size())
            return IsolatedCollectives(own, self.cut_graph) if spans_stages else own
        if xr.device_type() == "CPU":
            return StagedCollectives(group, self.cut_graph)
        # Its collectives would return their inputs, and every rank would train alone.
        raise UserError(
            f"rank {dist.get_rank()} of {dist.get_world_size()} is device {xr.global_ordinal()} "
            f"of {xr.world_size()} for XLA. Start one process for each device, with deepy.py "
            "or torchrun."
        )

    def zero1_optimizer(self) -> type[torch.optim.Optimizer]:
        """The optimizer that shards masters, reduces gradients and gathers weights in ZeRO 1."""
        from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer

    def can_compile(self) -> bool:
        return False

    def check_fp8(self) -> None:
        raise UserError("FP8 does not work on XLA. Use precision: bf16.")

    def activation_checkpoint(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """Use torch-xla's checkpoint. Without its barrier, XLA would merge the two passes."""
        from torch_xla.utils.checkpoint import checkpoint

        return checkpoint(function, *inputs, preserve_rng_state=False)

    def operand(self, number: int, device: torch.device) -> Tensor:
        # With a dimension: scalars of 0 or 1 become constants, and equal ones share an input.
        return torch.tensor([number]).to(device)

    def prefetch(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        import torch_xla.core.xla_model as xm

        return xm.send_cpu_data_to_device(tensors, device)

    def readable(self, tensor: Tensor) -> Tensor:
        import torch_xla

        if torch_xla._XLAC._check_tensor_need_materialization([tensor])[0]:
            self.cut_graph()  # one graph for all that is pending, and not one for each tensor
        return tensor.cpu()

    def seed(self, seed: int) -> None:
        import torch_xla

        torch_xla.manual_seed(seed, str(torch_xla.device()))

    def cut_graph(self) -> None:
        import torch_xla

        torch_xla.sync()

    def synchronize(self) -> None:
        import torch_xla

        torch_xla.sync(wait=True)

    def compiled_graphs(self) -> int:
        from torch_xla.debug import metrics

        return (metrics.metric_data("CompileTime") or [0])[0]

    def host_fallbacks(self) -> list[str]:
        """The operators that XLA could not trace, and ran on the CPU."""
        from torch_xla.debug import metrics

        return [name for name in metrics.counter_names() if name.startswith(_FALLBACK_PREFIX)]
