"""Naming a rank that holds the others up.

All ranks finish a step together, so its time shows nothing. What is compared is a rank's own work:
its wait for the batch, and its blocks' forward passes, timed on the device in every fifth step.
"""

import math
import socket
import statistics
import time
from collections import deque
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from megatron.engines import ShardedModel
from megatron.mpu import Axis

STEPS_BETWEEN_SAMPLES = 5
SECONDS_BETWEEN_COMPARISONS = 10.0
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 100
_SLOW, _RECOVERED = 1.2, 1.1
_COMPARISONS_IN_A_ROW = 2
_RANKS_NAMED = 8


class _Sample:
    """One step. On a GPU the marks are events, which are read once they have passed."""

    def __init__(self, on_gpu: bool, batch_seconds: float) -> None:
        self._on_gpu = on_gpu
        self._batch_seconds = batch_seconds
        self._began: torch.cuda.Event | float = 0.0
        self._spans: list[tuple] = []

    def mark(self, ends: bool, *_: object) -> None:
        """A recomputed pass may begin and never end."""
        now: torch.cuda.Event | float = time.perf_counter()
        if self._on_gpu:
            now = torch.cuda.Event(enable_timing=True)
            now.record()
        if ends:
            self._spans.append((self._began, now))
        self._began = now

    def seconds(self) -> float | None:
        """None while the device is not through."""
        if not self._spans or (self._on_gpu and not all(end.query() for _, end in self._spans)):
            return None
        spans = (a.elapsed_time(b) / 1000 if self._on_gpu else b - a for a, b in self._spans)
        return self._batch_seconds + sum(spans)


class Stragglers:
    """Training's thread takes the samples, and another compares them."""

    def __init__(self, ranks: Axis, stage: int) -> None:
        self.warnings: deque[str] = deque()
        self._ranks = ranks
        self._stage = stage
        self._steps = 0
        self._hooks = ExitStack()
        self._unread: _Sample | None = None
        self._seconds: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._compared_at = time.monotonic()
        self._strikes = torch.zeros(ranks.size, dtype=torch.int64)

    def begin_step(self, model: ShardedModel, batch_seconds: float) -> None:
        """Blocks that XLA traces, or a CUDA graph replays, cannot be timed."""
        self._steps += 1
        if self._unread and (seconds := self._unread.seconds()) is not None:
            self._seconds.append(seconds)
            self._unread = None
        has_peers = model.mesh.pipe.size < self._ranks.size
        is_eager = model.device.type in ("cpu", "cuda") and not model.config.parallel.cuda_graphs
        if has_peers and is_eager and self._steps % STEPS_BETWEEN_SAMPLES == 0:
            self._unread = sample = _Sample(model.device.type == "cuda", batch_seconds)
            begin, end = partial(sample.mark, False), partial(sample.mark, True)
            # Inside ZeRO's hooks, which wait for the other ranks.
            for block in model.module.blocks:
                self._hooks.enter_context(block.register_forward_pre_hook(begin))
                self._hooks.enter_context(block.register_forward_hook(end, prepend=True))

    def end_step(self) -> None:
        self._hooks.close()

    def is_due(self) -> bool:
        has_waited = time.monotonic() - self._compared_at >= SECONDS_BETWEEN_COMPARISONS
        return has_waited and len(self._seconds) >= _FEWEST_SAMPLES

    def compare(self) -> None:
        """Every rank calls this together."""
        self._compared_at = time.monotonic()
        own = [self._seconds.popleft() for _ in range(len(self._seconds))]
        row = torch.tensor([[statistics.median(own) if own else math.nan, self._stage]])
        ratios = over_peers(*self._ranks.all_gather(row).T)
        was_named = self._strikes >= _COMPARISONS_IN_A_ROW
        is_slow = ratios > torch.where(was_named, _RECOVERED, _SLOW)
        self._strikes = (self._strikes + 1) * is_slow
        if slow := (self._strikes == _COMPARISONS_IN_A_ROW).nonzero().flatten().tolist():
            hosts = self._ranks.all_gather_object(socket.gethostname())
            names = [f"rank {r} on {hosts[r]} ({ratios[r]:.1f}x)" for r in slow[:_RANKS_NAMED]]
            more = f" and {len(slow) - len(names)} more" * (len(slow) > len(names))
            self.warnings.append(
                f"warning: slower than the other ranks at the same work: {', '.join(names)}{more}. "
                "Every step waits for the slowest; deepy doctor checks the devices."
            )


def over_peers(seconds: Tensor, stages: Tensor) -> Tensor:
    """Each rank's time over the median of its pipeline stage. NaN where a time is missing."""
    ratios = torch.empty_like(seconds)
    for stage in stages.unique():
        peers = stages == stage
        ratios[peers] = seconds[peers] / seconds[peers].nanmedian()
    return ratios
