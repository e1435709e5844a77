"""`activate` in Triton. The backward pass recomputes it, and sums the bias's gradient too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.fused_kernels.tiles_triton import Tile, contiguous, load_fp32, tile_rows

_MAX_COLUMNS = 1024
# A program writes one row of partial sums for this many tiles.
_TILES_PER_SUM = 32


@triton.jit
def _value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the derivative. Each function is x times a share that climbs from 0 to 1."""
    if FUNCTION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(z)) / 2 = sigmoid(2z)
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        density = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        tl.static_assert(FUNCTION == "silu")
        share = tl.sigmoid(x)
        density = share * (1 - share)
    return x * share, share + x * density


@triton.jit
def _biased(
    row_start: tl.tensor, bias: tl.tensor, column: tl.tensor, inside: tl.tensor, end: tl.tensor
) -> tl.tensor:
    x = load_fp32(row_start + column, inside)
    if bias is not None:
        x += load_fp32(bias + column, column < end)
    return x


@triton.jit
def forward_kernel(
    inputs: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GATES_AT: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An input row is `GATES_AT` values, which may be none, and then `WIDTH` gates."""
    row = tile_rows(tl.program_id(0), ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, start = (row < rows) & (column < WIDTH), inputs + row * (GATES_AT + WIDTH)
    gate = _biased(start, bias, GATES_AT + column, inside, GATES_AT + WIDTH)
    y, _ = _value_and_slope(gate, FUNCTION)
    if GATES_AT:
        y *= _biased(start, bias, column, inside, WIDTH)
    tl.store(outputs + row * WIDTH + column, y, inside)


@triton.jit
def backward_kernel(
    inputs: tl.tensor,
    bias: tl.tensor,
    output_gradient: tl.tensor,
    input_gradient: tl.tensor,
    partial_sums: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GATES_AT: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    value_sum = tl.zeros((1, COLUMNS), tl.float32)
    gate_sum = tl.zeros((1, COLUMNS), tl.float32)
    for tile in range(TILES):
        row = tile_rows(tl.program_id(0) * TILES + tile, ROWS)
        inside, start = (row < rows) & (column < WIDTH), row * (GATES_AT + WIDTH)
        gradient = load_fp32(output_gradient + row * WIDTH + column, inside)
        gate = _biased(inputs + start, bias, GATES_AT + column, inside, GATES_AT + WIDTH)
        activated, slope = _value_and_slope(gate, FUNCTION)
        if GATES_AT:
            slope *= _biased(inputs + start, bias, column, inside, WIDTH)
            tl.store(input_gradient + start + column, gradient * activated, inside)
            value_sum += tl.sum(gradient * activated, 0, keep_dims=True)
        tl.store(input_gradient + start + GATES_AT + column, gradient * slope, inside)
        gate_sum += tl.sum(gradient * slope, 0, keep_dims=True)
    if bias is not None:
        own = partial_sums + tl.program_id(0).to(tl.int64) * (GATES_AT + WIDTH) + column
        tl.store(own + GATES_AT, gate_sum, column < WIDTH)
        if GATES_AT:
            tl.store(own, value_sum, column < WIDTH)


def forward(x: Tensor, bias: Tensor | None, function: str, gated: bool) -> Tensor:
    output = x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + gated)))
    rows, width, tile = _tiling(output)
    forward_kernel[tile.count(rows), triton.cdiv(width, tile.COLUMNS)](
        *contiguous(x, bias), output, rows, width, width * gated, function, **tile._asdict()
    )
    return output


def backward(
    x: Tensor, bias: Tensor | None, gradient: Tensor, function: str, gated: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and, in fp32, of the bias. That is empty if there is none."""
    rows, width, tile = _tiling(gradient)
    tiles, bias_width = (1, 0) if bias is None else (_TILES_PER_SUM, len(bias))
    groups = triton.cdiv(tile.count(rows), tiles)
    input_gradient = x.new_empty(x.shape)
    partial_sums = x.new_empty((groups, bias_width), dtype=torch.float32)
    backward_kernel[groups, triton.cdiv(width, tile.COLUMNS)](
        *contiguous(x, bias, gradient),
        *(input_gradient, partial_sums, rows, width, width * gated, function, tiles),
        **tile._asdict(),
    )
    return input_gradient, partial_sums.sum(0)


def _tiling(output: Tensor) -> tuple[int, int, Tile]:
    width = output.shape[-1]
    return output.shape[:-1].numel(), width, Tile.spanning(min(width, _MAX_COLUMNS))
