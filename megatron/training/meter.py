"""Counting and timing the steps. Their results stay on the device until something needs them."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from megatron.backends import readable
from megatron.checkpoint import Counters
from megatron.engines import ShardedModel, StepResult
from megatron.model import flops_per_token
from megatron.optim import learning_rate
from megatron.training.callbacks import guards
from megatron.training.logging.records import Interval
from megatron.training.logging.reporting import Reporter
from megatron.training.logging.router_statistics import expert_metrics, reset_tallies
from megatron.training.run import Run

_MOST_UNREAD_STEPS = 50
_RECOMPUTATION_FACTOR = 4 / 3


class Meter:
    def __init__(self, run: Run, model: ShardedModel, reporter: Reporter) -> None:
        self._run = run
        self._model = model
        self._reporter = reporter
        self._counters = run.start.counters
        self._unread: list[tuple[StepResult, float]] = []
        self._begin_interval()

    def add(self, result: StepResult, length: float, measured: Mapping[str, float]) -> None:
        """Count a step of samples of that mean `length`, and log the interval if it ends here."""
        self._unread.append((result, length))
        if (self._counters.step + len(self._unread)) % self._run.config.reporting.log_interval == 0:
            self._log_interval(self.counters(), result, round(length), measured)
        elif len(self._unread) >= _MOST_UNREAD_STEPS:
            self.counters()
        reset_tallies(self._model)

    @property
    def last_read(self) -> Counters:
        """Without waiting for the device, so some steps behind."""
        return self._counters

    def counters(self) -> Counters:
        """Wait for the device, and bring the counters up to date. May raise `BadSteps`."""
        unread, self._unread = self._unread, []
        if unread:
            scalars = [readable(value).double() for result, _ in unread for value in result]
            rows = torch.stack(scalars).view(len(unread), -1).tolist()
            for row, (_, length) in zip(rows, unread, strict=True):
                self._count(length, *row)
        return self._counters

    @contextmanager
    def paused(self) -> Iterator[Counters]:
        """Keep what is not training out of the step time."""
        counters = self.counters()
        began = time.perf_counter()
        yield counters
        self._began += time.perf_counter() - began

    def _count(
        self,
        length: float,
        loss: float,
        grad_norm: float,
        skipped: float,
        scale: float,
        updates: float,
    ) -> None:
        before = self._counters
        size = self._run.stage_at(before.step + 1).batch_size
        self._counters = counters = Counters(
            step=before.step + 1,
            samples=before.samples + size,
            tokens=before.tokens + round(size * length),
            updates=int(updates),
            unlogged_loss=before.unlogged_loss + (0 if skipped else loss),
            unlogged_steps=before.unlogged_steps + (not skipped),
            unlogged_skips=before.unlogged_skips + bool(skipped),
            unlogged_nans=before.unlogged_nans + (not math.isfinite(loss)),
            **guards.judge(self._run, before, loss, bool(skipped)),
        )
        self._steps += 1
        self._samples += size
        self._tokens += counters.tokens - before.tokens
        values = {
            "train/lm_loss": loss,
            "train/learning_rate": self._rate(),
            "train/grad_norm": grad_norm,
            "train/loss_scale": scale if self._scales_loss else None,
        }
        self._reporter.values(counters.step, values)
        if skipped:
            self._reporter.event(counters.step, "skipped", f"loss {loss}, grad norm {grad_norm}")
        guards.report_divergence(self._run, before, counters, self._reporter)
        guards.check(counters, self._run.config.guards)

    def _log_interval(
        self, counters: Counters, last: StepResult, length: int, measured: Mapping[str, float]
    ) -> None:
        seconds = time.perf_counter() - self._began
        run, model = self._run, self._model
        config, peak = run.config, model.peak_tflops
        flops = flops_per_token(config, run.vocab_size, length) * self._tokens
        model_rate = flops / seconds / run.layout.world_size
        rate = model_rate * (_RECOMPUTATION_FACTOR if config.parallel.checkpoint_activations else 1)
        applied = counters.unlogged_steps
        interval = Interval(
            step=counters.step,
            loss=counters.unlogged_loss / applied if applied else math.nan,
            lr=self._rate(),
            grad_norm=float(readable(last.grad_norm)),
            tokens=counters.tokens,
            step_seconds=seconds / self._steps,
            samples_per_second=self._samples / seconds,
            tokens_per_second=self._tokens / seconds,
            seq_length=length,
            flops_per_device=rate,
            mfu=model_rate / (peak * 1e12) if peak else None,
            hfu=rate / (peak * 1e12) if peak else None,
            peak_memory=model.peak_memory(),
            loss_scale=float(readable(last.loss_scale)) if self._scales_loss else None,
            skipped_steps=counters.unlogged_skips,
            nan_steps=counters.unlogged_nans,
            measured=measured,
            **expert_metrics(model),
        )
        self._begin_interval()
        logged = {name for name in Counters.model_fields if name.startswith("unlogged_")}
        self._counters = Counters(**{name: value for name, value in counters if name not in logged})
        self._reporter.interval(interval)

    def _begin_interval(self) -> None:
        self._began = time.perf_counter()
        self._steps = self._samples = self._tokens = 0

    def _rate(self) -> float:
        return float(learning_rate(self._run.start.schedule, torch.tensor(self._counters.updates)))

    @property
    def _scales_loss(self) -> bool:
        return self._run.config.precision.compute == "fp16"
