"""Which keys a query sees: token by token for the kernels, and tile by tile for their plans."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron.model.sparse_layout import Flags

_Plan = TypeVar("_Plan")
_Span = tuple[NDArray[np.int_], NDArray[np.int_]]


class Mask:
    """The causal mask, a window of `window` earlier keys and a layout of blocks, all at once."""

    def __init__(
        self, layout: Flags | None, block: int, window: int | None, device: torch.device
    ) -> None:
        self.host_layout = layout
        self.block = block
        self.window = window
        self.device = device
        self.layout = None if layout is None else self.to_device(layout)
        self._plans: dict[Callable[..., Any], tuple[tuple[int, ...], Any]] = {}

    @property
    def heads(self) -> int:
        """1 where all heads have one mask."""
        return 1 if self.layout is None else self.layout.shape[0]

    def allows(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Elementwise over heads and positions that broadcast together."""
        allowed = key <= query
        if self.window is not None:
            allowed = allowed & (key >= query - self.window)
        if self.layout is None:
            return allowed
        # Kernels and caches pad, and so ask about positions past the layout's end.
        last = self.layout.shape[1] - 1
        row, column = (query // self.block).clamp(max=last), (key // self.block).clamp(max=last)
        return allowed & self.layout[head if self.heads > 1 else 0, row, column]

    def tiles(self, length: int, height: int, width: int) -> tuple[Flags, Flags]:
        """[heads, rows, columns] tiles: those that may be needed, and those that hide nothing."""
        (top, bottom), (left, right) = _spans(length, height), _spans(length, width)
        reach = length if self.window is None else self.window
        touched = (left <= bottom[:, None]) & (right >= top[:, None] - reach)
        full = (right <= top[:, None]) & (left >= bottom[:, None] - reach)
        full[length // height :] = False  # These overhang the input.
        if self.host_layout is None:
            return touched[None], full[None]
        rows = top // self.block, bottom // self.block
        columns = left // self.block, right // self.block
        return (
            touched & _any_within(_any_within(self.host_layout, rows, 1), columns, 2),
            full & ~_any_within(_any_within(~self.host_layout, rows, 1), columns, 2),
        )

    def seen_by_all_later(self, length: int) -> Flags:
        """For each position, whether its block is global in some head's layout."""
        assert self.host_layout is not None
        hidden = np.logical_or.reduce(np.tril(~self.host_layout.any(0)))
        return ~hidden[np.arange(length) // self.block]

    def plan(self, build: Callable[..., _Plan], *sizes: int) -> _Plan:
        """`build(self, *sizes)`, kept until the sizes change."""
        if build not in self._plans or self._plans[build][0] != sizes:
            self._plans[build] = sizes, build(self, *sizes)
        return self._plans[build][1]

    @torch.inference_mode(False)
    def to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device, non_blocking=True)


_masks: weakref.WeakValueDictionary[tuple[Any, ...], Mask] = weakref.WeakValueDictionary()


def shared_mask(layout: Flags | None, block: int, window: int | None, device: torch.device) -> Mask:
    """Layers with equal masks get one object, and so share its plans."""
    content = None if layout is None else (layout.shape, hashlib.sha256(layout.data).digest())
    return _masks.setdefault((content, block, window, device), Mask(layout, block, window, device))


def flagged_first(flags: Flags) -> NDArray[np.int_]:
    """The columns of each row: the flagged ones in order, then the others."""
    return np.argsort(~flags, axis=-1, kind="stable")


def _spans(length: int, size: int) -> _Span:
    """The first and the last position of each tile."""
    first = np.arange(0, length, size)
    return first, np.minimum(first + size, length) - 1


def _any_within(flags: Flags, spans: _Span, axis: int) -> Flags:
    first, last = spans
    so_far = flags.cumsum(axis, dtype=np.int32)
    return flags.take(first, axis) | (so_far.take(last, axis) > so_far.take(first, axis))
