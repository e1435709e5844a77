"""Fused gradient accumulation: layers add a weight's gradient straight into its buffer.

Autograd would write each micro-batch's gradient to a new tensor, and read it again to add it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.mpu.matmul import Operand, add_matmul_

# Not thread-local: on a GPU, autograd runs the backward pass in a thread of its own.
_deferred: list[list[Callable[[], None]]] = []


class GradientSink:
    """A weight's gradient buffer, which takes its place in the backward pass."""

    def __init__(self, total: Tensor) -> None:
        self.total = total
        self.anchor = total.new_zeros((), requires_grad=True)
        """A leaf whose dummy gradient keeps the work in the graph, and tells when it is done."""

    def embedding(self, tokens: Tensor, weight: Tensor) -> Tensor:
        return _Embedding.apply(tokens, weight.detach(), self.total, self.anchor)


@contextmanager
def deferred_weight_gradients() -> Iterator[list[Callable[[], None]]]:
    """Collect the weight-gradient matmuls of this block's backward passes, to be run later."""
    _deferred.append([])
    try:
        yield _deferred[-1]
    finally:
        _deferred.pop()


def run_or_defer(work: Callable[[], None]) -> None:
    """Runs a weight-gradient matmul now, unless `deferred_weight_gradients` is collecting them."""
    if _deferred:
        _deferred[-1].append(work)
    else:
        work()


def add_plain_matmul_(total: Tensor, left: Tensor, right: Tensor) -> None:
    add_matmul_(total, Operand(left), Operand(right))


# No mutation is declared, since nothing in a graph reads `total`. The compiler would add to a copy.
@torch.library.custom_op("deepy::add_weight_gradient", mutates_args=())
def add_weight_gradient(
    total: Tensor,
    left: Tensor,
    left_scale: Tensor | None,
    right: Tensor,
    right_scale: Tensor | None,
) -> Tensor:
    """Adds `left @ right` to a sink's total, and returns the dummy gradient for its anchor."""
    operands = Operand(left.detach(), left_scale), Operand(right.detach(), right_scale)
    run_or_defer(partial(add_matmul_, total, *operands))
    return total.new_empty(())


add_weight_gradient.register_fake(lambda total, *operands: total.new_empty(()))


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, total: Tensor, anchor: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, total)
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, total = ctx.saved_tensors
        total.data.index_add_(0, tokens, gradient.to(total.dtype))
        return None, None, None, None
