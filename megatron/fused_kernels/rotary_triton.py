"""`rotate` in Triton. It reads strided views, such as those of the fused QKV, in place."""

import triton
import triton.language as tl
from torch import Tensor

from megatron.fused_kernels.tiles_triton import Tile, load_fp32, tile_rows


@triton.jit
def rotate_kernel(
    inputs: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    sample_stride: tl.tensor,
    position_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    SHARED_POSITIONS: tl.constexpr,
    BACKWARDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    row = tile_rows(tl.program_id(0), ROWS)
    token, head = row // HEADS, row % HEADS
    sample, position = token // length, token % length
    source = inputs + sample * sample_stride + position * position_stride + head * head_stride
    target = outputs + row * WIDTH

    pair = tl.arange(0, PADDED_HALF)[None, :]
    inside = (row < rows) & (pair < HALF)
    angle = (position if SHARED_POSITIONS else token) * HALF + pair
    cos, sin = load_fp32(cosines + angle, inside), load_fp32(sines + angle, inside)
    if BACKWARDS:
        sin = -sin
    first, second = load_fp32(source + pair, inside), load_fp32(source + HALF + pair, inside)
    tl.store(target + pair, first * cos - second * sin, inside)
    tl.store(target + HALF + pair, second * cos + first * sin, inside)

    if 2 * HALF < WIDTH:
        column = 2 * HALF + tl.arange(0, COLUMNS)[None, :]
        passes = (row < rows) & (column < WIDTH)
        tl.store(target + column, tl.load(source + column, passes), passes)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    x = x if x.stride(-1) == 1 else x.contiguous()
    batch, length, heads, width = x.shape
    rows, half, tile = batch * length * heads, cos.shape[-1], Tile.spanning(width)
    rotated = x.new_empty(x.shape)
    rotate_kernel[(tile.count(rows),)](
        *(x, cos.contiguous(), sin.contiguous(), rotated, rows, length, *x.stride()[:3]),
        *(heads, width, half, triton.next_power_of_2(half), len(cos) == 1, backwards),
        **tile._asdict(),
    )
    return rotated
