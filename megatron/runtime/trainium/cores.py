"""AWS's data sheets, and the groups of cores that its runtime can connect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron.errors import UserError

CHIPS_IN_A_FULL_HOST = 16
FLASH_LENGTH = 2048
"""AWS's flash attention takes multiples of this."""


class Chip(NamedTuple):
    """One Trainium chip's data sheet. FLOP rates are dense, and bandwidths are in GB/s."""

    family: str
    physical_cores: int
    memory_gib: float
    half_tflops: float
    fp32_tflops: float
    memory_bandwidth: float


TRN1 = Chip("trn1", 2, 32, 190, 47.5, 880)
TRN2 = Chip("trn2", 8, 96, 667, 181, 2900)
TRN3 = Chip("trn3", 8, 144, 671, 183, 4900)


@dataclass(frozen=True)
class Core:
    """A logical NeuronCore, which is what one rank runs on."""

    chip: Chip
    joined: int
    """How many physical cores act as this one: `NEURON_LOGICAL_NC_CONFIG`."""
    rank_counts: Sequence[int] = ()
    """The numbers of ranks that a host can run. Empty where AWS gives no list."""
    tensor_sizes: Sequence[int] = ()

    @property
    def per_chip(self) -> int:
        return self.chip.physical_cores // self.joined

    @property
    def memory_gib(self) -> float:
        return self.chip.memory_gib / self.per_chip

    def peak_tflops(self, is_fp32: bool) -> float:
        return (self.chip.fp32_tflops if is_fp32 else self.chip.half_tflops) / self.per_chip

    def check_groups(
        self, ranks_per_host: int, tensor: int, data: int, device: str, pipe: int = 1
    ) -> None:
        """Refuse groups that the runtime cannot connect. It would, but only after compiling."""
        family, is_xla = self.chip.family, device == "xla"
        if is_xla and self.rank_counts and ranks_per_host not in self.rank_counts:
            raise UserError(
                f"a {family} host runs {_either(self.rank_counts)} ranks, not {ranks_per_host}. "
                "Set num_gpus to one of those."
            )
        if is_xla and pipe > 1 and pipe % 2:
            raise UserError(
                f"pipe_parallel_size is {pipe}, but under device: xla, neuronx-distributed pairs "
                "even stages with odd ones. Choose an even size."
            )
        full_host = self.per_chip * CHIPS_IN_A_FULL_HOST
        # The halves of a host touch only if folded, which neuronx-distributed does.
        sizes = [size for size in self.tensor_sizes if is_xla or size != full_host // 2]
        if sizes and tensor not in sizes and (is_xla or ranks_per_host == full_host):
            raise UserError(
                f"model_parallel_size is {tensor}, but under device: {device}, {family} connects "
                f"tensor groups of {_either(sizes)} cores. Choose one of those."
            )
        if self.chip is TRN1 and tensor == 4 and (ranks_per_host != full_host or data % 8):
            raise UserError(
                "model_parallel_size: 4 takes every eighth core of a trn1 host, so it needs 32 "
                "ranks on each host and a multiple of 8 data ranks. Otherwise choose 2 or 8."
            )


CORES = [
    Core(TRN1, 1, rank_counts=(1, 2, 8, 32), tensor_sizes=(1, 2, 4, 8, 32)),
    Core(TRN2, 2, rank_counts=(1, 4, 16, 64), tensor_sizes=(1, 4, 16, 32, 64)),
    Core(TRN2, 1, tensor_sizes=(1, 4, 8, 32, 64, 128)),
    Core(TRN3, 2),
    Core(TRN3, 1),
]
"""The supported cores. Each family's first is its default."""


def core_of(family: str, joined: str | None = None) -> Core:
    cores = [core for core in CORES if core.chip.family == family]
    for core in cores:
        if not joined or joined == str(core.joined):
            return core
    raise UserError(
        f"NEURON_LOGICAL_NC_CONFIG is {joined!r:.50}, but {family} takes "
        f"{_either([core.joined for core in cores])}. Change it, or unset it."
    )


def _either(numbers: Sequence[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
