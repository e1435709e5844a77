"""`scaled_softmax` in Triton, for any number of keys. It skips what the causal mask hides.

A row is read twice, in pieces. The second pass finds it in the cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from megatron.fused_kernels.tiles_triton import Tile, contiguous, load_fp32, tile_rows

_MAX_COLUMNS = 4096


@triton.jit
def _keys_seen(
    row: tl.tensor, rows: tl.tensor, queries: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many keys each row sees, and how many to load: a multiple of 16 keeps loads wide."""
    seen = tl.where(row < rows, keys, 0)
    if CAUSAL:
        seen = tl.minimum(seen, (row % queries + 1).to(tl.int32))
    return seen, tl.minimum(tl.cdiv(seen, 16) * 16, keys)


@triton.jit
def _masked_scores(
    scores: tl.tensor,
    allowed: tl.tensor,
    key: tl.tensor,
    seen: tl.tensor,
    loaded: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    visible = key < seen
    if allowed is not None:
        visible &= tl.load(allowed + key, key < loaded, other=0) != 0
    return tl.where(visible, load_fp32(scores + key, key < loaded) * scale, float("-inf"))


@triton.jit
def forward_kernel(
    scores: tl.tensor,
    allowed: tl.tensor,
    probabilities: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    sample_stride: tl.tensor,
    head_stride: tl.tensor,
    query_stride: tl.tensor,
    HEADS: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The strides are those of `allowed`."""
    row, column = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    seen, loaded = _keys_seen(row, rows, queries, keys, CAUSAL)
    own_scores, own_mask = scores + row * keys, allowed
    if allowed is not None:
        matrix = row // queries
        own_mask += matrix // HEADS * sample_stride + matrix % HEADS * head_stride
        own_mask += row % queries * query_stride

    # A finite start, so that a row with nothing to see has a total of 0 and no NaN.
    peak, total = tl.full((ROWS, 1), -3e38, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    start = 0
    while start < keys:
        x = _masked_scores(own_scores, own_mask, start + column, seen, loaded, scale)
        new_peak = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), 1, keep_dims=True)
        peak = new_peak
        start += COLUMNS
    share = 1 / tl.where(total == 0, 1.0, total)
    start = 0
    while start < keys:
        key = start + column
        x = _masked_scores(own_scores, own_mask, key, seen, loaded, scale)
        inside = (row < rows) & (key < keys)
        tl.store(probabilities + row * keys + key, tl.exp(x - peak) * share, inside)
        start += COLUMNS


@triton.jit
def backward_kernel(
    probabilities: tl.tensor,
    output_gradient: tl.tensor,
    score_gradient: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    _, loaded = _keys_seen(row, rows, queries, keys, CAUSAL)
    expected = tl.zeros((ROWS, 1), tl.float32)
    start = 0
    while start < keys:
        key = start + column
        at = row * keys + key
        p = load_fp32(probabilities + at, key < loaded)
        expected += tl.sum(p * load_fp32(output_gradient + at, key < loaded), 1, keep_dims=True)
        start += COLUMNS
    start = 0
    while start < keys:
        key = start + column
        at = row * keys + key
        p = load_fp32(probabilities + at, key < loaded)
        gradient = p * (load_fp32(output_gradient + at, key < loaded) - expected) * scale
        tl.store(score_gradient + at, gradient, (row < rows) & (key < keys))
        start += COLUMNS


def forward(scores: Tensor, allowed: Tensor | None, scale: float, causal: bool) -> Tensor:
    rows, queries, keys, tile = _tiling(scores)
    strides: tuple[int, ...] = (0, 0, 0)
    if allowed is not None:
        allowed = allowed.expand(*allowed.shape[:-1], keys)
        allowed = (allowed if allowed.stride(-1) == 1 else allowed.contiguous()).expand_as(scores)
        strides = allowed.stride()[:3]
    probabilities = scores.new_empty(scores.shape)
    forward_kernel[(tile.count(rows),)](
        *(scores.contiguous(), allowed, probabilities, rows, queries, keys, scale, *strides),
        *(scores.shape[1], causal),
        **tile._asdict(),
    )
    return probabilities


def backward(probabilities: Tensor, gradient: Tensor, scale: float, causal: bool) -> Tensor:
    rows, queries, keys, tile = _tiling(probabilities)
    score_gradient = probabilities.new_empty(probabilities.shape)
    backward_kernel[(tile.count(rows),)](
        *contiguous(probabilities, gradient),
        *(score_gradient, rows, queries, keys, scale, causal),
        **tile._asdict(),
    )
    return score_gradient


def _tiling(scores: Tensor) -> tuple[int, int, int, Tile]:
    queries, keys = scores.shape[2:]
    return scores.shape[:-1].numel(), queries, keys, Tile.spanning(min(keys, _MAX_COLUMNS))
