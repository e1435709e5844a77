"""Compiling a layer once for packed rows, whose length changes with every micro-batch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron.model.context import Context


def for_any_length(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Mark the inputs' lengths as dynamic, so that the first graph serves all rows."""

    def marking(*inputs: Any) -> Any:
        for tensor, dim in _lengths_in(inputs):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return compiled(*inputs)

    return marking


def _lengths_in(given: Any, dim: int = 0) -> Iterator[tuple[Tensor, int]]:
    """Yield each tensor dimension that grows with the row."""
    if isinstance(given, Tensor):
        yield given, dim
    elif isinstance(given, tuple):
        for part in given:
            yield from _lengths_in(part, dim)
    elif isinstance(given, Context):
        yield from _lengths_in((given.tokens, given.positions), 1)
        yield from _lengths_in(given.dropout_keys)
        if hasattr(given.prepared, "dynamic_dims"):
            yield from ((x, side) for x, side in given.prepared.dynamic_dims() if x is not None)
        else:
            yield from _lengths_in(given.prepared)
