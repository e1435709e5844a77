"""Step counters and timing. A step's results stay on the device until something needs them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from megatron.backends import readable
from megatron.checkpoint import Counters
from megatron.engines import ShardedModel, StepResult
from megatron.model import flops_per_token
from megatron.model.ffn.moe import MoE
from megatron.optim import learning_rate
from megatron.training.logging.records import Interval
from megatron.training.logging.reporting import Reporter
from megatron.training.logging.time_left import Pause, TimeLeft
from megatron.training.run import Run

_MOST_UNREAD_STEPS = 50
_CHECKPOINTING_FACTOR = 4 / 3


class Meter:
    """Counts the steps, and logs each interval. `on_loss` gets each step, loss and skip flag."""

    def __init__(
        self,
        run: Run,
        model: ShardedModel,
        reporter: Reporter,
        on_loss: Callable[[int, float, bool], None],
    ) -> None:
        self._run, self._model, self._reporter, self._on_loss = run, model, reporter, on_loss
        self._scales_loss = run.config.precision.compute == "fp16"
        self.last_read = run.start.counters
        """The counters without waiting for the device, so some steps behind."""
        self.measured: dict[str, float] | None = None
        """More values for this step's line of the log. None unless that is still to be written."""
        self._unread: list[tuple[StepResult, float]] = []
        self._began, self._first = time.perf_counter(), self.last_read
        self._time_left = TimeLeft(run, model.compiled or model.device.type == "xla")
        self._warm_up: tuple[Counters, float] | None = None
        """The counters and the interval's time after this job's first step, which compiles."""

    def add(self, result: StepResult, length: float) -> None:
        """Count a step whose samples have that mean `length`."""
        self.last_result, self._last_length = result, length
        self._unread.append((result, length))
        if self._warm_up is None:
            self._warm_up = self._advanced(length), time.perf_counter() - self._began

    def end_step(self) -> None:
        if self.measured is not None or len(self._unread) >= _MOST_UNREAD_STEPS:
            self.counters()
        if self.measured is not None:
            self._log_interval(self.measured)
        self.measured = None
        for layer in _moe_layers(self._model).values():
            layer.statistics = None

    def counters(self) -> Counters:
        """Wait for the device, and bring the counters up to date."""
        unread, self._unread = self._unread, []
        if unread:
            scalars = [readable(value).double() for result, _ in unread for value in result[:5]]
            rows = torch.stack(scalars).view(len(unread), -1).tolist()
            for row, (_, length) in zip(rows, unread, strict=True):
                self._count(length, row)
        return self.last_read

    @contextmanager
    def paused(self, kind: Pause | None = None) -> Iterator[Counters]:
        """Leave the block's duration out of the step time. A `kind` counts towards time left."""
        counters = self.counters()
        paused_at = time.perf_counter()
        elapsed = paused_at - self._began
        yield counters
        self._began = time.perf_counter() - elapsed
        if kind:
            self._time_left.add_pause(kind, time.perf_counter() - paused_at)

    def _advanced(self, length: float) -> Counters:
        """The counters, with the step, samples and tokens of one more step."""
        before = self.last_read
        size = self._run.stage_at(before.step + 1).batch_size
        samples, tokens = before.samples + size, before.tokens + round(size * length)
        return before.model_copy(
            update={"step": before.step + 1, "samples": samples, "tokens": tokens}
        )

    def _count(self, length: float, row: list[float]) -> None:
        loss, grad_norm, skipped, scale, updates = row
        before = self.last_read
        step = before.step + 1
        changes = {
            "updates": int(updates),
            "unlogged_loss": before.unlogged_loss + (0 if skipped else loss),
            "unlogged_steps": before.unlogged_steps + (not skipped),
            "unlogged_skips": before.unlogged_skips + bool(skipped),
            "unlogged_nans": before.unlogged_nans + (not math.isfinite(loss)),
        }
        self.last_read = self._advanced(length).model_copy(update=changes)
        values = {
            "train/lm_loss": loss,
            "train/learning_rate": self._rate(),
            "train/grad_norm": grad_norm,
            "train/loss_scale": scale if self._scales_loss else None,
        }
        self._reporter.values(step, values)
        if skipped:
            self._reporter.event(step, "skipped", f"loss {loss}, grad norm {grad_norm}")
        self._on_loss(step, loss, bool(skipped))

    def _log_interval(self, measured: dict[str, float]) -> None:
        counters, last = self.last_read, self.last_result
        length, tokens = round(self._last_length), counters.tokens - self._first.tokens
        seconds = time.perf_counter() - self._began
        run, model = self._run, self._model
        config, peak = run.config, model.peak_tflops
        flops = flops_per_token(config, run.vocab_size, length)
        model_rate = flops * tokens / seconds / run.layout.world_size
        rate = model_rate * (_CHECKPOINTING_FACTOR if config.parallel.checkpoint_activations else 1)
        applied = counters.unlogged_steps
        interval = Interval(
            step=counters.step,
            loss=counters.unlogged_loss / applied if applied else math.nan,
            lr=self._rate(),
            grad_norm=float(readable(last.grad_norm)),
            tokens=counters.tokens,
            step_seconds=seconds / (counters.step - self._first.step),
            samples_per_second=(counters.samples - self._first.samples) / seconds,
            tokens_per_second=tokens / seconds,
            seq_length=length,
            flops_per_token=flops,
            flops_per_device=rate,
            mfu=model_rate / (peak * 1e12) if peak else None,
            hfu=rate / (peak * 1e12) if peak else None,
            peak_memory=model.peak_memory(),
            loss_scale=float(readable(last.loss_scale)) if self._scales_loss else None,
            skipped_steps=counters.unlogged_skips,
            nan_steps=counters.unlogged_nans,
            measured=measured,
            **_router_statistics(model, measured),
        )
        timed_from, untimed = self._first, 0.0
        if self._warm_up and self._warm_up[0].step > timed_from.step:
            timed_from, untimed = self._warm_up
        self._time_left.add_steps(timed_from, counters, seconds - untimed)
        self._began, self._first = time.perf_counter(), self.last_read
        logged = {name for name in Counters.model_fields if name.startswith("unlogged_")}
        self.last_read = Counters(**{name: value for name, value in counters if name not in logged})
        self._reporter.interval(interval, self._time_left.seconds_after(counters.step))

    def _rate(self) -> float:
        return float(learning_rate(self._run.start.schedule, torch.tensor(self.last_read.updates)))


