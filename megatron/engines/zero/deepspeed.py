"""ZeRO 1 to 3 on DeepSpeed, which shards, reduces, gathers and offloads.

Our optimizer updates DeepSpeed's master weights in place, through views that are ordinary shards.
So the update and the checkpoints are the same as under the default engine.
"""

import logging
import os
import warnings
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor, nn

from megatron.config import Config
from megatron.engines.zero.base import Zero
from megatron.errors import UserError, import_optional
from megatron.model import Context, Transformer
from megatron.model.block import Block
from megatron.model.head import LanguageModelHead, Loss
from megatron.mpu import ALONE, Mesh, ParamSpec, Region, Shard, declared_parameters
from megatron.mpu.mesh import collective_timeout
from megatron.mpu.sharding import whole


class DeepSpeedZero(Zero):
    def __init__(
        self, model: Transformer, config: Config, mesh: Mesh, device: torch.device
    ) -> None:
        super().__init__(config, device)
        self._replicas = mesh.replicas.all
        self._splits_weights = config.parallel.zero_optimization.stage == 3
        deepspeed, settings = _import_deepspeed(device), _settings(config)
        self._allocate(model, deepspeed, settings)
        self._trained: list[Any] = [weight for weight in model.parameters() if weight.requires_grad]
        self._engine, *_ = deepspeed.initialize(
            model=model, optimizer=_NoUpdate(self._trained, {"lr": 0.0}), config=settings
        )
        if device.type == "cuda" and config.parallel.compile is not False:
            _check_alignment(model)
        self._places: dict[Shard, slice] = {}
        for declared in declared_parameters(model):
            parameter = declared.tensor
            if not (parameter.requires_grad or self._splits_weights):
                self.parameters[declared.unsharded(mesh)] = declared.tensor
                continue
            first, master = self._master_of(parameter)
            for part, shard in _as_shards(declared.name, declared.spec, first, master):
                self.parameters[shard], self._places[shard] = parameter, part
        model.register_forward_pre_hook(lambda *_: self._copy_first_masters(), prepend=True)

    def run_micro_batch(self, model: nn.Module, context: Context, is_last: bool) -> Loss:
        self._engine.set_gradient_accumulation_boundary(is_last)
        # DeepSpeed averages over the ranks, and we sum. Auxiliary losses read this factor too.
        assert context.gradient_scale is not None
        context.gradient_scale = scale = context.gradient_scale * self._replicas.size
        loss: Loss = self._engine(context.tokens, context=context)
        self._engine.backward(loss.total * scale, scale_wrt_gas=False)
        return loss

    def finish_backward(self) -> dict[Shard, Tensor]:
        return {
            shard: self._gradient_of(parameter)[self._places[shard]].view_as(shard.values).float()
            for shard, parameter in self.parameters.items()
            if parameter.requires_grad
        }

    def after_update(self) -> None:
        self._engine.step()

    def _copy_masters(self) -> None:
        if not self._splits_weights:
            self._engine.optimizer.update_lp_params()
            return
        for parameter in self._trained:
            master = self._master_of(parameter)[1]
            parameter.ds_tensor.data[: len(master)] = master

    def _allocate(
        self, model: Transformer, deepspeed: ModuleType, settings: dict[str, Any]
    ) -> None:
        """Allocate the layers. At stage 3, each is sharded before the next gets memory."""
        layers = [*model.sequential, *(m for m in model.children() if m is not model.sequential)]
        for layer in layers:
            layer.to(self._compute_dtype).to_empty(device=self._device)
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
            if self._splits_weights:
                deepspeed.zero.Init(layer, config_dict_or_path=settings, dtype=self._compute_dtype)
        if self._splits_weights:
            # Gathered a block at a time, so that no hook lies inside compiled code.
            deepspeed.utils.set_z3_leaf_modules(model, [Block])
            head = model.sequential[-1]
            if isinstance(head, LanguageModelHead) and head.weight is None:
                deepspeed.zero.register_external_parameter(head, head.output_layer.weight)

    def _master_of(self, parameter: Any) -> tuple[int, Tensor]:
        """This rank's range of the flattened parameter: where it starts, and its values."""
        if self._splits_weights:
            master = parameter.ds_tensor  # all that a frozen one has
            if parameter.requires_grad:
                master, _ = self._engine.optimizer._get_fp32_opt_state_partition(parameter, False)
            first = len(master) * self._replicas.rank
            return first, master.data[: max(parameter.ds_numel - first, 0)]
        if (fragment := parameter._hp_mapping) is None:
            return 0, torch.empty(0)
        return fragment.lp_fragment_address.start, fragment.hp_fragment.data

    def _gradient_of(self, parameter: Any) -> Tensor:
        """This rank's flat gradient, from the index at which its master starts."""
        if self._splits_weights:
            return self._engine.optimizer._get_fp32_grad_state_partition(parameter, False)[0]
        fragment = parameter._hp_mapping
        gradient = fragment.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
        is_whole = len(gradient) == parameter.numel()
        return gradient[fragment.lp_fragment_address.start * is_whole :]


