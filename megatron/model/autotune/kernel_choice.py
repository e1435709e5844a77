"""Choosing a model's kernels at start-up: that of attention, and the Triton kernels."""

from functools import partial

import torch
from torch import nn

from megatron.config import Config
from megatron.fused_kernels import runs_triton, tuner
from megatron.model.autotune import block_kernel_trials
from megatron.model.ffn.mlp import Activation
from megatron.model.mixers.attention.backend import choose_attention_backend, runs_varlen
from megatron.model.mixers.attention.masked import MaskedAttention
from megatron.model.norms import Norm
from megatron.model.positions import Rotary
from megatron.model.utils import SoftmaxFusionTypes, get_fusion_type, recursive_setattr
from megatron.mpu import Mesh

_LAYERS = {"norm": Norm, "rotary": Rotary, "activation": Activation}


def select_kernels(
    model: nn.Module,
    config: Config,
    mesh: Mesh,
    device: torch.device,
    training: bool,
    compiled: bool,
) -> tuple[str | None, tuple[str, ...]]:
    """Switch the layers to their kernels. Every rank calls this together.

    Returns the choices for `attention_backend` and `fused_kernels`.
    """
    on_gpu = device.type == "cuda" and torch.cuda.is_available()
    attention = None
    if on_gpu and config.model.has_attention:
        attention = choose_attention_backend(config, mesh, device, training)
    varlen = runs_varlen(attention, config, mesh, training)
    recursive_setattr(model, "varlen", varlen, type_filter=MaskedAttention)
    names: tuple[str, ...] = ()
    may_time = runs_triton(device.type) and _may_time(config, compiled)
    # A host that lacks a compiler would leave the others waiting for its times.
    all_time = on_gpu and training and all(mesh.host.all_gather_object(may_time))
    if runs_triton(device.type):
        names = config.kernels.block_kernels(training and not compiled)
        if all_time:
            names = _faster_kernels(config, mesh, device, compiled)
        for name in names:
            recursive_setattr(model, "fused", True, type_filter=_LAYERS[name])
        fuses_softmax = get_fusion_type(config.kernels) != SoftmaxFusionTypes.none
        recursive_setattr(model, "fused_softmax", fuses_softmax)
    if on_gpu:  # The trials' memory is not the run's.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return attention, names


def _may_time(config: Config, compiled: bool) -> bool:
    # The compiler fuses FP8 casts into its own kernels, which a trial would not show.
    fuses_casts = compiled and config.precision.fp8
    is_open = config.kernels.fused_kernels is None
    return is_open and not (config.parallel.deterministic or fuses_casts)


def _faster_kernels(
    config: Config, mesh: Mesh, device: torch.device, compiled: bool
) -> tuple[str, ...]:
    candidates, faster = ["compiled" if compiled else "eager", "triton"], []
    for name, work in block_kernel_trials.operations_of(config.model, mesh.tensor.size).items():
        trial = partial(block_kernel_trials.seconds_of, work, config, mesh, device, compiled)
        if tuner.fastest(name, candidates, trial, config, mesh, device) == "triton":
            faster.append(name)
    return tuple(faster)
