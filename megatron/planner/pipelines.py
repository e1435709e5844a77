"""The micro-batches in flight and the idle time of a pipeline schedule."""

from functools import cache
from typing import NamedTuple

from megatron.config.pipeline import Stages
from megatron.engines.pipeline.schedules import Work, order_of_work, timeline


class InFlight(NamedTuple):
    """A rank's micro-batches in flight, by chunk, at the peak of a pass through `chunk`."""

    chunk: int
    forwarded: tuple[int, ...]
    """Micro-batches that wait for their backward pass, including the running one."""
    deferred: tuple[int, ...]
    """Micro-batches that wait only for their weight gradients."""


def peak_in_flight(stages: Stages, micro_batches: int) -> list[list[InFlight]]:
    """Each rank's candidates for its peak memory, whatever the layers' sizes."""
    return _peak_in_flight(stages, _enough(stages, micro_batches))


def idle_share(stages: Stages, micro_batches: int, recomputes: bool) -> float:
    """How long a rank waits in a step, as a multiple of its work on one micro-batch."""
    return _idle_share(stages, _enough(stages, micro_batches), recomputes)


def has_even_rounds(stages: Stages, micro_batches: int) -> bool:
    """Whether an interleaved schedule's rounds all have one micro-batch for each rank."""
    return stages.chunks == 1 or stages.folded or micro_batches % stages.ranks == 0


def _enough(stages: Stages, micro_batches: int) -> int:
    """The micro-batches to simulate. More would only lengthen the steady state, if there is one."""
    repeats = stages.schedule != "gpipe" and has_even_rounds(stages, micro_batches)
    return min(micro_batches, 2 * stages.ranks) if repeats else micro_batches


_orders = cache(order_of_work)


@cache
def _peak_in_flight(stages: Stages, micro_batches: int) -> list[list[InFlight]]:
    orders = _orders(stages, micro_batches)
    return [_peaks(order, stages.of_rank(rank)) for rank, order in enumerate(orders)]


def _peaks(order: list[Work], own_stages: list[int]) -> list[InFlight]:
    forwarded, deferred = [0] * len(own_stages), [0] * len(own_stages)
    moments = set()
    for work in order:
        chunk = own_stages.index(work.stage)
        forwarded[chunk] += work.kind == "F"
        if work.kind != "W":
            moments.add(InFlight(chunk, tuple(forwarded), tuple(deferred)))
        forwarded[chunk] -= work.kind in "BI"
        deferred[chunk] += (work.kind == "I") - (work.kind == "W")
    peaks: list[InFlight] = []
    for moment in sorted(moments, reverse=True):
        if not any(_covers(other, moment) for other in peaks):
            peaks.append(moment)
    return peaks


def _covers(one: InFlight, other: InFlight) -> bool:
    counts = zip(one.forwarded + one.deferred, other.forwarded + other.deferred, strict=True)
    return one.chunk == other.chunk and all(mine >= theirs for mine, theirs in counts)


@cache
def _idle_share(stages: Stages, micro_batches: int, recomputes: bool) -> float:
    durations = {"F": 1, "B": 2 + recomputes, "I": 1 + recomputes, "W": 1}
    slots = timeline(stages, _orders(stages, micro_batches), lambda work: durations[work.kind])
    return slots[-1].end / ((3 + recomputes) * stages.chunks) - micro_batches
