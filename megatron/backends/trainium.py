"""The base of the backends for AWS's two Trainium software stacks."""

import os
from abc import abstractmethod

import torch

from megatron.backends.base import Backend
from megatron.config import Config
from megatron.config.launch import RankInfo
from megatron.errors import UserError
from megatron.runtime.trainium import host, variables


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
                f"of its environments (see docs/trainium.md), or {host.USE_THE_CPU}."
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
