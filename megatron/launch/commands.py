"""The built-in scripts: what the launcher checks for each, and what a rank then runs."""

import io
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from megatron.backends import select_backend
from megatron.config import Settings
from megatron.config.command_line import parse_settings
from megatron.engines.sharded_model import compiles
from megatron.inference.evaluation import check_evaluation, evaluate
from megatron.inference.generation import generate, plan_generation
from megatron.inference.tasks import Tasks
from megatron.launch.worker import as_rank
from megatron.optim import check_optimizer
from megatron.training.benchmark import benchmark, plan_benchmark
from megatron.training.loop import train
from megatron.training.run import plan_run
from megatron.training.trackers import check_trackers, open_trackers


@dataclass(frozen=True)
class Command:
    check: Callable[[Settings, int], object]
    """Raises `UserError` for whatever would fail on that many ranks."""
    run: Callable[[Settings], object]

    def main(
        self,
        input_args: Sequence[str] | None = None,
        overwrite_values: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes what the locale may lack
            sys.stdout.reconfigure(errors="replace")
        with as_rank():
            self.run(parse_settings(input_args).updated(overwrite_values or {}, "the script"))


def _check_training(settings: Settings, world_size: int) -> None:
    config = plan_run(settings, world_size).config
    backend = select_backend(config.parallel.device)
    compiles(config, backend.name)
    check_trackers(config.reporting)
    if "." not in config.optim.optimizer_name:  # another library's may run on a GPU only
        check_optimizer(config.optim, torch.device("cpu"), split=False)
    if config.inference.eval_tasks:
        Tasks(config.inference)


def _evaluate(settings: Settings) -> None:
    stored, metrics = evaluate(settings)
    progress = stored.checkpoint.progress
    for tracker in open_trackers(stored.config, uuid.uuid4().hex, None, 0) if metrics else ():
        with closing(tracker):
            tracker.log(progress.counters.step if progress else 0, metrics or {})


COMMANDS = {
    "train": Command(_check_training, train),
    "generate": Command(lambda settings, _: plan_generation(settings), generate),
    "eval": Command(lambda settings, _: check_evaluation(settings), _evaluate),
    "bench": Command(plan_benchmark, benchmark),
}
