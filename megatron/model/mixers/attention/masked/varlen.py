"""FlashAttention's variable-length kernel: causal attention inside documents and under a window.

It calls the ATen operators behind `torch.nn.attention.varlen`, whose arguments are the same in all
supported versions, and which FlashAttention-3 and 4 replace when they are activated. The call is
wrapped in an operator that reads the documents' bounds from the host. So their number and lengths
are in no compiled graph, and nothing is read back from the device.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import to_device
from megatron.model.mixers.attention.masked.mask import Chunks, chunks_of
from megatron.model.mixers.attention.score_mod import ScoreMod

_DOCUMENTS_PER_CALL = 512
"""The backward kernel allocates 128 more rows of fp32 gradient for each document."""
_NO_LIMIT = -1


class _Call(NamedTuple):
    tokens: slice
    bounds: Tensor
    """Where each document starts among these tokens, and where the last one ends."""
    longest: int
    window: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The bounds and lengths of queries and keys, the dropout, and whether it is causal."""
        return self.bounds, self.bounds, self.longest, self.longest, 0.0, self.window == _NO_LIMIT

    @property
    def options(self) -> dict[str, int]:
        return {"window_size_left": self.window, "window_size_right": 0}


_calls_by_chunks: weakref.WeakKeyDictionary[Chunks, dict[int, list[_Call]]]
_calls_by_chunks = weakref.WeakKeyDictionary()


def attend(query: Tensor, key: Tensor, value: Tensor, handle: Tensor, mod: ScoreMod) -> Tensor:
    """Attend over [batch, heads, length, width] tensors. `handle` is from `MaskMetadata`."""
    inputs = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    mixed, _ = _forward(*inputs, handle, mod.scale)
    return mixed.unflatten(0, (query.shape[0], query.shape[2])).transpose(1, 2)


def _calls(handle: Tensor, tokens: int) -> list[_Call]:
    """The kernel's calls, listed once for all layers and both passes."""
    chunks = chunks_of(handle)
    by_tokens = _calls_by_chunks.setdefault(chunks, {})
    if tokens in by_tokens:
        return by_tokens[tokens]
    queries, window = chunks.queries, chunks.mask.window or _NO_LIMIT
    firsts = np.arange(0, tokens, queries.length)
    if queries.host_starts is not None:
        firsts = np.flatnonzero(queries.host_starts == queries.host_places)
    all_bounds, calls = np.append(firsts, tokens), []
    for at in range(0, len(firsts), _DOCUMENTS_PER_CALL):
        bounds = all_bounds[at : at + _DOCUMENTS_PER_CALL + 1]
        on_device = to_device((bounds - bounds[0]).astype(np.int32), queries.device)
        # Any upper bound serves. At 1 the kernel would take its path for decoding.
        longest = max(int(np.diff(bounds).max()), 2)
        calls.append(_Call(slice(int(bounds[0]), int(bounds[-1])), on_device, longest, window))
    return by_tokens.setdefault(tokens, calls)


@torch.library.custom_op("deepy::varlen_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, handle: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The result for [tokens, heads, width] tensors, and a [heads, tokens] log-sum-exp."""
    results = [
        torch.ops.aten._flash_attention_forward(
            *(x[call.tokens] for x in (query, key, value)),
            *call.arguments,
            False,
            scale=scale,
            **call.options,
        )
        for call in _calls(handle, len(query))
    ]
    return _joined([parts[0] for parts in results]), _joined([parts[1] for parts in results], 1)


@torch.library.custom_op("deepy::varlen_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor, kept: list[Tensor], handle: Tensor, scale: float | None
) -> list[Tensor]:
    """The inputs' gradients. `kept` is the query, the key, the value and both results."""
    *kept, log_sums = kept
    no_dropout = gradient.new_zeros(2, dtype=torch.uint64), log_sums.new_empty(0)
    results = [
        torch.ops.aten._flash_attention_backward(
            gradient[call.tokens].contiguous(),
            *(x[call.tokens] for x in kept),
            log_sums[:, call.tokens].contiguous(),
            *call.arguments,
            *no_dropout,
            scale=scale,
            **call.options,
        )
        for call in _calls(handle, len(gradient))
    ]
    return [_joined(list(parts)) for parts in zip(*results, strict=True)]


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts, dim)).contiguous()


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _width = query.shape
    return query.new_empty(query.shape), query.new_empty((heads, tokens), dtype=torch.float32)


def register_gradients(forward: Any, backward: Any) -> None:
    """Connect two operators with the signatures of this module's `_forward` and `_backward`."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        *tensors, documents, ctx.scale = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(documents, *tensors, *output)

    def gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        documents, *kept = ctx.saved_tensors
        return *backward(gradient, kept, documents, ctx.scale), None, None

    backward.register_fake(lambda gradient, kept, *_: [x.new_empty(x.shape) for x in kept[:3]])
    forward.register_autograd(gradients, setup_context=save)


_forward.register_fake(_empty_results)
register_gradients(_forward, _backward)
