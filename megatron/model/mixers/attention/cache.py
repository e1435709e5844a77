"""The key/value cache of decoding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.model.context import Context
from megatron.model.mixers.attention.masked import Positions


class KeyValueCache:
    """Attention's decoding state: [batch, slots, heads, width] keys and values, or latents.

    A token's slot is its position, so the causal mask hides the slots that hold a prompt's padding.
    Under a sliding `window` the slots are a ring, which holds only the tokens that are in sight.
    """

    slots: Tensor
    """[parts, batch, slots, heads, width]. In memory, each head's slots lie together."""

    def __init__(self, window: int | None = None) -> None:
        self.length = 0
        """The tokens that the longest row has been given."""
        self._ring = None if window is None else window + 1

    def positions(self, context: Context) -> Positions:
        """Where the pass's tokens are, and the keys that `extend` will return for them."""
        length = self.length + context.row_length
        if self._ring is None or length <= self._ring:
            return context.shared(_in_order, length)
        if context.row_length > 1:
            raise ValueError("past its sliding window, the cache takes one token a row at a time")
        return context.shared(_in_ring, self._ring)

    def extend(self, context: Context, *parts: Tensor) -> tuple[Tensor, ...]:
        """Store the new tokens' `parts`, which have one shape, and return the keys' parts."""
        ring, is_first = self._ring, not self.length
        self.length += context.row_length
        used, positions = min(self.length, ring or self.length), context.positions
        if is_first:
            kept = parts
            if used < self.length:
                held = _ring_positions(context.lengths[:, None] - 1, used).clamp(min=0)
                kept = tuple(part[context.shared(_row_numbers), held] for part in parts)
            self.slots = torch.stack([part.transpose(1, 2) for part in kept]).transpose(2, 3)
            return parts
        if used > self.slots.shape[2]:
            size = min(used * 3 // 2, ring or 2 * used)
            by_head = self.slots.transpose(2, 3)
            self.slots = F.pad(by_head, (0, 0, 0, size - by_head.shape[3])).transpose(2, 3)
        places = positions % used if used < self.length else positions
        self.slots[:, context.shared(_row_numbers), places] = torch.stack(parts)
        return self.slots[:, :, :used].unbind()


def _row_numbers(context: Context) -> Tensor:
    return torch.arange(len(context.tokens), device=context.tokens.device).unsqueeze(1)


def _in_order(context: Context, keys: int) -> Positions:
    return Positions(context.positions, keys)


def _in_ring(context: Context, size: int) -> Positions:
    return Positions(context.positions, _ring_positions(context.positions, size))


def _ring_positions(newest: Tensor, size: int) -> Tensor:
    """The position in each slot of rings whose [batch, 1] last tokens are `newest`.

    It is negative where a row has not reached the slot yet.
    """
    return newest - (newest - torch.arange(size, device=newest.device)) % size
