"""GPT-NeoX's `megatron.model.utils`. `neox_args` is any object that has the keys read from it."""

import enum
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from megatron import mpu
from megatron.config.model.attention_types import SPARSE_TYPES, SparsityConfig
from megatron.model.mixers.attention.masked import MaskedAttention
from megatron.model.mixers.attention.sparse_layout import SparsePattern
from megatron.model.sequential import Lambda, SequentialWrapper, recursive_setattr  # noqa: F401
from megatron.mpu.parameters import specs_of

_TORCH_NORMS = (nn.LayerNorm, nn.RMSNorm)


def exists(x: object) -> bool:
    return x is not None


def get_params_for_weight_decay_optimization(
    module: nn.Module, neox_args: Any
) -> list[dict[str, Any]]:
    """Optimizer groups with and without decay, as declared. Plain norms and biases get none."""
    decayed: dict[nn.Parameter, None] = {}
    exempt: dict[nn.Parameter, None] = {}
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            spec = specs_of(layer).get(name)
            by_neox_rule = name != "bias" and not isinstance(layer, _TORCH_NORMS)
            decays = neox_args.weight_decay and (spec.has_decay if spec else by_neox_rule)
            if parameter.requires_grad:
                (decayed if decays else exempt)[parameter] = None
    groups: list[dict[str, Any]] = [
        {"name": "weight_decay_params", "params": list(decayed)},
        {"name": "no_weight_decay_params", "params": list(exempt), "weight_decay": 0.0},
    ]
    return groups if neox_args.weight_decay else groups[1:]


def mark_norms_for_sequence_parallel_grad_sync(module: nn.Module, neox_args: Any) -> None:
    """All-reduce the norms' gradients under sequence parallelism, where they see only some tokens.

    The engine does it once a step for declared norms. Undeclared PyTorch norms get a hook.
    """
    for layer in module.modules() if neox_args.sequence_parallel else ():
        specs = specs_of(layer)
        for name, parameter in layer.named_parameters(recurse=False):
            if name in specs and (specs[name].role == "norm" or isinstance(layer, _TORCH_NORMS)):
                pieces = tuple(replace(piece, partial=True) for piece in specs[name].pieces)
                specs[name] = replace(specs[name], pieces=pieces)
            elif isinstance(layer, _TORCH_NORMS):
                parameter.register_hook(reduce_weight_grads_from_model_parallel_region)


def reduce_weight_grads_from_model_parallel_region(
    input_: Tensor, axis: mpu.Axis | None = None
) -> Tensor:
    """All-reduce a gradient in fp32 over the tensor ranks, or over those of `axis`."""
    return mpu.TensorParallel(axis or mpu.get_mesh().tensor, fp32_allreduce=True).reduce(input_)


def configure_sparse_attention(
    neox_args: Any, attention_type: str, num_attention_heads: int, mpu: Any
) -> MaskedAttention:
    """The module that sparse layers run, for this tensor rank's `num_attention_heads` heads.

    Its random blocks are those of layer 0. Given `attn_mask` or `rpe`, it computes every score.
    """
    if attention_type not in SPARSE_TYPES:
        raise ValueError(f"{attention_type} is not one of {', '.join(sorted(SPARSE_TYPES))}")
    sparsity = SparsityConfig.model_validate(neox_args.sparsity_config or {})
    sparsity = sparsity.model_copy(update={"random_blocks": None})  # They belong to layers.
    sparsity.check([attention_type])
    first = num_attention_heads * (mpu.get_model_parallel_rank() if mpu else 0)
    heads, length = range(first, first + num_attention_heads), neox_args.seq_length
    seed = getattr(neox_args, "seed", 0)
    return MaskedAttention(SparsePattern(attention_type, sparsity, length, length, seed, 0, heads))


def get_parallel_linear(neox_args: Any) -> tuple[type[nn.Module], type[nn.Module]]:
    return mpu.ColumnParallelLinear, mpu.RowParallelLinear


class SoftmaxFusionTypes(enum.Enum):
    upper_triang = 1
    general = 2
    none = 3


def get_fusion_type(neox_args: Any) -> SoftmaxFusionTypes:
    """Which softmax kernel a config names."""
    if neox_args.scaled_upper_triang_masked_softmax_fusion:
        return SoftmaxFusionTypes.upper_triang
    if neox_args.scaled_masked_softmax_fusion:
        return SoftmaxFusionTypes.general
    return SoftmaxFusionTypes.none
