"""The part of a parameter that one rank stores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from megatron.mpu.mesh import Axis
from megatron.mpu.sharding import Box, ParamSpec, Region


@dataclass(eq=False)
class Shard:
    """A rank's values of a declared tensor, and their place in the global tensor."""

    name: str
    spec: ParamSpec
    values: Tensor
    """A plain tensor over the parameter's own memory: the master weights, in training."""
    first_row: int
    """The row of the tensor rank's part at which this ZeRO shard starts."""
    data_copies: Axis
    """The data ranks that hold these same values."""

    @cached_property
    def regions(self) -> list[Region]:
        return list(self.spec.regions(range(self.first_row, self.first_row + len(self.values))))

    @cached_property
    def owned_regions(self) -> list[Region]:
        """The regions whose first copy is here. Over all ranks they tile the parameter."""
        if self.data_copies.rank or self.spec.stages.rank:
            return []
        return [region for region in self.regions if region.piece.copies.rank == 0]

    def fill(self, like_values: Tensor, read: Callable[[Box], Tensor]) -> Tensor:
        """Set the values or their optimizer state. `read` gives a block of the global tensor."""
        # On XLA, writing parts would compile a graph, and hold everything twice while it runs.
        on_xla, shape = like_values.device.type == "xla", like_values.shape
        filled = torch.zeros(shape, dtype=like_values.dtype) if on_xla else like_values
        for region in self.regions:
            filled[region.local] = read(region.box)
        return like_values.copy_(filled.to(like_values.device)) if on_xla else like_values

    def owned_parts(self, like_values: Tensor) -> list[Tensor]:
        """The owned regions of the values, their gradient or their optimizer state."""
        is_padded = self.first_row + len(self.values) > self.spec.local_shape[0]  # on XLA
        if len(self.owned_regions) == len(self.regions) and not is_padded:
            return [like_values] if self.regions else []
        return [like_values[region.local] for region in self.owned_regions]
