"""Estimates as text."""

from collections.abc import Iterator, Sequence

from megatron.planner.devices import GIB
from megatron.planner.memory import Memory, fits, host_memory, memory_by_rank
from megatron.planner.search import Estimate

_MAX_ROWS = 4


def describe_estimate(estimate: Estimate) -> Iterator[str]:
    job, speed = estimate.job, estimate.speed
    ranks = list(memory_by_rank(job))
    ends = {0, ranks.index(estimate.memory), len(ranks) - 1}
    shown = range(len(ranks)) if len(ranks) <= _MAX_ROWS else sorted(ends)
    rows = [
        [f"pipeline rank {rank}" if len(ranks) > 1 else "each rank"]
        + [_gib(size) for size in (*ranks[rank], ranks[rank].total)]
        for rank in shown
    ]
    yield from table(["peak memory, GiB", *Memory._fields, "total"], rows)
    verdict = "fits" if fits(job) else "DOES NOT FIT"
    yield (
        f"{verdict}: a rank may fill {_gib(job.device.usable_memory)} of its "
        f"{job.device.memory_gib:,.4g} GiB"
    )
    offloaded, saved = host_memory(job)
    if not job.on_cpu:
        offload = f"{_gib(offloaded)} GiB offloaded, and " * bool(offloaded)
        yield f"host memory for each rank: {offload}{_gib(saved)} GiB during a save"
    sent = ", ".join(f"{axis} {size / 1e9:,.3f}" for axis, size in speed.traffic.items())
    yield f"sent by a rank in a step, GB: {sent or 'nothing'}"
    yield (
        f"step: {speed.seconds:,.3f} s, {estimate.tokens_per_second:,.0f} tokens/s, "
        f"MFU {estimate.mfu:.0%}, pipeline bubble {speed.bubble:.1%}"
    )


def ranking(estimates: Sequence[Estimate]) -> Iterator[str]:
    rows = [{"": str(place)} | columns(estimate) for place, estimate in enumerate(estimates, 1)]
    yield from table(list(rows[0]), [list(row.values()) for row in rows])


def columns(estimate: Estimate) -> dict[str, str]:
    job, speed = estimate.job, estimate.speed
    layout, parallel, stages = job.layout, job.config.parallel, job.config.parallel.stages
    chunks = f" x{stages.chunks}" * (stages.chunks > 1 and not stages.folded)
    group = f" in {parallel.zero_shard_size}" * (layout.copies > 1)
    offload = " offload" * parallel.zero_optimization.offloads
    recomputed = "selective" if parallel.selective_recompute else "none"
    return {
        "data": str(layout.data),
        "tensor": str(layout.tensor),
        "context": str(layout.context),
        **({"expert": str(layout.expert)} if job.config.model.is_moe else {}),
        "pipeline": f"{layout.pipe} {stages.schedule}{chunks}" if layout.pipe > 1 else "1",
        "ZeRO": f"{parallel.zero_optimization.stage}{group}{offload}",
        "recompute": "full" if parallel.checkpoint_activations else recomputed,
        "micro": str(job.batching.micro),
        "GiB": _gib(estimate.memory.total),
        "bubble": f"{speed.bubble:.0%}",
        "sent GB": f"{sum(speed.traffic.values()) / 1e9:,.1f}",
        "step s": f"{speed.seconds:,.2f}",
        "MFU": f"{estimate.mfu:.0%}",
    }


def table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    """The lines of a plain table. They are never wrapped, so it reads the same in a log."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for first, *others in [header, *rows]:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])


def _gib(size: float) -> str:
    return f"{size / GIB:,.2f}"
