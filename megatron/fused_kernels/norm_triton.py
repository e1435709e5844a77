"""`add_and_norm` in Triton. A program holds whole rows in its registers, so each is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.fused_kernels.tiles_triton import Tile, contiguous, load_fp32, tile_rows

# Enough to keep the memory busy. More would only add partial sums.
_WARPS_PER_MULTIPROCESSOR = 16


@triton.jit
def forward_kernel(
    inputs: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = load_fp32(inputs + at, inside)
    if branch is not None:
        # The norm is that of the rounded sum, which is what the backward pass reads.
        rounded = (x + load_fp32(branch + at, inside)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        x = rounded.to(tl.float32)
    if CENTRED:
        mean = tl.sum(x, 1, keep_dims=True) / WIDTH
        tl.store(statistics + 2 * row, mean, row < rows)
        x = tl.where(inside, x - mean, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
    tl.store(statistics + 2 * row + 1, inverse_deviation, row < rows)
    x *= inverse_deviation
    if weight is not None:
        x *= load_fp32(weight + column, column < WIDTH)
    if bias is not None:
        x += load_fp32(bias + column, column < WIDTH)
    tl.store(normed + at, x, inside)


@triton.jit
def backward_kernel(
    total: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    normed_gradient: tl.tensor,
    total_gradient: tl.tensor,
    input_gradient: tl.tensor,
    partial_sums: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums the parameters' gradients over its tiles: no atomics, so results repeat."""
    column = tl.arange(0, COLUMNS)[None, :]
    gain = 1.0 if weight is None else load_fp32(weight + column, column < WIDTH)
    weight_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    tile = tl.program_id(0)
    while tile < tl.cdiv(rows, ROWS):
        row = tile_rows(tile, ROWS)
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x, gradient = load_fp32(total + at, inside), load_fp32(normed_gradient + at, inside)
        passed = 0.0 if total_gradient is None else load_fp32(total_gradient + at, inside)
        inverse_deviation = load_fp32(statistics + 2 * row + 1, row < rows)
        if CENTRED:
            x -= load_fp32(statistics + 2 * row, row < rows)
            bias_sum += gradient
        x *= inverse_deviation
        weight_sum += gradient * x
        gradient *= gain
        absorbed = x * tl.sum(gradient * x, 1, keep_dims=True)
        if CENTRED:
            absorbed += tl.sum(gradient, 1, keep_dims=True)
        gradient = (gradient - absorbed * (1 / WIDTH)) * inverse_deviation
        tl.store(input_gradient + at, gradient + passed, inside)
        tile += tl.num_programs(0)
    own = partial_sums + tl.program_id(0).to(tl.int64) * 2 * WIDTH + column
    tl.store(own, tl.sum(weight_sum, 0, keep_dims=True), column < WIDTH)
    tl.store(own + WIDTH, tl.sum(bias_sum, 0, keep_dims=True), column < WIDTH)


def forward(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    total: Tensor,
    normed: Tensor,
    statistics: Tensor,
    epsilon: float,
    centred: bool,
) -> None:
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    tile = Tile.spanning(width)
    forward_kernel[(tile.count(rows),)](
        *contiguous(x, branch, weight, bias),
        *(total, normed, statistics, rows, epsilon, width, centred),
        **tile._asdict(),
    )


def backward(
    total: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    normed_gradient: Tensor,
    total_gradient: Tensor | None,
    centred: bool,
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and the weight's and the bias's as [2, width] in fp32."""
    rows, width = total.shape[:-1].numel(), total.shape[-1]
    tile = Tile.spanning(width)
    resident = multiprocessors(total.device) * _WARPS_PER_MULTIPROCESSOR // tile.num_warps
    programs = min(tile.count(rows), resident)
    input_gradient = total.new_empty(total.shape)
    partial_sums = total.new_empty((programs, 2, width), dtype=torch.float32)
    backward_kernel[(programs,)](
        *contiguous(total, weight, statistics, normed_gradient, total_gradient),
        *(input_gradient, partial_sums, rows, width, centred),
        **tile._asdict(),
    )
    return input_gradient, partial_sums.sum(0)


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count
