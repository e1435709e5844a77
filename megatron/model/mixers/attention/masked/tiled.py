"""The kernel in plain matmuls: each tile of queries scores the run of keys that it may see.

It serves what PyTorch's fused CPU kernel lacks: soft caps, sinks, windows, and values of another
width than the keys. The backward pass computes each tile's scores again, so memory grows linearly
with the length. It is one custom operator, opaque to the compiler.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.model.mixers.attention.masked.mask import chunks_of
from megatron.model.mixers.attention.score_mod import ScoreMod
from megatron.model.mixers.attention.sdpa import is_eager_inference

# A CPU is fastest within its caches; an accelerator needs large launches.
_CPU_TILE, _CPU_SCORES_PER_THREAD = 128, 2**18
_ACCELERATOR_TILE, _ACCELERATOR_SCORES = 1024, 2**26


def attend(query: Tensor, key: Tensor, value: Tensor, handle: Tensor, mod: ScoreMod) -> Tensor:
    """Attend over [batch, heads, length, width] tensors, with no position bias."""
    scale = mod.scale or query.shape[3] ** -0.5
    forward = _each_tile if is_eager_inference() else _forward
    return forward(query, key, value, mod.sinks, handle, scale, mod.softcap)[0]


def largest_logits(query: Tensor, key: Tensor, handle: Tensor) -> Tensor:
    """[batch, heads, queries]: the largest unscaled q.k among the keys that each query sees."""
    return _largest(query, key, handle)


class _Tile(NamedTuple):
    """Some rows, heads and queries, with their keys."""

    at_queries: tuple[slice, slice, slice]
    """An index into [batch, heads, queries, ...]."""
    at_keys: tuple[slice, slice, slice]
    """An index into [batch, key/value heads, keys, ...]."""
    groups: int
    """The rows times the key/value heads."""
    edges: list[tuple[slice, Tensor]]
    """The runs of its keys that some queries do not see, each with its mask of 0 and -inf."""

    def queries_of(self, x: Tensor) -> Tensor:
        """[groups, queries of the group's heads, width], so that no key is repeated."""
        return _wide(x[self.at_queries]).reshape(self.groups, -1, x.shape[3])

    def keys_of(self, x: Tensor) -> Tensor:
        """A [groups, keys, width] view of a contiguous tensor."""
        return x[self.at_keys].flatten(0, 1)

    def write(self, x: Tensor, values: Tensor) -> None:
        part = x[self.at_queries]
        part.copy_(values.view(part.shape))

    def hide_(self, scores: Tensor) -> Tensor:
        rows, _, queries = (side.stop - side.start for side in self.at_queries)
        by_head = scores.view(rows, -1, queries, scores.shape[2])
        for columns, mask in self.edges:
            by_head[..., columns].add_(mask)
        return scores

    def scores(
        self, queries: Tensor, keys: Tensor, cap: float | None
    ) -> tuple[Tensor, Tensor | None]:
        """The masked scores and, under a cap, their tanh. `queries` have the scale over the cap."""
        products = torch.bmm(queries, keys.mT)
        if cap is None:
            return self.hide_(products), None
        return self.hide_(products.tanh_() * cap), products


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _runs(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _tiles(query: Tensor, key: Tensor, handle: Tensor) -> Iterator[_Tile]:
    batch, heads, count, _ = query.shape
    kv_heads, group = key.shape[1], heads // key.shape[1]
    height, budget = _ACCELERATOR_TILE, _ACCELERATOR_SCORES
    if query.is_cpu:
        height, budget = _CPU_TILE, _CPU_SCORES_PER_THREAD * torch.get_num_threads()
    shares_mask = chunks_of(handle).queries.starts is None
    for row in range(1 if shares_mask else batch):
        for tile in _runs(count, height):
            keys, edges = _band(handle, row, tile)
            fitting = max(budget // (group * height * (keys.stop - keys.start)), 1)
            all_rows = _runs(batch, max(fitting // kv_heads, 1))
            for rows in all_rows if shares_mask else [slice(row, row + 1)]:
                for kv in _runs(kv_heads, fitting):
                    own = slice(kv.start * group, kv.stop * group)
                    masks = [(at, mask[own] if len(mask) > 1 else mask) for at, mask in edges]
                    groups = (rows.stop - rows.start) * (kv.stop - kv.start)
                    yield _Tile((rows, own, tile), (rows, kv, keys), groups, masks)


def _band(handle: Tensor, row: int, tile: slice) -> tuple[slice, list[tuple[slice, Tensor]]]:
    """The run of keys that a tile's queries may see, and its `_Tile.edges`."""
    mask, queries = chunks_of(handle).mask, chunks_of(handle).queries
    ends = [tile.start, tile.stop - 1]
    places = queries.host_places[ends]
    firsts = (places - (mask.window or queries.length)).clip(0)
    if queries.host_starts is not None:
        firsts = firsts.clip(queries.host_starts[row, ends])
    (first, latest_first), (earliest_stop, stop) = firsts.tolist(), (places + 1).tolist()
    runs = [(first, stop)]
    if mask.layout is None and latest_first < earliest_stop:  # All queries see the keys between.
        runs = [(first, latest_first), (earliest_stop, stop)]

    def count(*bounds: int) -> Tensor:
        return torch.arange(*bounds, device=mask.device)

    def edge(start: int, stop: int) -> tuple[slice, Tensor]:
        own = count(tile.start, tile.stop)[None, :, None]
        positions = queries.locate(count(row, row + 1), own, count(start, stop))
        allowed = mask.allows(count(mask.heads)[:, None, None], *positions)
        return slice(start - first, stop - first), torch.where(allowed, 0.0, -torch.inf)

    return slice(first, stop), [edge(*run) for run in runs if run[0] < run[1]]


def _each_tile(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    handle: Tensor,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """The result and, with sinks, the share of each query's softmax that is left to its keys."""
    mixed, shares = _empty_results(query, key, value, sinks)
    key, value = (_wide(x).contiguous() for x in (key, value))
    for tile in _tiles(query, key, handle):
        queries = tile.queries_of(query) * (scale / (cap or 1))
        scores, _ = tile.scores(queries, tile.keys_of(key), cap)
        weights = scores.softmax(2)
        part = torch.bmm(weights, tile.keys_of(value))
        if sinks is not None:
            log_sums = scores.amax(2) - weights.amax(2).log()
            own = shares[tile.at_queries]
            share = (log_sums.view(own.shape) - sinks[tile.at_queries[1], None, None]).sigmoid()
            part *= share.view(tile.groups, -1, 1)
            own.copy_(share)
        tile.write(mixed, part)
    return mixed, shares


_forward = torch.library.custom_op("deepy::tiled_attention", _each_tile, mutates_args=())


@torch.library.custom_op("deepy::tiled_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor, kept: list[Tensor], handle: Tensor, scale: float, cap: float | None
) -> list[Tensor]:
    """The gradients of the query, key, value and sinks. `kept` is those three and both results."""
    query, key, value, mixed, shares = kept
    key, value = (_wide(x).contiguous() for x in (key, value))
    of_query, of_key, of_value = _by_token(query), torch.zeros_like(key), torch.zeros_like(value)
    of_sinks = shares.new_zeros(query.shape[1])
    for tile in _tiles(query, key, handle):
        queries = tile.queries_of(query) * (scale / (cap or 1))
        keys, of_mixed = tile.keys_of(key), tile.queries_of(gradient)
        scores, tanh = tile.scores(queries, keys, cap)
        weights = scores.softmax(2)
        means = (of_mixed * tile.queries_of(mixed)).sum(2, keepdim=True)
        if shares.numel():
            share = shares[tile.at_queries]
            of_sinks[tile.at_queries[1]] += (means.view(share.shape) * (share - 1)).sum((0, 2, 3))
            of_mixed, means = (x * tile.queries_of(shares) for x in (of_mixed, means))
        tile.keys_of(of_value).baddbmm_(weights.mT, of_mixed)
        of_scores = torch.bmm(of_mixed, tile.keys_of(value).mT, out=scores)
        of_scores.sub_(means).mul_(weights)
        if tanh is not None:
            torch.ops.aten.tanh_backward(of_scores, tanh, grad_input=of_scores)
        tile.keys_of(of_key).baddbmm_(of_scores.mT, queries, alpha=cap or 1)
        tile.write(of_query, torch.bmm(of_scores, keys).mul_(scale))
    return [of_query, of_key.to(query.dtype), of_value.to(query.dtype), of_sinks]


@torch.library.custom_op("deepy::largest_attention_logits", mutates_args=())
def _largest(query: Tensor, key: Tensor, handle: Tensor) -> Tensor:
    largest, key = _empty_largest(query), _wide(key).contiguous()
    for tile in _tiles(query, key, handle):
        scores, _ = tile.scores(tile.queries_of(query), tile.keys_of(key), None)
        tile.write(largest, scores.amax(2))
    return largest


def _empty_largest(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape[:3], dtype=torch.float32)


def _by_token(like: Tensor, width: int | None = None) -> Tensor:
    """An empty [batch, heads, length, width] tensor, in the order that the projections use."""
    batch, heads, length, own_width = like.shape
    return like.new_empty(batch, length, heads, width or own_width).transpose(1, 2)


def _empty_results(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    shape = (0,) if sinks is None else (*query.shape[:3], 1)
    return _by_token(query, value.shape[3]), query.new_empty(shape, dtype=wide)


@_backward.register_fake
def _empty_gradients(gradient: Tensor, kept: list[Tensor], *_: Any) -> list[Tensor]:
    query, key, value, _mixed, shares = kept
    of_keys = (x.new_empty(x.shape) for x in (key, value))
    return [_by_token(query), *of_keys, shares.new_empty(query.shape[1])]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, sinks, handle, ctx.scale, ctx.cap = inputs
    ctx.has_sinks = sinks is not None
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(handle, *tensors, *output)


def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    handle, *kept = ctx.saved_tensors
    *of_inputs, of_sinks = _backward(gradient, kept, handle, ctx.scale, ctx.cap)
    return *of_inputs, of_sinks if ctx.has_sinks else None, None, None, None


_largest.register_fake(_empty_largest)
_forward.register_fake(_empty_results)
_forward.register_autograd(_gradients, setup_context=_keep)
