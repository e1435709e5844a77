"""`Backend`, the interface to a kind of device."""

import shutil
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron.config import Config, Layout

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
RankLists = list[list[int]]
"""All the groups along one axis. A rank's place on the axis is its index in its list."""
Reduction = Literal["sum", "max"]


def can_build_extensions(*compilers: str) -> bool:
    """Whether one of the compilers is installed, and Python's headers."""
    return (
        any(map(shutil.which, compilers))
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )


def allow_many_graphs() -> None:
    """Raise Dynamo's limit: attention types, evaluation and lengths each multiply the graphs."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)


class Collectives(Protocol):
    """The collectives of one axis, for a device whose tensors a process group cannot send."""

    def reduce_(self, tensor: Tensor, reduction: Reduction) -> Tensor: ...

    def all_gather(self, tensor: Tensor) -> Tensor: ...

    def reduce_scatter(self, tensor: Tensor) -> Tensor: ...


class Backend(ABC):
    """A kind of device. The defaults suit a CPU."""

    name: str
    process_group_backend: str
    pins_memory: bool
    """Whether copies to and from the host are faster, and asynchronous, with pinned memory."""
    logits_per_chunk: int
    """The number of logits that the fused loss holds at a time."""
    compiler_needs: str
    """A description of what `can_compile` looks for."""
    compiles_every_shape = False
    """Whether each new shape costs a compilation, so that work must not depend on the data."""
    has_fused_adamw = True
    """Whether PyTorch's fused AdamW runs here, with its scale and its flag to skip."""
    compiles_own_operators = True
    """Whether compiled graphs may hold this package's custom operators."""

    def prepare(self, config: Config) -> None:  # noqa: B027
        """Set the environment that the device's libraries will read, or refuse the config."""

    def check_usable(self) -> None:  # noqa: B027
        """Raise `UserError` if this process cannot use the device."""

    def device_count(self) -> int | None:
        """Devices on this host, or None where any number of processes may share it."""
        return None

    @abstractmethod
    def claim_device(self, local_rank: int) -> torch.device:
        """Make one device this process's own."""

    def rank_order(self, layout: Layout) -> Tensor:
        """The global ranks by stage, data, context and tensor rank. All ranks ask together."""
        return torch.arange(layout.world_size)

    def new_group(self, rank_lists: RankLists, own: list[int], timeout: timedelta) -> Any:
        """The process group of `own`, which is this rank alone if it is in none of the lists."""
        # Only this rank's group is made, so the time does not grow with the job. A group's name
        # depends on how many its members have made before, so a rank that is in none makes one too.
        # Under NCCL this is one split of the default group, which all ranks must enter together.
        return dist.new_group(own, timeout, use_local_synchronization=True)

    def collectives(
        self, rank_lists: RankLists, group: dist.ProcessGroup, spans_stages: bool
    ) -> Collectives | None:
        """The device's own collectives, or None where `group` sends its tensors."""
        return None

    @abstractmethod
    def can_compile(self) -> bool:
        """Whether what `torch.compile` needs is installed."""

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Compile as one graph. The `options` are Inductor's."""
        return torch.compile(function, fullgraph=True, options=options or None)

    def only_compiles(self) -> bool:
        """Whether this run only collects graphs for the compiler, so that results are dummies."""
        return False

    def make_deterministic(self) -> None:  # noqa: B027
        """Use only deterministic kernels."""

    def allow_tf32(self) -> None:  # noqa: B027
        """Let fp32 matmuls use TF32, where the device has it."""

    def check_fp8(self) -> None:  # noqa: B027
        """Raise `UserError` if the device has no FP8 matmul. A CPU emulates one, slowly."""

    def add_matmul_(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total += left @ right`, where `total` may be fp32 and the operands are not."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            total.add_(left @ right)

    def causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None
    ) -> Tensor | None:
        """The device's own kernel on [batch, heads, length, width], if it has one for the shape.

        `scale` multiplies the scores, and defaults to 1 / sqrt(width).
        """
        return None

    def activation_checkpoint(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """Activation checkpointing: save the inputs, and rerun `function` in the backward pass."""
        # The blocks seed their own dropout.
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)

    def operand(self, number: int, device: torch.device) -> Tensor | int:
        """A number that differs between steps or ranks, in a form that leaves graphs the same."""
        return number

    def prefetch(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        """Move a batch to the device from the prefetch thread, where the device allows that."""
        return tensors

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor or a copy, on which work outside the step compiles nothing."""
        return tensor

    def capture_graph(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Run `work`, and return its result and a replay: a CUDA graph, where there are any."""
        return work(), work

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the generator that kernels on this process's device draw from."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work queued on the device."""

    @abstractmethod
    def peak_memory(self) -> int:
        """The most bytes that this process has held on the device."""

    def peak_tflops(self, dtype: torch.dtype) -> float | None:
        """The data sheet's dense matmul rate, where known."""
        return None
