"""The callback that records profiler traces and memory snapshots over a range of steps."""

import json
from pathlib import Path
from typing import Any

import torch

from megatron.config import ReportingConfig
from megatron.engines import ShardedModel
from megatron.engines.batch import StepBatch
from megatron.errors import UserError
from megatron.runtime import heartbeat
from megatron.training.trainer import Callback, Trainer


class Profiler(Callback):
    """Profiles `steps`. `deepy bench`, which has no trainer, calls `before` and `after`."""

    def __init__(self, config: ReportingConfig, model: ShardedModel) -> None:
        self._config = config
        self._rank = model.mesh.world.rank
        first, last = max(config.profile_step_start, 1), config.profile_step_stop
        self.steps = range(first, max(first, last) + 1) if config.profile else range(0)
        self._trace: torch.profiler.profile | None = None
        self._records_memory = config.memory_profiling
        if self._records_memory:
            if model.device.type != "cuda":
                raise UserError("memory_profiling records CUDA allocations; on CPU use profile")
            torch.cuda.memory._record_memory_history(max_entries=100_000)

    def before_step(self, trainer: Trainer, batch: StepBatch) -> None:
        self.before(trainer.step)

    def after_step(self, trainer: Trainer) -> None:
        self.after(trainer.step)

    def before(self, step: int) -> None:
        if step in self.steps[:1]:
            self._trace = torch.profiler.profile(record_shapes=True, profile_memory=True)
            self._trace.start()

    def after(self, step: int) -> None:
        if step == self._config.profile_step_stop:
            self.close()

    @heartbeat.phase("preparing")
    def close(self) -> None:
        """Write the files, also after an error, so that an out-of-memory run leaves a snapshot."""
        config = self._config
        if self._trace:
            self._trace.stop()
            folder = _created(config.tensorboard_dir or config.log_dir)
            self._trace.export_chrome_trace(str(folder / f"rank{self._rank}.pt.trace.json"))
            operators = json.dumps(_operators(self._trace), indent=1)
            (folder / f"rank{self._rank}.operators.json").write_text(operators)
        if self._records_memory:
            suffix = f"_rank{self._rank}" if self._rank else ""
            folder = _created(config.memory_profiling_path or config.log_dir)
            torch.cuda.memory._dump_snapshot(str(folder / f"mem_snapshot{suffix}.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)
        self._trace, self._records_memory = None, False


def _operators(trace: torch.profiler.profile) -> list[dict[str, Any]]:
    """Each operator at each set of shapes, the costliest first. Times leave out what it calls."""
    rows = [
        {
            "name": event.key,
            "shapes": event.input_shapes,
            "calls": event.count,
            "device_microseconds": event.self_device_time_total,
            "host_microseconds": event.self_cpu_time_total,
        }
        for event in trace.key_averages(group_by_input_shape=True)
    ]
    return sorted(rows, key=lambda row: (-row["device_microseconds"], -row["host_microseconds"]))


def _created(folder: str | None) -> Path:
    path = Path(folder or ".")
    path.mkdir(parents=True, exist_ok=True)
    return path
