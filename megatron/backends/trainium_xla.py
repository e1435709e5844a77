"""Trainium behind torch-xla, with AWS's neuronx-distributed. It is the only way for trn1."""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.backends.trainium import TrainiumBackend
from megatron.backends.xla import XlaBackend
from megatron.config import Layout
from megatron.config.launch import RankInfo
from megatron.runtime.trainium import host, variables
from megatron.runtime.trainium.cores import FLASH_LENGTH

_FLASH_WIDEST_HEAD = 128


class TrainiumXlaBackend(TrainiumBackend, XlaBackend):
    packages = ("torch_xla", "libneuronxla", "torch_neuronx", "neuronx_distributed")
    dummy_run_variable = "NEURON_EXTRACT_GRAPHS_ONLY"

    def use_cache(self, folder: str) -> None:
        variables.set_xla_cache(folder)

    def claim_device(self, local_rank: int) -> torch.device:
        self.set_place()
        variables.set_for_xla(host.core())
        return super().claim_device(local_rank)

    def start_runtime(self, local_rank: int) -> None:
        """Connect the cores as torch-xla's rendezvous does. Until then, each is a job of one."""
        from torch_xla._internal import pjrt

        if (world_size := RankInfo.from_environment().world_size) > 1:
            pjrt.initialize_multiprocess(local_rank, variables.ranks_per_host(world_size))

    def rank_order(self, layout: Layout) -> Tensor:
        """AWS's order, in which a tensor group follows the chips' links, not their numbers."""
        from neuronx_distributed.parallel_layers import parallel_state

        self._start_collectives(layout.world_size)
        parallel_state.destroy_model_parallel()  # or it would consult an earlier mesh
        with _groups_on_xla():
            parallel_state.initialize_model_parallel(
                tensor_model_parallel_size=layout.tensor,
                pipeline_model_parallel_size=layout.pipe,
                skip_collective_init=True,  # It would go through the default group, on the host.
                lnc_size=host.core().joined,
            )
        return torch.tensor(parallel_state.get_tensor_model_parallel_replica_groups()).flatten()

    def _start_collectives(self, world_size: int) -> None:
        """Run a first collective on all cores, during which the runtime connects them."""
        import torch_xla

        if world_size > 1 and (group := dist.group.WORLD):
            world = self.collectives([list(range(world_size))], group, spans_stages=True)
            world.reduce_(torch.ones(1).to(torch_xla.device()), "sum")

    def zero1_optimizer(self) -> type[torch.optim.Optimizer]:
        from neuronx_distributed.optimizer import NeuronZero1Optimizer

        return NeuronZero1Optimizer

    def causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None
    ) -> Tensor | None:
        _, heads, length, width = query.shape
        # The kernel multiplies in bf16, whatever it is given.
        if query.dtype != torch.bfloat16 or length % FLASH_LENGTH or width > _FLASH_WIDEST_HEAD:
            return None
        from neuronx_distributed.kernels.flash_attn import nki_flash_attn_func

        if scale is not None and not math.isclose(scale, width**-0.5):
            query = query * (scale * width**0.5)
        # Its backward pass takes no grouped heads.
        copies = heads // key.shape[1]
        key, value = (
            x[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for x in (key, value)
        )
        # It divides the heads among the joined cores, and would drop an odd one.
        joined = host.core().joined
        return nki_flash_attn_func(
            query, key, value, lnc=1 if heads % joined else joined, transpose_nki_inputs=False
        )

    def peak_memory(self) -> int:
        return host.peak_memory()


@contextmanager
def _groups_on_xla() -> Iterator[None]:
    """Create new groups on XLA. neuronx-distributed would use the default backend, gloo."""
    importlib.import_module("torch_xla.distributed.xla_backend")
    # That import replaces `dist.new_group` with one that insists on an XLA default group.
    original = dist.distributed_c10d.new_group
    dist.new_group = partial(original, backend="xla")
    try:
        yield
    finally:
        dist.new_group = original
