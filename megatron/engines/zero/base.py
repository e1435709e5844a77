"""`Zero`, the interface of every ZeRO stage."""

import math
import mmap
import weakref
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.cuda import _pin_memory_utils as cuda_host

from megatron.backends import DTYPES, backend_of
from megatron.config import Config
from megatron.model import Context
from megatron.model.head import Loss
from megatron.mpu import Axis, ParamSpec, Shard
from megatron.mpu.parameters import Declared


class Zero(ABC):
    """The owner of a rank's weights and gradients.

    A step is `begin_step`, its passes, `finish_backward`, the update and `after_update`.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self.parameters: dict[Shard, nn.Parameter] = {}
        self.copies: dict[Tensor, Tensor] = {}
        """The compute copy of each master weight that has one. The optimizer refreshes it."""
        self._host_gradients: dict[Shard, Tensor] = {}
        self._has_run = False
        self._device = device
        self._offloads = config.parallel.zero_optimization.offloads
        self.master_device = torch.device("cpu") if self._offloads else device
        self._compute_dtype = DTYPES[config.precision.compute]
        self._gradient_dtype = DTYPES[
            config.precision.gradients(config.parallel.zero_optimization.stage)
        ]

    def begin_step(self) -> None:
        """Clear the last step's gradients."""

    def before_backward(self, is_last: bool) -> None:
        """Prepare a backward pass. With `is_last`, its layers get no more gradient this step."""

    def run_micro_batch(self, model: nn.Module, context: Context, is_last: bool) -> Loss:
        """A forward and a backward pass through the whole model."""
        loss: Loss = model(context.tokens, context=context)
        self.before_backward(is_last)
        loss.total.backward(context.gradient_scale)
        return loss

    @abstractmethod
    def finish_backward(self) -> dict[Shard, Tensor]:
        """Each trained shard's gradient, reduced over the replicas, in fp32.

        It is on the compute device, except under DeepSpeed's offload, which leaves it on the host.
        """

    def to_master_device(self, shard: Shard, gradient: Tensor) -> Tensor:
        """The gradient on the master's device. A copy to the host is asynchronous."""
        if gradient.device == shard.values.device:
            return gradient
        if shard not in self._host_gradients:
            self._host_gradients[shard] = self._empty_master(gradient.shape)
        return self._host_gradients[shard].copy_(gradient, non_blocking=True)

    def release(self) -> None:
        """Free what forward-only passes have gathered."""

    def after_update(self) -> None:
        """Take note that the optimizer has changed the masters and their `copies`."""

    def expect_new_masters(self) -> None:
        """Take note that the masters are about to be loaded again, as in a rollback."""
        self._has_run = False

    def _copy_first_masters(self) -> None:
        """Copy the masters before the first forward pass, once they are initialised or loaded."""
        if not self._has_run:
            self._copy_masters()
        self._has_run = True

    def _copy_masters(self) -> None:
        for master, copy in self.copies.items():
            copy.copy_(master)

    def _empty_master(self, shape: torch.Size) -> Tensor:
        if self._offloads and backend_of(self._device.type).pins_memory:
            return empty_pinned(shape)
        return torch.empty(shape, device=self.master_device)

    def _add_shard(self, declared: Declared, own_rows: Tensor, within: Axis, across: Axis) -> Shard:
        name, spec, parameter = declared.name, declared.spec, declared.tensor
        master = own_rows
        if parameter.requires_grad and (self._offloads or own_rows.dtype != torch.float32):
            master = self._empty_master(own_rows.shape)
            self.copies[master] = own_rows
        first_row = rows_per_rank(spec, within) * within.rank
        shard = Shard(name, spec, master, first_row, data_copies=across)
        self.parameters[shard] = parameter
        return shard


def rows_per_rank(spec: ParamSpec, within: Axis) -> int:
    """The rows in a ZeRO shard. The last ranks may get fewer, or none."""
    return -(-spec.local_shape[0] // within.size)


def empty_pinned(shape: torch.Size) -> Tensor:
    """An fp32 tensor in pinned memory. `pin_memory=True` would round up to a power of two."""
    page, count = mmap.PAGESIZE // 4, math.prod(shape)
    if not count:
        return torch.empty(shape, device="cpu")
    # CUDA locks whole pages, so no two tensors share one.
    length = math.ceil(count / page) * page
    block = torch.empty(length + page, device="cpu")
    pages = block[-block.data_ptr() % mmap.PAGESIZE // 4 :][:length]
    cuda_host.pin_memory(pages.data_ptr(), pages.nbytes)
    unpin = weakref.finalize(block.untyped_storage(), cuda_host.unpin_memory, pages.data_ptr())
    unpin.atexit = False  # CUDA may be gone by then.
    return pages[:count].view(shape).detach()
