"""The three kinds of `classification`, with the losses that `transformers` gives them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from megatron.config.task import ProblemType
from megatron.errors import UserError
from megatron.tasks.labels import (
    Labels,
    Vocabulary,
    as_list,
    flag_of,
    name_of,
    number_of,
    sorted_names,
)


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
