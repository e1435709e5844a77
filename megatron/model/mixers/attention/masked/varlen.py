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
from megatron.model.mixers.attention.masked.chunks import Chunks, chunks_of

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


_calls_by_plan: weakref.WeakKeyDictionary[Chunks, dict[int, list[_Call]]]
_calls_by_plan = weakref.WeakKeyDictionary()


def attend(query: Tensor, key: Tensor, value: Tensor, ticket: Tensor) -> Tensor:
    """Tensors are [batch, heads, length, width]. `ticket` is that of the micro-batch's plan."""
    mixed, _ = _forward(*(x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)), ticket)
    return mixed.unflatten(0, (query.shape[0], query.shape[2])).transpose(1, 2)


def _calls(ticket: Tensor, tokens: int) -> list[_Call]:
    """Listed once for all layers and both passes. A plan without documents serves any batch."""
    plan = chunks_of(ticket)
    by_tokens = _calls_by_plan.setdefault(plan, {})
    if tokens not in by_tokens:
        by_tokens[tokens] = _list_calls(plan, tokens)
    return by_tokens[tokens]


def _list_calls(plan: Chunks, tokens: int) -> list[_Call]:
    queries, window = plan.queries, _NO_LIMIT if plan.mask.window is None else plan.mask.window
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
    return calls


@torch.library.custom_op("deepy::varlen_attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor, ticket: Tensor) -> tuple[Tensor, Tensor]:
    """Tensors are [tokens, heads, width]. Returns the result and a [heads, tokens] log-sum-exp."""
    results = [
        torch.ops.aten._flash_attention_forward(
            *(x[call.tokens] for x in (query, key, value)), *call.arguments, False, **call.options
        )
        for call in _calls(ticket, len(query))
    ]
    return _joined([parts[0] for parts in results]), _joined([parts[1] for parts in results], 1)


@torch.library.custom_op("deepy::varlen_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor, kept: list[Tensor], log_sums: Tensor, ticket: Tensor
) -> list[Tensor]:
    """`kept` is the query, the key, the value and the result."""
    no_dropout = gradient.new_zeros(2, dtype=torch.uint64), log_sums.new_empty(0)
    results = [
        torch.ops.aten._flash_attention_backward(
            gradient[call.tokens].contiguous(),
            *(x[call.tokens] for x in kept),
            log_sums[:, call.tokens].contiguous(),
            *call.arguments,
            *no_dropout,
            **call.options,
        )
        for call in _calls(ticket, len(gradient))
    ]
    return [_joined(list(parts)) for parts in zip(*results, strict=True)]


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts, dim)).contiguous()


def _empty_results(query: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, _width = query.shape
    return query.new_empty(query.shape), query.new_empty((heads, tokens), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])


def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *kept, log_sums, ticket = ctx.saved_tensors
    return *_backward(gradient, kept, log_sums, ticket), None


_forward.register_fake(_empty_results)
_backward.register_fake(lambda gradient, kept, *_: [x.new_empty(x.shape) for x in kept[:3]])
_forward.register_autograd(_gradients, setup_context=_save)
