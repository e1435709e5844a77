"""The classes that a plugin needs to define a training objective, selected by the `task` key."""

from megatron.config.registry import register
from megatron.config.task import ClassificationObjective, Objective, SequenceObjective
from megatron.model.head import Loss, TokenOutputs
from megatron.objectives.token_objective import TokenObjective
from megatron.tasks import Record, SequenceTask

__all__ = [
    "ClassificationObjective",
    "Loss",
    "Objective",
    "Record",
    "SequenceObjective",
    "SequenceTask",
    "TokenObjective",
    "TokenOutputs",
    "register",
]
