"""Tasks on whole texts. Each defines an output layer, a loss and the fields of its examples."""

import pkgutil

from megatron.config.task import SequenceObjective, TaskConfig
from megatron.tasks.base import Record, SequenceTask

__all__ = ["Record", "SequenceTask", "task_of"]


def task_of(config: TaskConfig) -> SequenceTask:
    """Build the `SequenceTask` of an objective that reads examples."""
    assert isinstance(config.objective, SequenceObjective)
    named = config.objective.sequence_task
    return (pkgutil.resolve_name(named) if isinstance(named, str) else named)(config)
