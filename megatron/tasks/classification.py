"""`task: classification`: one label, several labels or numbers, with `transformers`' losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.task import ProblemType
from megatron.errors import UserError
from megatron.mpu import Axis, ParamSpec, ShardedModule
from megatron.tasks import Record, SequenceTask
from megatron.tasks.labels import (
    Labels,
    Vocabulary,
    as_list,
    flag_of,
    name_of,
    number_of,
    sorted_names,
)

_NAMES_SHOWN = 12


class Problem(ABC):
    """A kind of classification: its targets, loss and metrics. Outputs are [examples, names]."""

    min_names = 1

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def check_trainable(self) -> None:
        if len(self.names) < self.min_names:
            raise UserError(
                f"the labels are {self.names}, which leaves nothing to learn. Add examples of "
                "other labels, or check label_key, label_names and problem_type"
            )

    @staticmethod
    @abstractmethod
    def names_in(labels: Labels) -> list[str]: ...

    @abstractmethod
    def targets(self, labels: Labels) -> np.ndarray: ...

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]: ...

    @abstractmethod
    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]: ...

    def _named(self, row: list[float]) -> dict[str, float]:
        return dict(zip(self.names, row, strict=True))

    def _one_for_each(self, label: Any, read: Callable[[Any], float]) -> list[float]:
        if len(as_list(label)) != len(self.names):
            raise ValueError(f"where {len(self.names)} values belong. Correct it or label_names")
        return list(map(read, as_list(label)))


class SingleLabel(Problem):
    min_names = 2

    @staticmethod
    def names_in(labels: Labels) -> list[str]:
        return sorted_names(labels.map(name_of))

    def targets(self, labels: Labels) -> np.ndarray:
        return np.array(labels.map(Vocabulary(self.names).index), np.int64)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        chosen = outputs.argmax(1)
        hits = targets[chosen == targets]
        counts = (ids.bincount(minlength=len(self.names)) for ids in (hits, chosen, targets))
        return {"accuracy": len(hits) / len(targets), "f1": _mean_f1(*counts)}

    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        rows = zip(outputs.argmax(1).tolist(), outputs.softmax(1).tolist(), strict=True)
        return [{"label": self.names[best], "scores": self._named(row)} for best, row in rows]


class MultiLabel(Problem):
    @staticmethod
    def names_in(labels: Labels) -> list[str]:
        if labels.are_flags(labels.first_length):
            return _numbered(labels)
        return sorted_names(chain(*labels.map(lambda label: list(map(name_of, as_list(label))))))

    def targets(self, labels: Labels) -> np.ndarray:
        if labels.are_flags(len(self.names)):
            return np.array(labels.map(lambda label: self._one_for_each(label, flag_of)), bool)
        vocabulary = Vocabulary(self.names)

        def indices(label: Any) -> list[int]:
            found = list(map(vocabulary.index, as_list(label)))
            if len(set(found)) < len(found):
                raise ValueError("which lists a label twice. List each once, or use only 0 and 1")
            return found

        flags = np.zeros((len(labels.values), len(self.names)), bool)
        for row, found in zip(flags, labels.map(indices), strict=True):
            row[found] = True
        return flags

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        each = F.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="none")
        return each.mean(1)

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        chosen = outputs > 0
        counts = [flags.sum(0) for flags in (chosen & targets, chosen, targets)]
        return {
            "accuracy": float((chosen == targets).all(1).double().mean()),
            "f1": _mean_f1(*counts),
            "micro_f1": _mean_f1(*(count.sum(0, keepdim=True) for count in counts)),
        }

    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        rows = zip((outputs > 0).tolist(), outputs.sigmoid().tolist(), strict=True)
        return [
            {"labels": list(compress(self.names, chosen)), "scores": self._named(row)}
            for chosen, row in rows
        ]


class Regression(Problem):
    @staticmethod
    def names_in(labels: Labels) -> list[str]:
        return _numbered(labels)

    def targets(self, labels: Labels) -> np.ndarray:
        return np.array(labels.map(lambda label: self._one_for_each(label, number_of)), np.float32)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().mean(1)

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        errors = outputs.double() - targets
        return {"mae": float(errors.abs().mean()), "rmse": float(errors.square().mean().sqrt())}

    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        if len(self.names) == 1:
            return [{"value": value} for [value] in outputs.tolist()]
        return [{"values": self._named(row)} for row in outputs.tolist()]


PROBLEMS: dict[ProblemType, type[Problem]] = {
    "single_label_classification": SingleLabel,
    "multi_label_classification": MultiLabel,
    "regression": Regression,
}


def problem_type_of(labels: Labels, names: Sequence[str] | None) -> ProblemType:
    """Infer the problem type from values, not spellings: pandas writes the class 1 as 1.0."""
    if not names:
        labels.refuse_unclear_kind()
    is_list = isinstance(labels.values[0], list)
    if is_list and labels.are_flags(labels.first_length):
        return "multi_label_classification"
    kinds = set(map(type, labels.items))
    floats = [item for item in labels.items if isinstance(item, float)]
    if isinstance(next(iter(labels.items), None), (int, float)) and not all(
        map(float.is_integer, floats)
    ):
        return "regression"
    if is_list:
        lengths = {len(as_list(value)) for value in labels.values}
        if kinds and kinds <= {int, float} and len(lengths) == 1:
            raise UserError(
                "the labels are equally long lists of whole numbers, which may be values or the "
                "numbers of classes. Set problem_type to regression or multi_label_classification"
            )
        return "multi_label_classification"
    if floats and names and len(names) == 1:
        return "regression"
    if kinds == {float} and not (names or {*floats} <= {0, 1}):
        raise UserError(
            f"the labels are whole numbers with a point, such as {floats[0]}, which may be scores "
            "or classes. Set problem_type to regression or single_label_classification"
        )
    return "single_label_classification"


def _numbered(labels: Labels) -> list[str]:
    return [str(index) for index in range(labels.first_length)]


def _mean_f1(hits: Tensor, chosen: Tensor, wanted: Tensor) -> float:
    """Return the macro F1 from counts by label, over the labels that are predicted or occur."""
    both = chosen + wanted
    return float((2 * hits.double() / both.clamp(min=1)).sum() / both.count_nonzero().clamp(min=1))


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
