"""The callback that warns of ranks that are slower than the others.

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

from megatron.engines.batch import StepBatch
from megatron.mpu import Axis
from megatron.training.trainer import Callback, Trainer

STEPS_BETWEEN_SAMPLES = 5
SECONDS_BETWEEN_COMPARISONS = 10.0
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 100
_SLOW, _RECOVERED = 1.2, 1.1
_COMPARISONS_IN_A_ROW = 2
_RANKS_NAMED = 8


class _Sample:
    """The timing of one step. On a GPU it uses CUDA events, and never waits for them."""

    def __init__(self, on_gpu: bool, batch_seconds: float) -> None:
        self._on_gpu = on_gpu
        self._batch_seconds = batch_seconds
        self._began: torch.cuda.Event | float = 0.0
        self._spans: list[tuple] = []

    def mark(self, ends: bool, *_: object) -> None:
        """Record a block's start or end. Under activation checkpointing a pass may never end."""
        now: torch.cuda.Event | float = time.perf_counter()
        if self._on_gpu:
            now = torch.cuda.Event(enable_timing=True)
            now.record()
        if ends:
            self._spans.append((self._began, now))
        self._began = now

    def seconds(self) -> float | None:
        """The total time, or None while the device is still working."""
        if not self._spans or (self._on_gpu and not all(end.query() for _, end in self._spans)):
            return None
        spans = (a.elapsed_time(b) / 1000 if self._on_gpu else b - a for a, b in self._spans)
        return self._batch_seconds + sum(spans)


class Stragglers(Callback):
    """Times this rank's work in its hooks. A background thread calls `compare`."""

    def __init__(self) -> None:
        self._warnings: deque[str] = deque()
        self._hooks = ExitStack()
        self._unread: _Sample | None = None
        self._seconds: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._compared_at = time.monotonic()
        self._slow_in_a_row = torch.zeros((), dtype=torch.int64)

    def on_start(self, trainer: Trainer) -> None:
        self._stage, self._idle_since = trainer.model.mesh.pipe.rank, time.monotonic()

    def before_step(self, trainer: Trainer, batch: StepBatch) -> None:
        """Hook the blocks. Those that XLA traces, or a CUDA graph replays, cannot be timed."""
        model, batch_seconds = trainer.model, trainer.step_began - self._idle_since
        if self._unread and (seconds := self._unread.seconds()) is not None:
            self._seconds.append(seconds)
            self._unread = None
        has_peers = model.mesh.pipe.size < model.mesh.world.size
        is_eager = model.device.type in ("cpu", "cuda") and not model.config.parallel.cuda_graphs
        if has_peers and is_eager and trainer.step % STEPS_BETWEEN_SAMPLES == 0:
            self._unread = sample = _Sample(model.device.type == "cuda", batch_seconds)
            begin, end = partial(sample.mark, False), partial(sample.mark, True)
            # Inside ZeRO's hooks, which wait for the other ranks.
            for block in model.module.blocks:
                self._hooks.enter_context(block.register_forward_pre_hook(begin))
                self._hooks.enter_context(block.register_forward_hook(end, prepend=True))

    def after_step(self, trainer: Trainer) -> None:
        self._hooks.close()
        while self._warnings:
            trainer.reporter.print(self._warnings.popleft())

    def between_steps(self, trainer: Trainer) -> None:
        self._idle_since = time.monotonic()

    def is_due(self) -> bool:
        has_waited = time.monotonic() - self._compared_at >= SECONDS_BETWEEN_COMPARISONS
        return has_waited and len(self._seconds) >= _FEWEST_SAMPLES

    def compare(self, ranks: Axis) -> None:
        """All-gather the ranks' median times, and queue a warning about slow ranks."""
        self._compared_at = time.monotonic()
        own = [self._seconds.popleft() for _ in range(len(self._seconds))]
        row = torch.tensor([[statistics.median(own) if own else math.nan, self._stage]])
        ratios = over_peers(*ranks.all_gather(row).T)
        was_reported = self._slow_in_a_row >= _COMPARISONS_IN_A_ROW
        is_slow = ratios > torch.where(was_reported, _RECOVERED, _SLOW)
        self._slow_in_a_row = (self._slow_in_a_row + 1) * is_slow
        if slow := (self._slow_in_a_row == _COMPARISONS_IN_A_ROW).nonzero().flatten().tolist():
            hosts = ranks.all_gather_object(socket.gethostname())
            names = [f"rank {r} on {hosts[r]} ({ratios[r]:.1f}x)" for r in slow[:_RANKS_NAMED]]
            more = f" and {len(slow) - len(names)} more" * (len(slow) > len(names))
            self._warnings.append(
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
