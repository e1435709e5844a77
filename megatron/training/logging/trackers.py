"""TensorBoard, Weights & Biases and Comet. Each runs only when the config asks for it."""

import atexit
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Protocol

from megatron.config import Config, ReportingConfig
from megatron.config.parsing.secrets import without_assigned_values
from megatron.errors import import_optional
from megatron.training.logging.async_logger import AsyncLogger


@dataclass
class _Job:
    run_id: str
    first_step: int | None
    """The first step that this job logs, or None outside training."""
    is_resumed: bool
    has_failed: bool = False


class Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


def check_trackers(config: ReportingConfig) -> None:
    """Raise if a tracker that the config asks for is not installed."""
    if config.use_wandb:
        import_optional("wandb", "use_wandb", "wandb")
    if config.use_comet:
        import_optional("comet_ml", "use_comet", "comet")


class Trackers:
    """This rank's trackers, each on a thread of its own."""

    def __init__(
        self,
        root: Config,
        run_id: str,
        first_step: int | None,
        rank: int = 0,
        warn: Callable[[str], None] = print,
        is_resumed: bool = False,
    ) -> None:
        config = root.reporting
        kinds: dict[str, Callable[[Config, _Job], Tracker]] = {}
        if rank == 0 or config.wandb_init_all_ranks:
            check_trackers(config)
            kinds["use_wandb"] = _Wandb
        if rank == 0:
            kinds |= {"tensorboard_dir": _TensorBoard, "use_comet": _Comet}
        self._job = _Job(f"{run_id}-{rank}" if rank else run_id, first_step, is_resumed)
        self._argv = sys.argv
        if config.use_wandb or config.use_comet:  # both record it, and `--set` may hold a secret
            sys.argv = without_assigned_values(sys.argv)
        self._async_loggers = [
            AsyncLogger(key, partial(kind, root, self._job), warn)
            for key, kind in kinds.items()
            if getattr(config, key)
        ]

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        for async_logger in self._async_loggers if known else ():
            async_logger.send(methodcaller("log", step, known))

    def close(self, has_failed: bool = False) -> None:
        self._job.has_failed = has_failed
        has_ended = [async_logger.close() for async_logger in self._async_loggers]
        sys.argv = self._argv
        if not all(has_ended):
            atexit._clear()  # its library's exit hook would wait for it too, without end


class _TensorBoard:
    def __init__(self, root: Config, job: _Job) -> None:
        from torch.utils.tensorboard import SummaryWriter

        assert root.reporting.tensorboard_dir
        folder = Path(root.reporting.tensorboard_dir)
        if job.first_step is not None and not _claim_events_folder(folder, job):
            folder /= job.run_id  # TensorBoard shows each subfolder as a run
        # `purge_step` hides what an earlier attempt logged past the checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=job.first_step)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


def _claim_events_folder(folder: Path, job: _Job) -> bool:
    """Claim the folder unless it has another run's events. Earlier releases wrote no id."""
    owner = folder / "run_id"
    folder.mkdir(parents=True, exist_ok=True)
    has_moved_out = (folder / job.run_id).exists()
    if (job.is_resumed and not has_moved_out) or not any(folder.glob("*tfevents*")):
        with suppress(FileExistsError), owner.open("x") as file:
            file.write(job.run_id)
    return owner.exists() and owner.read_text(errors="replace") == job.run_id


class _Wandb:
    def __init__(self, root: Config, job: _Job) -> None:
        import wandb

        config = root.reporting
        if config.wandb_host:
            os.environ["WANDB_BASE_URL"] = config.wandb_host
        self._job = job
        self._run = wandb.init(
            project=config.wandb_project,
            entity=config.wandb_team,
            group=config.wandb_group,
            name=config.wandb_run_name,
            id=job.run_id,
            resume="allow",
            dir=config.log_dir,
            config=root.resolved(),
            allow_val_change=True,
        )
        # W&B's own step drops what it has seen, and a resume goes back to the checkpoint.
        self._run.define_metric("*", step_metric="iteration")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"iteration": step, **values})

    def close(self) -> None:
        self._run.finish(exit_code=int(self._job.has_failed))


class _Comet:
    def __init__(self, root: Config, job: _Job) -> None:
        import comet_ml

        config = root.reporting
        self._experiment = comet_ml.start(
            workspace=config.comet_workspace,
            project_name=config.comet_project,
            experiment_key=job.run_id,
            experiment_config=comet_ml.ExperimentConfig(
                name=config.comet_experiment_name, tags=config.comet_tags or None
            ),
        )
        self._experiment.log_parameters(root.resolved())
        self._experiment.log_others(config.comet_others)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._experiment.log_metrics(values, step=step)

    def close(self) -> None:
        self._experiment.end()
