"""Attention through SDPA, or through the Triton softmax where that has no fused kernel."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.backends import backend_of
from megatron.fused_kernels import scaled_softmax
from megatron.model.mixers.attention.score_mod import PLAIN_SCORES, ScoreMod

_MASKED_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN is left out: it builds a plan for each new shape, and these shapes keep changing."""
_ONEDNN_QUERIES = 384


def is_eager_inference() -> bool:
    """Whether nothing traces this call, for the compiler or for gradients.

    A kernel then needs no custom operator, whose first call would import the compiler.
    """
    return not (torch.compiler.is_compiling() or torch.is_grad_enabled())


@contextlib.contextmanager
def fastest_cpu_matmuls(query: Tensor) -> Iterator[None]:
    """Keep oneDNN out of a CPU's fused fp32 attention over few [batch, heads, queries, width].

    The kernel multiplies small tiles. oneDNN takes longer to start each of those matmuls than MKL
    takes to finish it, and generates new code for each new length.
    """
    is_small = query.is_cpu and query.dtype == torch.float32 and query.shape[2] < _ONEDNN_QUERIES
    if not (is_small and torch.backends.mkldnn.enabled):
        yield
        return
    torch._C._set_mkldnn_enabled(False)  # `mkldnn.flags` would also reset the precision
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(True)


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    fused_softmax: bool = False,
    mod: ScoreMod = PLAIN_SCORES,
) -> Tensor:
    """Attention under the causal mask alone, without a position bias."""
    if query.device.type == "xla" and not dropout:
        mixed = backend_of("xla").causal_attention(query, key, value, mod.scale)
        if mixed is not None:
            return mixed
    group = query.shape[1] // key.shape[1]
    if group > 1 and query.is_cuda and query.dtype == torch.float32:
        # Under PyTorch 2.11 no fused fp32 kernel takes grouped heads, so all scores would be kept.
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return attend(query, key, value, None, dropout, True, fused_softmax, mod)


def at_one_width(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *others: Any
) -> Tensor:
    """Run a kernel that needs keys and values of one width, by padding the narrower with zeros.

    Where the values are wider, the kernel must be given its scale.
    """
    width, excess = value.shape[3], key.shape[3] - value.shape[3]
    if not excess:
        return kernel(query, key, value, *others)
    if excess < 0:
        return kernel(F.pad(query, (0, -excess)), F.pad(key, (0, -excess)), value, *others)
    return kernel(query, key, F.pad(value, (0, excess)), *others)[..., :width]


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor,
    bias: Tensor | None,
    dropout: float,
    fused_softmax: bool,
    mod: ScoreMod,
) -> Tensor:
    """Compute every score. `allowed` and `bias` broadcast to [batch, heads, queries, keys]."""
    if mod.changes_softmax:
        with _without_xla_autocast(query):
            return _unfused(query, key, value, allowed, bias, dropout, mod)
    shape, dtype, mask = query.shape, query.dtype, allowed
    if bias is not None:
        # CUDA's kernels want the bias in the inputs' dtype, and 16 bits are too few for it.
        wide = torch.promote_types(dtype, torch.float32)
        query, key, value = query.to(wide), key.to(wide), value.to(wide)
        mask = torch.where(allowed, bias.to(wide), -torch.inf)
    if key.shape[1] < shape[1]:
        # A group's heads become more queries of one head, so its keys and values are read once.
        query, mask = (
            x.expand(-1, *shape[1:3], -1).unflatten(1, (key.shape[1], -1)).flatten(2, 3)
            for x in (query, mask)
        )
    kernels = sdpa_kernel(_MASKED_CUDA_KERNELS) if query.is_cuda else contextlib.nullcontext()
    with kernels, _without_xla_autocast(query):
        mixed = attend(query, key, value, mask, dropout, False, fused_softmax, mod)
    return mixed.reshape(*shape[:3], -1).to(dtype)


def _without_xla_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    on_xla = x.device.type == "xla"
    return torch.autocast("xla", enabled=False) if on_xla else contextlib.nullcontext()


def grouped_matmul(x: Tensor, by_key: Tensor) -> Tensor:
    """Multiply each head's [queries, any] matrix by its key/value head's, in fp32 or wider."""
    wide = torch.promote_types(x.dtype, torch.float32)
    # The queries of a group form one matrix, so its keys and values are not repeated.
    by_group = x.to(wide).reshape(*by_key.shape[:2], -1, x.shape[3])
    return (by_group @ by_key.to(wide)).view(*x.shape[:3], -1)


def _unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor,
    bias: Tensor | None,
    dropout: float,
    mod: ScoreMod,
) -> Tensor:
    scores = mod.capped(grouped_matmul(query, key.mT) * (mod.scale or query.shape[3] ** -0.5))
    scores = torch.where(allowed, scores if bias is None else scores + bias, -torch.inf)
    mixed = grouped_matmul(F.dropout(scores.softmax(3), dropout), value)
    if mod.sinks is not None:
        mixed = mod.with_sinks(mixed, scores.logsumexp(3))
    return mixed.to(query.dtype)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    fused_softmax: bool,
    mod: ScoreMod = PLAIN_SCORES,
) -> Tensor:
    """`F.scaled_dot_product_attention`. With `fused_softmax`, ours replaces its slow fallback."""
    # `index` turns the compiler's symbolic sizes into numbers.
    heads, kv_heads, width = map(operator.index, (query.shape[1], key.shape[1], query.shape[3]))
    grouped, masked = heads != kv_heads, mask is not None
    if not (fused_softmax and _falls_back(query.device, query.dtype, width, grouped, masked)):
        with fastest_cpu_matmuls(query) if is_eager_inference() else contextlib.nullcontext():
            return F.scaled_dot_product_attention(
                query, key, value, mask, dropout, causal, scale=mod.scale, enable_gqa=grouped
            )
    # In fp32, like that fallback: fp16 scores overflow, and bf16 ones are too coarse.
    scores, scale = grouped_matmul(query, key.mT), mod.scale or width**-0.5
    if mask is not None and mask.dtype != torch.bool:
        scores, mask = scores.add(mask, alpha=1 / scale), None
    probabilities = F.dropout(scaled_softmax(scores, scale, mask, causal, True), dropout)
    return grouped_matmul(probabilities, value).to(query.dtype)


def _falls_back(
    device: torch.device, dtype: torch.dtype, width: int, grouped: bool, masked: bool
) -> bool:
    """Whether SDPA has no fused kernel. The compiler cannot trace PyTorch's own test."""
    return not _has_fused_kernel(device, dtype, width, grouped, masked)


# This is all that `torch.compiler.assume_constant_result` does, besides importing the compiler,
# which takes longer than importing PyTorch.
_falls_back._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _has_fused_kernel(
    device: torch.device, dtype: torch.dtype, width: int, grouped: bool, masked: bool
) -> bool:
    query = torch.empty((1, 1 + grouped, 16, width), dtype=dtype, device=device)
    key, mask = query[:, :1], query.new_empty((16, 16)) if masked else None
    call = cuda.SDPAParams(query, key, key, mask, 0.0, not masked, grouped)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)
