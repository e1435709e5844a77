"""Token dispatch: sorting tokens by expert, and the all-to-alls of expert parallelism.

The rows are sent in two parts, so that one's all-to-all overlaps the other's matmuls. NCCL takes
an all-to-all's sizes from the host, so the host waits for the device once in each block's forward
pass. Without expert parallelism, nothing is read back.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron.mpu import Axis

PARTS = 2


class Permutation(NamedTuple):
    """A reordering in which a token may become several rows.

    Both directions and their gradients are gathers, which need no atomics and are deterministic.
    """

    sources: Tensor
    """Each row's token."""
    places: Tensor
    """Each token's rows, shaped like the keys that were sorted."""

    @classmethod
    def sorting(cls, keys: Tensor, spares: int = 0) -> "Permutation":
        """Sort by [tokens] or [tokens, k] `keys`. Each key below `spares` gets one more row.

        A spare row repeats a token, and nothing is ever read back from it.
        """
        extra = torch.arange(spares, device=keys.device)
        # A radix sort makes a pass for each byte. `MAX_EXPERTS` keeps the keys within two.
        order = torch.cat([keys.flatten(), extra]).short().argsort(stable=True)
        rows = torch.arange(len(order), device=keys.device)
        places = torch.empty_like(order).scatter(0, order, rows)[: keys.numel()].view_as(keys)
        return cls((order // keys.shape[1:].numel()).clamp(max=len(keys) - 1), places)

    def to_rows(self, by_token: Tensor) -> Tensor:
        return _Take.apply(by_token, self.sources, self.places)

    def to_tokens(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows."""
        return _Take.apply(rows, self.places, self.sources)


def _take(x: Tensor, index: Tensor) -> Tensor:
    """The rows at `index`, summed over its second dimension where it has one."""
    if index.ndim == 1:
        return x.index_select(0, index)
    if x.is_cpu:  # where the compiler's own gather and sum is slow
        return F.embedding_bag(index, x, mode="sum")
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).sum(1)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, reverse: Tensor) -> Tensor:
        ctx.save_for_backward(reverse)
        return _take(x, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _take(gradient, *ctx.saved_tensors), None, None


def splits_experts(own_experts: int) -> bool:
    """Whether each part has half of a rank's experts. Otherwise it has half of the tokens.

    The former reads each weight once, and leaves each expert's matmul its full size.
    """
    return own_experts % PARTS == 0


def sort_keys(experts: Tensor, count: int, ranks: int) -> tuple[Tensor, int]:
    """Keys that order the [tokens, k] choices by part, rank and expert, and how many there are."""
    own = count // ranks
    rank, index = experts // own, experts % own
    if splits_experts(own):
        own //= PARTS
        part, index = index // own, index % own
    else:
        part = torch.arange(len(experts), device=experts.device)[:, None] % PARTS
    return (part * ranks + rank) * own + index, PARTS * ranks * own


class Splits(NamedTuple):
    """How many rows of one part this rank sends to each rank, and receives from each."""

    sent: list[int]
    received: list[int]
    arriving: Tensor
    """The [ranks, experts] counts of received rows, on the device."""


def start_counting(counts: Tensor, axis: Axis) -> Callable[[], list[Splits]]:
    """Start an all-to-all of the row counts. Return a function that waits for it alone.

    NCCL takes its sizes from the host. Fixed sizes would drop tokens, or send a worst case that is
    as many times larger as there are ranks.
    """
    leaving = counts.view(PARTS, axis.size, -1).transpose(0, 1).contiguous()
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving, group=axis.group)
    sums = torch.stack([leaving, arriving]).sum(-1).to("cpu", non_blocking=counts.is_cuda)
    copied = torch.cuda.current_stream().record_event() if counts.is_cuda else None

    def wait() -> list[Splits]:
        if copied:
            copied.synchronize()
        by_part = zip(sums.permute(2, 0, 1).tolist(), arriving.unbind(1), strict=True)
        return [Splits(sent, received, by_expert) for (sent, received), by_expert in by_part]

    return wait


def run_on_expert_ranks(
    experts: Sequence[Callable[[Tensor, Tensor, Tensor], Tensor]],
    rows: Tensor,
    weights: Tensor,
    splits: list[Splits],
    axis: Axis,
    meanwhile: Callable[[], Any],
) -> Tensor:
    """Run `experts[part](rows, weights, counts)` on the ranks that hold them, for sorted rows.

    Autograd runs its nodes in the reverse of this order, so the backward pass overlaps likewise.
    """
    sizes = [sum(part.sent) for part in splits]
    outbound = [
        [_all_to_all(x, part.sent, part.received, axis) for x in tensors]
        for part, *tensors in zip(splits, rows.split(sizes), weights.split(sizes), strict=True)
    ]
    meanwhile()
    inbound = []
    for run, part, waits in zip(experts, splits, outbound, strict=True):
        own_rows, own_weights = (wait() for wait in waits)
        results = _run_by_expert(run, own_rows, own_weights, part.arriving)
        inbound.append(_all_to_all(results, part.received, part.sent, axis))
    return torch.cat([wait() for wait in inbound])


def _run_by_expert(
    run: Callable[..., Tensor], rows: Tensor, weights: Tensor, arriving: Tensor
) -> Tensor:
    """Run the experts on rows that arrive sorted by rank, by sorting them by expert."""
    ranks, own = arriving.shape
    if own == 1:
        return run(rows, weights, arriving.sum(0))
    keys = torch.arange(own, device=rows.device).repeat(ranks)
    order = Permutation.sorting(keys.repeat_interleave(arriving.flatten(), output_size=len(rows)))
    return order.to_tokens(run(order.to_rows(rows), order.to_rows(weights), arriving.sum(0)))


class _Channel:
    """One all-to-all at a time, of the rows or, the other way, of their gradient."""

    def __init__(self, sent: list[int], received: list[int], axis: Axis) -> None:
        self._sizes, self._axis = (received, sent), axis
        self._pending: list[tuple[Tensor, Tensor, dist.Work]] = []

    def start(self, x: Tensor, backwards: bool) -> Tensor:
        """Start sending `x`. The empty result links this to `finish` in autograd's graph."""
        received, sent = self._sizes[::-1] if backwards else self._sizes
        x, arrived = x.detach().contiguous(), x.new_empty((sum(received), *x.shape[1:]))
        work = dist.all_to_all_single(arrived, x, received, sent, self._axis.group, async_op=True)
        self._pending.append((x, arrived, work))
        return x.new_empty(0)

    def finish(self) -> Tensor:
        _, arrived, work = self._pending.pop()
        work.wait()
        return arrived


def _all_to_all(x: Tensor, sent: list[int], received: list[int], axis: Axis) -> Callable:
    """Start an all-to-all that is asynchronous in both passes. Return a function that waits."""
    channel = _Channel(sent, received, axis)
    return partial(_Finish.apply, _Start.apply(x, channel), channel)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, channel: _Channel) -> Tensor:
        ctx.channel = channel
        return channel.start(x, backwards=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.channel.finish(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, channel: _Channel) -> Tensor:
        ctx.channel = channel
        return channel.finish()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.channel.start(gradient, backwards=True), None
