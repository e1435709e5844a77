"""All that the model, the step and the loop know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from megatron.config.task import TaskConfig
from megatron.mpu import Axis


class Record(NamedTuple):
    place: str
    """Its file, and its line or row."""
    values: dict[str, Any]


class SequenceTask(ABC):
    """An example has one text or several. Its outputs are [texts, width], in fp32."""

    compares_examples = False
    """An example's loss depends on the outputs of the whole global batch."""

    def __init__(self, config: TaskConfig) -> None:
        self.config = config

    @property
    @abstractmethod
    def text_keys(self) -> list[str]:
        """The fields that the model reads, each as a sequence of its own."""

    @property
    def target_keys(self) -> list[str]:
        """The fields that `infer` and `targets` read."""
        return []

    def infer(self, training: Sequence[Record], held_out: Sequence[Record]) -> dict[str, Any]:
        """The keys of the head. What the config leaves open is taken from `training` alone."""
        return self.config.head

    def targets(self, records: Sequence[Record]) -> np.ndarray:
        """A row for each. Raises `UserError` for a record that does not fit the head."""
        return np.empty((len(records), 0), np.float32)

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def output_layer(self, width: int, axis: Axis) -> nn.Module:
        """From the states of last tokens to outputs. All tensor ranks of `axis` run it alike."""

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor, own: Tensor | slice) -> Tensor:
        """One for each of the examples `outputs[own]`, which are those of `targets`."""

    def training_metrics(
        self, outputs: Tensor, targets: Tensor, own: Tensor | slice
    ) -> dict[str, Tensor]:
        """Return a value for each example, like `losses`, for each of the objective's `metrics`."""
        return {}

    @abstractmethod
    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Of a whole set: `loss`, and at least one more."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        """What the [texts, width] outputs of single texts mean, as JSON types."""