def _router_statistics(model: ShardedModel, measured: dict[str, float]) -> dict[str, float]:
    """All-reduce how evenly the last step's tokens went to the experts. Add layers to `measured`.

    All are ratios, so counts that tensor ranks or activation checkpointing repeat do no harm.
    """
    config = model.config.model
    if not config.is_moe:
        return {}
    experts = config.moe_num_experts
    table = torch.zeros(config.num_layers, experts + 3, device=model.device)
    for index, layer in _moe_layers(model).items():
        if layer.statistics is not None and index < config.num_layers:  # not the head's blocks
            table[index, : len(layer.statistics)] = layer.statistics
    layers = list(filter(config.has_experts, range(config.num_layers)))
    counts, losses, scored = model.mesh.world.sum_(table).cpu()[layers].split([experts, 2, 1], 1)
    loads = counts / counts.mean(1, keepdim=True)
    metrics = {"expert_load_max": float(loads.max()), "expert_load_min": float(loads.min())}
    if model.config.reporting.log_layers:
        names = (f"expert_load_max/block{index}" for index in layers)
        measured.update(zip(names, loads.amax(1).tolist(), strict=True))
    if scored.any():
        metrics["moe_aux_loss"], metrics["moe_z_loss"] = (losses / scored).mean(0).tolist()
    return metrics


def _moe_layers(model: ShardedModel) -> dict[int, MoE]:
    blocks = model.module.blocks
    return {block.index: block.mlp for block in blocks if isinstance(block.mlp, MoE)}
