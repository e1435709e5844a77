"""Tiling of a matrix over Triton programs."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_TILE = 2048
_VALUES_PER_WARP = 512


class Tile(NamedTuple):
    """A program's tile. The fields are keywords of the launch."""

    ROWS: int
    COLUMNS: int
    num_warps: int

    @classmethod
    def spanning(cls, columns: int) -> "Tile":
        """A tile of whole rows. Narrow ones share it, so that a thread has 16 values."""
        padded = triton.next_power_of_2(columns)
        rows = max(_VALUES_PER_TILE // padded, 1)
        return cls(rows, padded, min(rows * padded // _VALUES_PER_WARP, 16))

    def count(self, rows: int) -> int:
        return triton.cdiv(rows, self.ROWS)


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """[ROWS, 1] row numbers in 64 bits, since their offsets may pass 2^31."""
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)
