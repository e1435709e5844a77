"""Working through a schedule, and passing the results between the pipeline's ranks."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.config.pipeline import Stages
from megatron.engines.pipeline.schedules import Slot, Work, order_of_work, timeline
from megatron.model import Context, Transformer
from megatron.mpu import Mesh
from megatron.mpu.mesh import ALONE

_SENDS_IN_FLIGHT = 2
"""To one rank. Each holds on to its tensor until it is waited for."""

Compute = Callable[[Work, Tensor | None], Tensor | None]
"""Does the work, on the states or the gradient that another stage made for it."""


class PipelineP2P:
    """Messages take their shape from their micro-batch, and have memory only while they live."""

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
        inbox: dict[tuple[int, bool, int], tuple[Tensor, dist.Work | None]] = {}
        sends: dict[int, deque[tuple[Tensor, dist.Work | None]]] = defaultdict(deque)
        for *_, work in own_slots(stages, len(contexts), rank, forward_only):
            worker, is_forward = stages.rank_of(work.stage), work.kind == "F"
            if worker == rank:
                letter = inbox.pop((work.stage, is_forward, work.micro_batch), None)
                result = compute(work, _wait(*letter) if letter else None)
            if (target := work.next_stage(stages)) is None:
                continue
            reader, address = stages.rank_of(target), (target, is_forward, work.micro_batch)
            link = self._mesh.pipe_p2p.get((worker, reader), ALONE)
            group, peer = link.group, 1 - link.rank
            if worker != rank:
                result = self._empty_states(contexts[work.micro_batch])
                inbox[address] = result, dist.irecv(result, group=group, group_src=peer)
                continue
            assert result is not None
            result = result.detach().contiguous()
            if reader == rank:
                inbox[address] = result, None
                continue
            sends[reader].append((result, dist.isend(result, group=group, group_dst=peer)))
            if len(sends[reader]) > _SENDS_IN_FLIGHT:
                _wait(*sends[reader].popleft())
        for queue in sends.values():
            for letter in queue:
                _wait(*letter)

    def _empty_states(self, context: Context) -> Tensor:
        rows = len(self._module.parallel.own_tokens(context.tokens.flatten()))
        return context.tokens.new_empty((rows, self._module.config.hidden_size), dtype=self._dtype)


def _wait(tensor: Tensor, transfer: dist.Work | None) -> Tensor:
    if transfer is not None:
        transfer.wait()
    return tensor


@lru_cache(maxsize=8)
def own_slots(stages: Stages, micro_batches: int, rank: int, forward_only: bool) -> list[Slot]:
    """A rank's own work, and among it the work of others whose results it receives.

    All ranks follow one timeline, so both ends of a link agree on the order of its messages, and
    none can wait in a circle. A receive starts before the work during which its message is due.
    """
    orders = order_of_work(stages, micro_batches)
    if forward_only:
        orders = [[work for work in order if work.kind == "F"] for order in orders]
    own = set(stages.of_rank(rank))
    slots = timeline(stages, orders)
    return [slot for slot in slots if {slot.work.stage, slot.work.next_stage(stages)} & own]