class _NoUpdate(torch.optim.Optimizer):
    """An optimizer that does nothing, so that DeepSpeed's step only distributes the masters."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


def _import_deepspeed(device: torch.device) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    deepspeed = import_optional("deepspeed", "engine: deepspeed", "deepspeed")
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU it would compile this at start-up, behind a lock that a kill leaves in place.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls
    deepspeed.init_distributed()
    # It passes no timeout for its own groups, which would then get NCCL's ten minutes.
    deepspeed.comm.comm.cdb.new_group = partial(dist.new_group, timeout=collective_timeout())
    return deepspeed


def _settings(config: Config) -> dict[str, Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    zero = config.parallel.zero_optimization
    block: dict[str, Any] = {"parameter_alignment": True}
    block |= zero.model_dump(exclude={"cpu_offload", "cpu_offload_params"})
    block["offload_optimizer"]["device"] = "cpu" if zero.offloads else "none"
    block["offload_param"]["device"] = "cpu" if zero.offloads_weights else "none"
    try:
        DeepSpeedZeroConfig(**block)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors()]
        raise UserError(f"zero_optimization: DeepSpeed refuses {'; '.join(problems)}") from None
    gradients = config.precision.gradients(zero.stage)
    return {
        "zero_optimization": block,
        "bf16": {"enabled": config.precision.compute == "bf16"},
        "data_types": {"grad_accum_dtype": gradients},
        "communication_data_type": gradients,
        # We tell it where each step ends. Any count above 1 lets it accumulate.
        "gradient_accumulation_steps": 2,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _check_alignment(model: Transformer) -> None:
    """Refuse weights off a 16-byte boundary, which the first block's compiled kernels assume."""
    if any(weight.data_ptr() % 16 for block in model.blocks for weight in block.parameters()):
        raise UserError(
            "engine: deepspeed packs this model's weights at offsets that compiled kernels cannot "
            "read. Use zero_optimization stage 2 or 3, widths that 8 divides, or compile: false."
        )


def _as_shards(
    name: str, spec: ParamSpec, first: int, flat: Tensor
) -> Iterator[tuple[slice, Shard]]:
    """Cut a range of a flattened tensor into boxes: for a matrix, partial and whole rows."""
    strides, done = torch.empty(spec.shape, device="meta").stride(), 0
    while left := len(flat) - done:
        start = first + done
        dim = next(d for d, step in enumerate(strides) if start % step == 0 and step <= left)
        corner = [start // step % length for step, length in zip(strides, spec.shape, strict=True)]
        count = min(left // strides[dim], spec.shape[dim] - corner[dim])
        shape = (*[1] * dim, count, *spec.shape[dim + 1 :])
        box = tuple(slice(at, at + length) for at, length in zip(corner, shape, strict=True))
        part = slice(done, done + count * strides[dim])
        shard = Shard(name, spec, flat[part].view(shape), corner[0], ALONE)
        if dim > 0:  # Whole rows have the usual regions, which never span two experts.
            shard.regions = [Region(whole(shape), box, spec.pieces[0])]
        yield part, shard
        done = part.stop
