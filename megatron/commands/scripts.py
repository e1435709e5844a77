"""What `train.py` and `eval.py` do beyond the packages that they call."""

import uuid
from contextlib import closing

import torch

from megatron.config import InferenceConfig, OptimConfig, ReportingConfig, Settings, build_section
from megatron.config.root import lift_nested_aliases
from megatron.inference.evaluation import check_evaluation, evaluate
from megatron.inference.tasks import Tasks
from megatron.optim import check_optimizer
from megatron.training.logging.trackers import Trackers, check_trackers


def check_training(settings: Settings, _world_size: int) -> None:
    """What `plan_run` leaves until the model is built."""
    settings = lift_nested_aliases(settings)
    check_trackers(build_section(ReportingConfig, settings))
    optim, inference = (
        build_section(OptimConfig, settings),
        build_section(InferenceConfig, settings),
    )
    if "." not in optim.optimizer_name:  # another library's may run on a GPU only
        check_optimizer(optim, torch.device("cpu"), split=False)
    if inference.eval_tasks:
        Tasks(inference)


def check_tasks(settings: Settings, _world_size: int) -> None:
    check_evaluation(settings)


def evaluate_and_log(settings: Settings, overwrite: bool = False) -> None:
    stored, metrics = evaluate(settings, overwrite)
    progress = stored.checkpoint.progress
    if metrics:
        with closing(Trackers(stored.config, uuid.uuid4().hex, None)) as trackers:
            trackers.log(progress.counters.step if progress else 0, metrics)
