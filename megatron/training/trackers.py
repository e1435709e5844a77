"""TensorBoard, Weights & Biases and Comet. Each runs only when the config asks for it."""

import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Protocol

from megatron.config import ReportingConfig
from megatron.errors import UserError, import_optional
from megatron.training.run import Run


class Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


def import_trackers(config: ReportingConfig) -> dict[str, ModuleType]:
    """The libraries that the config asks for, by key."""
    libraries = {
        "tensorboard_dir": ("torch.utils.tensorboard", "tensorboard"),
        "use_wandb": ("wandb", "wandb"),
        "use_comet": ("comet_ml", "comet"),
    }
    return {
        key: import_optional(module, key, extra)
        for key, (module, extra) in libraries.items()
        if getattr(config, key)
    }


def open_trackers(run: Run, run_id: str, rank: int) -> Iterator[Tracker]:
    config = run.config.reporting
    if rank and not (config.use_wandb and config.wandb_init_all_ranks):
        return
    kinds: dict[str, Callable[..., Tracker]] = {
        "tensorboard_dir": _TensorBoard,
        "use_wandb": _Wandb,
        "use_comet": _Comet,
    }
    for key, library in import_trackers(config).items():
        if rank == 0 or key == "use_wandb":
            try:
                yield kinds[key](library, run, f"{run_id}-{rank}" if rank else run_id)
            except Exception as error:  # each library has errors of its own
                raise UserError(f"{key}: the logger did not start: {error}") from None


class _TensorBoard:
    def __init__(self, library: ModuleType, run: Run, run_id: str) -> None:
        # `purge_step` hides what an earlier attempt logged past the checkpoint.
        self._writer = library.SummaryWriter(
            run.config.reporting.tensorboard_dir, purge_step=run.start.counters.step + 1
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, library: ModuleType, run: Run, run_id: str) -> None:
        config = run.config.reporting
        if config.wandb_host:
            os.environ["WANDB_BASE_URL"] = config.wandb_host
        self._run = library.init(
            project=config.wandb_project,
            entity=config.wandb_team,
            group=config.wandb_group,
            name=config.wandb_run_name,
            id=run_id,
            resume="allow",
            dir=config.log_dir,
            config=run.config.resolved(),
            allow_val_change=True,
        )
        # W&B's own step drops what it has seen, and a resume goes back to the checkpoint.
        self._run.define_metric("*", step_metric="iteration")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"iteration": step, **values})

    def close(self) -> None:
        self._run.finish()


class _Comet:
    def __init__(self, library: ModuleType, run: Run, run_id: str) -> None:
        config = run.config.reporting
        self._experiment = library.start(
            workspace=config.comet_workspace,
            project_name=config.comet_project,
            experiment_key=run_id,
            experiment_config=library.ExperimentConfig(
                name=config.comet_experiment_name, tags=config.comet_tags or None
            ),
        )
        self._experiment.log_parameters(run.config.resolved())
        self._experiment.log_others(config.comet_others)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._experiment.log_metrics(values, step=step)

    def close(self) -> None:
        self._experiment.end()
