"""Parameters that a run adds to the model that it starts from."""

from collections.abc import Iterator

from torch import Tensor

from megatron.checkpoint.base import Tensors
from megatron.config import Config
from megatron.model.init import initial_values
from megatron.mpu import Box, ParamSpec

_VALUES_IN_A_BLOCK = 2**26


def is_head(name: str) -> bool:
    """Whether the parameter comes after the final norm."""
    return name.startswith("head.") and not name.startswith("head.norm.")


def row_blocks(rows: int, width: int) -> Iterator[Box]:
    """The boxes in which to read a large matrix with little memory."""
    step = max(_VALUES_IN_A_BLOCK // width, 1)
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows)), slice(0, width)


class WithNewParameters:
    """Stored tensors plus `new` parameters, which read as their initial values."""

    def __init__(self, stored: Tensors, new: dict[str, ParamSpec], config: Config) -> None:
        self._stored, self._new, self._config = stored, new, config
        self.shapes = {**stored.shapes, **{name: each.shape for name, each in new.items()}}

    def read(self, name: str, box: Box) -> Tensor:
        if name not in self._new:
            return self._stored.read(name, box)
        model, seed = self._config.model, self._config.training.seed
        return initial_values(model, seed, name, self._new[name], box)
