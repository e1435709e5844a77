"""Each schedule's order of work. The only user of `torch.distributed.pipelining`.

Nothing here needs a process group or a device. PyTorch's pipeline runtime is not used: it fixes the
shapes of messages, keeps every micro-batch's buffers for the whole step, and runs a compiled
block's backward pass twice to split it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from megatron.config.pipeline import Stages

Kind = Literal["F", "B", "I", "W"]
"""A forward pass; a whole backward pass; or its parts, for the input and for the weights."""
_USUAL_DURATIONS = {"F": 1, "B": 2, "I": 1, "W": 1}
_KINDS: dict[str, Kind] = {
    "FORWARD": "F",
    "FULL_BACKWARD": "B",
    "BACKWARD_INPUT": "I",
    "BACKWARD_WEIGHT": "W",
}
_PYTORCH_SCHEDULES = {
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipev": "ScheduleDualPipeV",
}


class Work(NamedTuple):
    """One pass of one micro-batch through one stage."""

    stage: int
    kind: Kind
    micro_batch: int

    def next_stage(self, stages: Stages) -> int | None:
        """Return the stage that needs this work's result."""
        stage = self.stage + (1 if self.kind == "F" else -1)
        return stage if self.kind != "W" and 0 <= stage < stages.count else None


class Slot(NamedTuple):
    end: float
    start: float
    work: Work


def order_of_work(stages: Stages, micro_batches: int) -> list[list[Work]]:
    """Return each rank's passes in a step, in order, for any number of micro-batches."""
    if stages.schedule in _PYTORCH_SCHEDULES:
        return _from_pytorch(stages, micro_batches)
    # PyTorch lists no usable order for 1F1B: its last stage starts at the second micro-batch.
    is_gpipe = stages.schedule == "gpipe"
    return [
        list(
            _one_forward_one_backward(
                rank, micro_batches, micro_batches if is_gpipe else stages.ranks - rank
            )
        )
        for rank in range(stages.ranks)
    ]


def timeline(
    stages: Stages,
    orders: list[list[Work]],
    duration: Callable[[Work], float] = lambda work: _USUAL_DURATIONS[work.kind],
) -> list[Slot]:
    """Simulate the schedule with instant messages, and return all work sorted by its end."""
    queues = [deque(order) for order in orders]
    free_at = [0.0] * stages.ranks
    arrivals: dict[tuple[int, bool, int], float] = {}
    slots = []
    ranks = list(range(stages.ranks))  # those that may be unblocked
    while ranks:
        queue = queues[rank := ranks.pop()]
        while queue:
            stage, kind, micro_batch = work = queue[0]
            is_forward, start = kind == "F", free_at[rank]
            if kind != "W" and stage != (0 if is_forward else stages.count - 1):
                if (arrival := arrivals.pop((stage, is_forward, micro_batch), None)) is None:
                    break
                start = max(start, arrival)
            free_at[rank] = end = start + duration(work)
            slots.append(Slot(end, start, queue.popleft()))
            if (target := work.next_stage(stages)) is not None:
                arrivals[target, is_forward, micro_batch] = end
                ranks.append(stages.rank_of(target))
    assert not any(queues), f"the ranks of {stages} would deadlock"
    return sorted(slots, key=lambda slot: slot.end)


def _one_forward_one_backward(stage: int, micro_batches: int, max_live: int) -> Iterator[Work]:
    for index in range(micro_batches + max_live):
        if index >= max_live:
            yield Work(stage, "B", index - max_live)
        if index < micro_batches:
            yield Work(stage, "F", index)


def _from_pytorch(stages: Stages, micro_batches: int) -> list[list[Work]]:
    from torch.distributed import pipelining  # it imports the compiler, which takes a second

    schedule: Any = getattr(pipelining, _PYTORCH_SCHEDULES[stages.schedule])

    class OrderOnly(schedule):
        def _prepare_schedule_with_comms(self, *args: Any, **kwargs: Any) -> None:
            """Skip placing PyTorch's own sends and receives, which takes quadratic time."""

    chunks = [
        SimpleNamespace(num_stages=stages.count, group_size=stages.ranks, group_rank=0, submod=None)
        for _ in range(stages.chunks)
    ]
    actions = OrderOnly(chunks, _accepted_count(stages, micro_batches)).pipeline_order
    return [
        [
            Work(part.stage_index, _KINDS[part.computation_type.name], part.microbatch_index)
            for action in filter(None, actions[rank])
            for part in action.sub_actions or [action]
            if part.microbatch_index < micro_batches
        ]
        for rank in range(stages.ranks)
    ]


def _accepted_count(stages: Stages, count: int) -> int:
    """Round up to a count that PyTorch accepts. Its order stays valid without the extra ones."""
    if stages.folded:
        return max(count, stages.count)
    while count % max(count // stages.ranks, 1):  # they go in rounds of equal size
        count += 1
    return count
