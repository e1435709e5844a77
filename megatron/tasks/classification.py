"""`task: classification`: one label, several labels or numbers for a text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.mpu import Axis, ParamSpec, ShardedModule
from megatron.tasks.base import Record, SequenceTask
from megatron.tasks.labels import Labels, Vocabulary, as_list, name_of
from megatron.tasks.problems import PROBLEMS, Problem, problem_type_of

_NAMES_SHOWN = 12


class ScoreLayer(ShardedModule):
    """A linear layer with no bias, as in `transformers`' sequence classifiers."""

    weight: Tensor

    def __init__(self, outputs: int, width: int, axis: Axis) -> None:
        super().__init__()
        self.declare("weight", ParamSpec.replicated((outputs, width), "input", axis))

    def forward(self, states: Tensor) -> Tensor:
        return F.linear(states, self.weight.float())


class Classification(SequenceTask):
    """Classification or regression. The `Problem` that `problem_type` names has the maths."""

    @property
    def text_keys(self) -> list[str]:
        return [self.config.text_key]

    @property
    def target_keys(self) -> list[str]:
        return [self.config.label_key]

    def infer(self, training: Sequence[Record], held_out: Sequence[Record]) -> dict[str, Any]:
        labels = Labels(training, self.config.label_key)
        kind = self.config.problem_type or problem_type_of(labels, self.config.label_names)
        names = self.config.label_names or PROBLEMS[kind].names_in(labels)
        PROBLEMS[kind](names).check_trainable()
        if not self.config.label_names and any(isinstance(item, str) for item in labels.items):
            if kind != "regression":  # which refuses every name
                labels.refuse_typos()
            # Only the user can say which name a number stands for.
            find = Vocabulary(names).index
            others = Labels(held_out, self.config.label_key)
            others.map(lambda label: [find(name_of(item)) for item in as_list(label)])
        return self.config.head | {"problem_type": kind, "label_names": names}

    def targets(self, records: Sequence[Record]) -> np.ndarray:
        return self._problem.targets(Labels(records, self.config.label_key))

    @property
    def description(self) -> str:
        names = self._problem.names
        shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        return f"{self.config.problem_type}, {len(names):,} outputs: {shown}"

    def output_layer(self, width: int, axis: Axis) -> nn.Module:
        # `deepy plan` sizes a model without reading its labels.
        return ScoreLayer(max(len(self.config.label_names or ()), 1), width, axis)

    def losses(self, outputs: Tensor, targets: Tensor, own: Tensor | slice) -> Tensor:
        return self._problem.losses(outputs[own, 0], targets)

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        loss = self.losses(outputs, targets, slice(None)).double().mean()
        return {"loss": float(loss), **self._problem.metrics(outputs[:, 0], targets)}

    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        return self._problem.predictions(outputs)

    @property
    def _problem(self) -> Problem:
        assert self.config.problem_type and self.config.label_names
        return PROBLEMS[self.config.problem_type](self.config.label_names)
