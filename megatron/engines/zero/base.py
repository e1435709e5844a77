"""What an engine may ask of every ZeRO stage."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from megatron.backends import DTYPES, backend_of
from megatron.config import Config
from megatron.engines.zero.pinned import empty_pinned
from megatron.model import Context
from megatron.model.head import Loss
from megatron.mpu import ALONE, Axis, Mesh, ParamSpec, Shard
from megatron.mpu.parameters import Declared


class Zero(ABC):
    """A step is `begin_step`, its passes, `finish_backward`, the update and `after_update`."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.parameters: dict[Shard, nn.Parameter] = {}
        self.copies: dict[Tensor, Tensor] = {}
        """For masters that the model does not read directly, where the optimizer must copy them."""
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
        """Forget the last step's gradients."""

    def before_backward(self, is_last: bool) -> None:
        """`is_last`: the layers that this pass reaches get no more gradient in this step."""

    def run_micro_batch(self, model: nn.Module, context: Context, is_last: bool) -> Loss:
        """A forward and a backward pass through the whole model."""
        loss: Loss = model(context.tokens, context=context)
        self.before_backward(is_last)
        loss.total.backward(context.gradient_scale)
        return loss

    @abstractmethod
    def finish_backward(self) -> dict[Shard, Tensor]:
        """Each trained shard's gradient, summed over the replicas, in fp32.

        It is on the compute device, except under DeepSpeed's offload, which leaves it on the host.
        """

    def beside_master(self, shard: Shard, gradient: Tensor) -> Tensor:
        """The gradient on the master's device. A copy to the host is asynchronous."""
        if gradient.device == shard.values.device:
            return gradient
        if shard not in self._host_gradients:
            self._host_gradients[shard] = self._empty_master(gradient.shape)
        return self._host_gradients[shard].copy_(gradient, non_blocking=True)

    def release(self) -> None:
        """Free what forward-only passes have gathered."""

    def after_update(self) -> None:
        """The optimizer has changed the masters and their `copies`."""

    def expect_new_masters(self) -> None:
        """After an update: they are about to be loaded again."""
        self._has_run = False

    def _copy_first_masters(self) -> None:
        """They are initialised or loaded at any time before the first forward pass."""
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

    def _add_unsharded_frozen(self, declared: Declared, mesh: Mesh) -> None:
        """Keep a frozen weight whole on every replica, in the compute dtype, and never send it."""
        replicas = mesh.replicas_of(declared.spec.is_expert).all
        self._add_shard(declared, declared.tensor.detach(), ALONE, replicas)


def rows_per_rank(spec: ParamSpec, within: Axis) -> int:
    """The last ranks may get fewer, or none."""
    return -(-spec.local_shape[0] // within.size)
