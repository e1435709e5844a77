"""Point-to-point communication between pipeline ranks, in the order of a schedule."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.backends import xla_backend
from megatron.config.pipeline import Stages
from megatron.engines.pipeline.schedules import Slot, Work, order_of_work, timeline
from megatron.model import Context, Transformer
from megatron.mpu import Mesh
from megatron.mpu.mesh import ALONE

_SENDS_IN_FLIGHT = 2
"""The most pending sends to one rank. Each keeps its tensor alive until it is waited for."""

Compute = Callable[[Work, Tensor | None], Tensor | None]
"""A function that runs one pass, on the activations or the gradient from another stage."""


class PipelineP2P:
    """Runs a schedule's sends and receives. Each buffer is allocated for one message only."""

    def __init__(self, module: Transformer, mesh: Mesh, dtype: torch.dtype) -> None:
        self._module = module
        self._mesh = mesh
        self._dtype = dtype

    @torch.no_grad()
    def forward(self, contexts: list[Context]) -> list[Any]:
        """Run forward passes only. The rank that has the head gets its outputs or losses."""
        outputs = []

        def compute(work: Work, x: Tensor | None) -> Tensor:
            y = self.run_stage(work.stage, x, contexts[work.micro_batch])
            if work.next_stage(self._module.stages) is None:
                outputs.append(y)
            return y

        self.run(contexts, compute, forward_only=True)
        return outputs

    def run_stage(self, stage: int, x: Tensor | None, context: Context) -> Any:
        x = context.tokens if x is None else x
        return self._module(x, context=context, part=self._module.chunks[stage])

    def run(self, contexts: list[Context], compute: Compute, forward_only: bool = False) -> None:
        stages, rank = self._module.stages, self._mesh.pipe.rank
        received: dict[tuple[int, bool, int], tuple[Tensor, dist.Work | None]] = {}
        sends: dict[int, deque[tuple[Tensor, dist.Work | None]]] = defaultdict(deque)
        for *_, work in own_slots(stages, len(contexts), rank, forward_only):
            sender, is_forward = stages.rank_of(work.stage), work.kind == "F"
            if sender == rank:
                message = received.pop((work.stage, is_forward, work.micro_batch), None)
                result = compute(work, _wait(*message) if message else None)
            if (target := work.next_stage(stages)) is None:
                continue
            receiver, key = stages.rank_of(target), (target, is_forward, work.micro_batch)
            link = self._mesh.pipe_p2p.get((sender, receiver), ALONE)
            group, peer = link.group, 1 - link.rank
            if sender != rank:
                result = self._empty_states(contexts[work.micro_batch])
                received[key] = result, dist.irecv(result, group=group, group_src=peer)
                continue
            assert result is not None
            result = result.detach().contiguous()
            if receiver == rank:
                received[key] = result, None
                continue
            sends[receiver].append((result, dist.isend(result, group=group, group_dst=peer)))
            if len(sends[receiver]) > _SENDS_IN_FLIGHT:
                _wait(*sends[receiver].popleft())
        for queue in sends.values():
            for message in queue:
                _wait(*message)

    def _empty_states(self, context: Context) -> Tensor:
        rows = len(self._module.parallel.own_tokens(context.tokens.flatten()))
        return context.tokens.new_empty((rows, self._module.config.hidden_size), dtype=self._dtype)


def _wait(tensor: Tensor, transfer: dist.Work | None) -> Tensor:
    if transfer is not None:
        transfer.wait()
    return tensor


@lru_cache(maxsize=8)
def own_slots(stages: Stages, micro_batches: int, rank: int, forward_only: bool) -> list[Slot]:
    """Return a rank's own work, interleaved with the work whose results it receives.

    All ranks follow one timeline, so both ends of a link agree on the order of its messages, and
    they cannot deadlock. A receive starts before the work during which its message is due.
    """
    orders = order_of_work(stages, micro_batches)
    if forward_only:
        orders = [[work for work in order if work.kind == "F"] for order in orders]
    own = set(stages.of_rank(rank))
    slots = timeline(stages, orders)
    return [slot for slot in slots if {slot.work.stage, slot.work.next_stage(stages)} & own]


class XlaPipelineP2P(PipelineP2P):
    """Sends each message as an all-gather of two ranks, to which the receiver adds zeros."""

    def run(self, contexts: list[Context], compute: Compute, forward_only: bool = False) -> None:
        stages, rank = self._module.stages, self._mesh.pipe.rank
        cut_graph = xla_backend().cut_graph
        cut_graph()
        results: dict[Work, Tensor] = {}
        received: dict[tuple[int, bool, int], Tensor] = {}
        for is_message, work in _events_of(stages, len(contexts), rank, forward_only):
            is_forward, target = work.kind == "F", work.next_stage(stages)
            if not is_message:
                result = compute(
                    work, received.pop((work.stage, is_forward, work.micro_batch), None)
                )
                if target is not None:
                    assert result is not None
                    results[work] = result.detach()
                del result
                cut_graph()
                continue
            assert target is not None
            sender, receiver = stages.rank_of(work.stage), stages.rank_of(target)
            if sender == rank:
                self._exchange(results.pop(work), receiver, is_sent=True)
            else:
                zeros = torch.zeros_like(self._empty_states(contexts[work.micro_batch]))
                received[target, is_forward, work.micro_batch] = self._exchange(
                    zeros, sender, False
                )

    def _exchange(self, tensor: Tensor, neighbour: int, is_sent: bool) -> Tensor:
        link = self._mesh.pipe_links[neighbour]
        return link.all_gather(tensor).chunk(2)[link.rank if is_sent else 1 - link.rank]


def _events_of(
    stages: Stages, micro_batches: int, rank: int, forward_only: bool
) -> list[tuple[bool, Work]]:
    """Return a rank's own work, marked False, and the messages that it takes part in, True.

    A message blocks both of its ranks. All ranks follow one timeline, so they cannot deadlock,
    and a message comes before the work that starts at its time, so none waits for long.
    """
    events = []
    for end, start, work in own_slots(stages, micro_batches, rank, forward_only):
        if stages.rank_of(work.stage) == rank:
            events.append((start, True, work))
        if work.next_stage(stages) is not None:
            events.append((end, False, work))
    return [(not is_work, work) for _, is_work, work in sorted(events)]
