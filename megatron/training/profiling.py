"""Profiler traces and memory snapshots over a range of steps."""

from pathlib import Path

import torch

from megatron.config import ReportingConfig
from megatron.engines import ShardedModel
from megatron.errors import UserError


class Profiler:
    def __init__(self, config: ReportingConfig, model: ShardedModel) -> None:
        self._config = config
        self._rank = model.mesh.world.rank
        self._trace: torch.profiler.profile | None = None
        self._records_memory = config.memory_profiling
        if self._records_memory:
            if model.device.type != "cuda":
                raise UserError("memory_profiling records CUDA allocations; on CPU use profile")
            torch.cuda.memory._record_memory_history(max_entries=100_000)

    def before(self, step: int) -> None:
        if self._config.profile and step == max(self._config.profile_step_start, 1):
            self._trace = torch.profiler.profile(record_shapes=True, profile_memory=True)
            self._trace.start()

    def after(self, step: int) -> None:
        if step == self._config.profile_step_stop:
            self.close()

    def close(self) -> None:
        """Also runs when training fails, so that running out of memory leaves its snapshot."""
        config = self._config
        if self._trace:
            self._trace.stop()
            folder = _created(config.tensorboard_dir or config.log_dir)
            self._trace.export_chrome_trace(str(folder / f"rank{self._rank}.pt.trace.json"))
        if self._records_memory:
            suffix = f"_rank{self._rank}" if self._rank else ""
            folder = _created(config.memory_profiling_path or config.log_dir)
            torch.cuda.memory._dump_snapshot(str(folder / f"mem_snapshot{suffix}.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)
        self._trace, self._records_memory = None, False


def _created(folder: str | None) -> Path:
    path = Path(folder or ".")
    path.mkdir(parents=True, exist_ok=True)
    return path
