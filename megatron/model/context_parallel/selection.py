"""Gathering chosen tokens' states from the ranks that share a row, with their gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron.model.context import Context
from megatron.mpu import TensorParallel


def gather_selected(
    x: Tensor,
    context: Context,
    parallel: TensorParallel,
    before: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> Tensor:
    """Gather the states of `context.select` on every rank.

    `before` runs on the rank that holds each token. Tensor ranks must then each take the gradient
    of the whole loss, as they do between any two layers. Context ranks must each take that of an
    equal share, since their gradients are summed.
    """
    select = context.select
    assert select is not None
    if not parallel.sequence and context.cut_over.size == 1:
        return before(x.index_select(0, select))
    rows = torch.arange(len(context.tokens), device=x.device)[:, None]
    held = parallel.own_tokens((rows * context.row_length + context.places).flatten())
    nearest = torch.searchsorted(held, select).clamp(max=len(held) - 1)
    states = before(x.index_select(0, nearest)).masked_fill((held[nearest] != select)[:, None], 0)
    if parallel.sequence:
        states = TensorParallel(parallel.axis).leave(states)
    across = TensorParallel(context.cut_over)
    return across.enter(across.leave(states))
