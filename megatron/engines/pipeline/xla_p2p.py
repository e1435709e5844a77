"""The pipeline's messages on XLA, which has no send and receive."""

import torch
from torch import Tensor

from megatron.backends import xla_backend
from megatron.config.pipeline import Stages
from megatron.engines.pipeline.p2p import Compute, PipelineP2P, own_slots
from megatron.engines.pipeline.schedules import Work
from megatron.model import Context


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
