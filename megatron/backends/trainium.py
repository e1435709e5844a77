"""The backends for AWS's two Trainium software stacks."""

import importlib
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.backends.base import Backend, RankLists
from megatron.backends.xla import XlaBackend
from megatron.config import Config, Layout
from megatron.config.launch import RankInfo
from megatron.errors import UserError
from megatron.runtime.trainium import host, variables
from megatron.runtime.trainium.cores import FLASH_LENGTH

_FLASH_WIDEST_HEAD = 128


class TrainiumBackend(Backend):
    """Trainium, with each rank on one logical NeuronCore."""

    pins_memory = False
    compiles_every_shape = True
    packages: tuple[str, ...]
    dummy_run_variable: str

    def check_usable(self) -> None:
        if not host.chip_count():
            raise UserError(
                "this job is meant for Trainium, but there is no /dev/neuron0. Check neuron-ls "
                f"and the container's devices, or {host.USE_THE_CPU}."
            )
        if missing := host.missing(*self.packages):
            raise UserError(
                f"device: {self.name} on Trainium needs AWS's {', '.join(missing)}. Activate one "
                f"of its environments (see docs/reference/trainium.md), or {host.USE_THE_CPU}."
            )

    def device_count(self) -> int:
        return host.core_count()

    def prepare(self, config: Config) -> None:
        config.updated(device=self.name)  # refuses what `auto` has let pass
        core, precision = host.core(), config.precision
        layout = config.parallel.layout(RankInfo.from_environment().world_size)
        ranks = variables.ranks_per_host(layout.world_size)
        core.check_groups(ranks, layout.tensor, layout.data, self.name, layout.pipe)
        rounds = precision.compute == "fp32" and precision.allow_tf32
        variables.compiler_flags().check(core, "tf32" if rounds else precision.compute)
        if config.parallel.compile_cache:
            self.use_cache(config.parallel.compile_cache)

    @abstractmethod
    def use_cache(self, folder: str) -> None:
        """Keep compiled graphs in `folder`. Several hosts may share it."""

    def set_place(self) -> None:
        """Tell AWS's runtime this process's rank. Call this before the runtime starts."""
        place = RankInfo.from_environment()
        variables.set_place(place.rank, place.local_rank, place.world_size)
        # The groups have a gloo side, which would otherwise open a socket to every other rank.
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
        if variables.ranks_per_host(place.world_size) < place.world_size:
            variables.use_efa("a job on several hosts")

    def only_compiles(self) -> bool:
        return variables.is_on(self.dummy_run_variable)

    def make_deterministic(self) -> None:
        os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"] = "0"

    def check_fp8(self) -> None:
        raise UserError("FP8 does not work on Trainium. Use precision: bf16.")

    def peak_tflops(self, dtype: torch.dtype) -> float:
        return host.core().peak_tflops(is_fp32=dtype == torch.float32)


class NeuronBackend(TrainiumBackend):
    """Trainium 2 and later as an ordinary eager device, through AWS's native torch-neuronx."""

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


class TrainiumXlaBackend(TrainiumBackend, XlaBackend):
    """Trainium behind torch-xla, with AWS's neuronx-distributed. It is the only way for trn1."""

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
        import torch_xla
        from neuronx_distributed.parallel_layers import parallel_state

        if layout.world_size > 1 and (group := dist.group.WORLD):
            # The runtime connects the cores during a first collective on all of them.
            world = self.collectives([list(range(layout.world_size))], group, spans_stages=True)
            world.reduce_(torch.ones(1).to(torch_xla.device()), "sum")
        parallel_state.destroy_model_parallel()  # or it would consult an earlier mesh
        with _groups_on_xla():
            parallel_state.initialize_model_parallel(
                tensor_model_parallel_size=layout.tensor,
                pipeline_model_parallel_size=layout.pipe,
                skip_collective_init=True,  # It would go through the default group, on the host.
                lnc_size=host.core().joined,
            )
        return torch.tensor(parallel_state.get_tensor_model_parallel_replica_groups()).flatten()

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
