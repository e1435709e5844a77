"""TensorBoard, Weights & Biases and Comet. Each runs only when the config asks for it."""

import os
from collections.abc import Callable, Iterator
from typing import Protocol

from megatron.config import Config, ReportingConfig
from megatron.errors import UserError, import_optional


class Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


def check_trackers(config: ReportingConfig) -> None:
    """Their libraries are optional."""
    if config.use_wandb:
        import_optional("wandb", "use_wandb", "wandb")
    if config.use_comet:
        import_optional("comet_ml", "use_comet", "comet")


def open_trackers(
    whole: Config, run_id: str, first_step: int | None, rank: int
) -> Iterator[Tracker]:
    config = whole.reporting
    kinds: dict[str, Callable[[Config, str, int | None], Tracker]] = {"use_wandb": _Wandb}
    if rank == 0:
        kinds |= {"tensorboard_dir": _TensorBoard, "use_comet": _Comet}
    elif not config.wandb_init_all_ranks:
        return
    check_trackers(config)
    for key, kind in kinds.items():
        try:
            if getattr(config, key):
                yield kind(whole, f"{run_id}-{rank}" if rank else run_id, first_step)
        except Exception as error:  # each library has errors of its own
            raise UserError(f"{key}: the logger did not start: {error}") from None


class _TensorBoard:
    def __init__(self, whole: Config, run_id: str, first_step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what an earlier attempt logged past the checkpoint.
        self._writer = SummaryWriter(whole.reporting.tensorboard_dir, purge_step=first_step)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, whole: Config, run_id: str, first_step: int | None) -> None:
        import wandb

        config = whole.reporting
        if config.wandb_host:
            os.environ["WANDB_BASE_URL"] = config.wandb_host
        self._run = wandb.init(
            project=config.wandb_project,
            entity=config.wandb_team,
            group=config.wandb_group,
            name=config.wandb_run_name,
            id=run_id,
            resume="allow",
            dir=config.log_dir,
            config=whole.resolved(),
            allow_val_change=True,
        )
        # W&B's own step drops what it has seen, and a resume goes back to the checkpoint.
        self._run.define_metric("*", step_metric="iteration")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"iteration": step, **values})

    def close(self) -> None:
        self._run.finish()


class _Comet:
    def __init__(self, whole: Config, run_id: str, first_step: int | None) -> None:
        import comet_ml

        config = whole.reporting
        self._experiment = comet_ml.start(
            workspace=config.comet_workspace,
            project_name=config.comet_project,
            experiment_key=run_id,
            experiment_config=comet_ml.ExperimentConfig(
                name=config.comet_experiment_name, tags=config.comet_tags or None
            ),
        )
        self._experiment.log_parameters(whole.resolved())
        self._experiment.log_others(config.comet_others)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._experiment.log_metrics(values, step=step)

    def close(self) -> None:
        self._experiment.end()
