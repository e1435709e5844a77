"""The CPU kernel for documents with no other mask: PyTorch's fused attention on each in turn.

It saves and computes no more than plain causal attention does. It is one custom operator, opaque
to the compiler, so that documents may differ under one compiled graph.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron.model.mixers.attention.masked.varlen import register_gradients
from megatron.model.mixers.attention.score_mod import ScoreMod
from megatron.model.mixers.attention.sdpa import fastest_cpu_matmuls, is_eager_inference

_SHORT = 64
"""Neighbours that fit in this many tokens share a call, which costs more than their scores."""
# What SDPA runs on a CPU. Called directly, they return the log-sum-exp that the backward needs.
_fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_fused_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attend(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, mod: ScoreMod) -> Tensor:
    """Attend inside documents. `starts` is [batch, length]: where each token's document starts."""
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    mixed, _ = (_each_document if is_eager_inference() else _forward)(
        query, key, value, starts, mod.scale
    )
    return mixed.unflatten(0, starts.shape).transpose(1, 2)


@functools.lru_cache(maxsize=2)  # All layers ask about the same micro-batch, in both passes.
def _runs(firsts: bytes, dtype: torch.dtype) -> tuple[list[int], list[Tensor | None]]:
    """The tokens of each call, all rows end to end, and the mask that keeps its documents apart."""
    is_first = np.frombuffer(firsts, bool)
    runs: list[list[int]] = []
    for first, stop in itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(is_first)]):
        if runs and stop - runs[-1][0] <= _SHORT:
            runs[-1].append(stop)
        else:
            runs.append([first, stop])

    def mask(first: int, stop: int) -> Tensor:
        document = torch.from_numpy(is_first[first:stop].cumsum())
        return torch.where(document[:, None] == document, 0, -torch.inf).to(dtype)

    masks = [mask(first, stop) if inner_starts else None for first, *inner_starts, stop in runs]
    return [run[-1] - run[0] for run in runs], masks


def _calls(starts: Tensor, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Each call's mask, and its [1, heads, run, ...] views of the [tokens, heads, ...] tensors."""
    is_first = starts == torch.arange(starts.shape[1])
    sizes, masks = _runs(is_first.numpy().tobytes(), tensors[0].dtype)
    return zip(masks, *(x[None].transpose(1, 2).split(sizes, 2) for x in tensors), strict=True)


def _each_document(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The result for [tokens, heads, width] tensors, and the scores' log-sum-exp."""
    results = _empty_results(query)
    for mask, *views in _calls(starts, query, key, value, *results):
        with fastest_cpu_matmuls(views[0]):
            found = _fused(*views[:3], is_causal=True, attn_mask=mask, scale=scale)
        torch._foreach_copy_(views[3:], found)
    return results


_forward = torch.library.custom_op("deepy::attention_by_document", _each_document, mutates_args=())


@torch.library.custom_op("deepy::attention_by_document_backward", mutates_args=())
def _backward(
    gradient: Tensor, kept: list[Tensor], starts: Tensor, scale: float | None
) -> list[Tensor]:
    """The inputs' gradients. `kept` is the query, the key, the value and both results."""
    gradients = [x.new_empty(x.shape) for x in kept[:3]]
    for mask, *views in _calls(starts, gradient.contiguous(), *kept, *gradients):
        # Left unnamed, so that one document's gradients are freed before the next one's are made.
        with fastest_cpu_matmuls(views[0]):
            torch._foreach_copy_(
                views[-3:], _fused_backward(*views[:-3], 0.0, True, attn_mask=mask, scale=scale)
            )
    return gradients


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


_forward.register_fake(_empty_results)
register_gradients(_forward, _backward)
