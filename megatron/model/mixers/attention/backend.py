"""Choosing the fused attention kernel, by `attention_backend` or by timing."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.config import Config
from megatron.errors import UserError
from megatron.fused_kernels import tuner
from megatron.model.context_parallel.ulysses import ulysses_group_of
from megatron.model.mixers.attention.sdpa import causal_attention
from megatron.model.mixers.attention.trial import Attend, AttentionTrial, has_documents, window_of
from megatron.mpu import Mesh

_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_FLASH_REPLACEMENTS = {"flash3": ("FA3", "flash_attn_interface"), "flash4": ("FA4", "flash_attn")}
"""Each newer FlashAttention's name in PyTorch, and its package."""
_FLASH = ("flash", *_FLASH_REPLACEMENTS)
_preference = contextlib.ExitStack()


def choose_attention_backend(
    config: Config, mesh: Mesh, device: torch.device, training: bool
) -> str | None:
    """Give one kernel priority in this process, and return its name. None keeps PyTorch's order."""
    name, model = config.parallel.attention_backend, config.model
    trial = partial(_trial, config, mesh, device, training)
    if name != "auto":
        return _force(name, trial)
    is_masked = _suits_varlen(config, mesh, training)
    # Each kernel rounds and draws dropout in its own way, and a timing may end otherwise elsewhere.
    if not training or config.parallel.deterministic or model.attention_dropout:
        untimed = partial(trial, timed=False)
        works = is_masked and tuner.attempt("attention", "flash", untimed) < math.inf
        return "flash" if works else None
    if not is_masked and (has_documents(config) or window_of(model)):
        return None  # The model never calls plain causal attention.
    names = ["flash", "flex"] if is_masked else list(_KERNELS)
    names += [name for name, (_, package) in _FLASH_REPLACEMENTS.items() if find_spec(package)]
    fastest = tuner.fastest("attention", names, trial, config, mesh, device)
    return fastest and _prefer(fastest)


def runs_varlen(name: str | None, config: Config, mesh: Mesh, training: bool) -> bool:
    """Whether the chosen kernel takes the model's documents or window."""
    return name in _FLASH and _suits_varlen(config, mesh, training)


def _suits_varlen(config: Config, mesh: Mesh, training: bool) -> bool:
    model = config.model
    return (
        bool(has_documents(config) or window_of(model))
        and "global" in model.attention_types
        and model.pos_emb not in ("alibi", "rpe")
        and not (training and model.attention_dropout)
        and config.precision.compute != "fp32"
        and ulysses_group_of(model, mesh.tensor.size, mesh.context).size == mesh.context.size
    )


def _force(name: str, trial: partial[float]) -> str:
    if name == "flex":  # the default for masks, unless a flash kernel is chosen
        return name
    try:
        trial(name, timed=False)
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"attention_backend: {name} cannot run this model here ({str(error).splitlines()[0]}). "
            "Use auto, or check its package, precision, attention_dropout and deterministic."
        ) from None
    return _prefer(name)


def _prefer(name: str) -> str:
    """Give a kernel priority. The others stay allowed, for calls that it does not support."""
    _preference.close()
    _preference.enter_context(_selected(name, *_KERNELS.values(), SDPBackend.MATH))
    # A compiled graph holds the kernel, but the compiler's cache does not key on the preference.
    compiler: Any = torch.compiler.config
    tag = f"{compiler.cache_key_tag} attention {name}"
    _preference.enter_context(compiler.patch(cache_key_tag=tag))
    return name


@contextlib.contextmanager
def _selected(name: str, *fallbacks: SDPBackend) -> Iterator[None]:
    kernels = dict.fromkeys([_KERNELS.get(name, SDPBackend.FLASH_ATTENTION), *fallbacks])
    with contextlib.ExitStack() as stack:
        if name in _FLASH_REPLACEMENTS:
            torch.nn.attention.activate_flash_attention_impl(_FLASH_REPLACEMENTS[name][0])
            stack.callback(torch.nn.attention.restore_flash_attention_impl)
        stack.enter_context(sdpa_kernel(list(kernels), set_priority=True))
        yield


def _trial(
    config: Config, mesh: Mesh, device: torch.device, training: bool, name: str, timed: bool = True
) -> float:
    """Check a kernel and return its time, or raise if it cannot run or is wrong."""
    trial = AttentionTrial(config, mesh, device, training)
    dropout = config.model.attention_dropout * training
    work: Attend = partial(causal_attention, dropout=dropout)
    if name == "flex" or runs_varlen(name, config, mesh, training):
        work = trial.masked(varlen=name != "flex")
    # Where FlexAttention cannot run, its fallback calls SDPA with a mask.
    fallbacks = [*_KERNELS.values(), SDPBackend.MATH] * (name == "flex")
    _preference.close()
    with _selected(name, *fallbacks), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch explains why each other kernel is off.
        if not dropout:
            trial.check(work)
        return trial.seconds(work) if timed or dropout else 0.0
