"""`ParamSpec`, the one declaration of a parameter, and `Shard`, a rank's part of it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from megatron.config.optim.groups import ParameterRole
from megatron.errors import UserError
from megatron.mpu.mesh import ALONE, Axis

Box = tuple[slice, ...]
"""A block of a tensor: a start and a stop along every dimension."""
Init = str | float | Callable[[Tensor], Tensor | None]
Role = Literal[ParameterRole, "state"]
"""`state` is not a parameter: an fp32 buffer that is saved, and gets no gradient."""


@dataclass(frozen=True)
class Piece:
    """A range of a global tensor's indices along its split dimension."""

    indices: range
    copies: Axis = ALONE
    """The tensor ranks that hold this same range."""
    partial: bool = False
    """Each copy computes a part of the gradient, so the gradients are all-reduced."""


@dataclass(frozen=True)
class Region:
    """A block of a rank's tensor, and where it lies in the global one."""

    local: Box
    box: Box
    piece: Piece


@dataclass(frozen=True)
class ParamSpec:
    """A parameter's global shape, initial values, sharding, and treatment by the optimizer.

    Make one with `split` or `replicated`, which take the other fields as keywords. A rank's tensor
    is its `pieces` of the global tensor, concatenated along `dim`.
    """

    shape: tuple[int, ...]
    init: Init
    """A constant, a function, or a scheme. All give the same values on every layout.

    A function fills the whole fp32 tensor, as `nn.init.normal_` does, or returns its values. deepy
    seeds PyTorch's generator for it. A scheme is `input` (the config's `init_method`), `output`
    (its `output_layer_init_method`), any value of those keys, `fan_in_uniform`, `zeros` or `ones`.
    """
    pieces: tuple[Piece, ...]
    dim: int = 0
    role: Role = "other"
    """Which optimizer updates it: Muon takes `matrix`. `state` is a saved buffer with no gradient.

    Update such a buffer in the module's `update_state(skipped)`, which runs after each step, from
    values all-reduced over `mesh.replicas.all`. Activation checkpointing runs `forward` twice.
    """
    decays: bool | None = None
    """Whether weight decay applies. The default: above one dimension, norms and biases aside."""
    lr_scale: float = 1.0
    """The factor on the schedule's learning rate."""
    weight_decay: float | None = None
    """The parameter's own decay, in place of `decays` and the config's `weight_decay`."""
    stages: Axis = ALONE
    """The pipeline stages that each hold the parameter, and all-reduce its gradient."""
    tied_to: str | None = None
    """The global name, where it is not the parameter's own path."""
    is_expert: bool = False
    """Only the mesh's `expert_replicas` hold these same pieces."""
    matrices: int = 1
    """The tensor is this many matrices, one below the other. No piece spans two of them."""

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise UserError(f"unknown role {self.role}. Choose from {', '.join(get_args(Role))}.")
        if self.role == "matrix" and len(self.shape) != 2:
            raise UserError(f"the role matrix needs two dimensions, not the shape {self.shape}")
        if not 0 <= self.lr_scale < math.inf:
            raise UserError(f"lr_scale is {self.lr_scale}, which is not a number of at least 0")

    @classmethod
    def split(
        cls, shape: tuple[int, ...], init: Init, axis: Axis, dim: int = 0, **options: Any
    ) -> "ParamSpec":
        """Each rank of `axis` holds its `axis.share` of dimension `dim`."""
        return cls(shape, init, (Piece(axis.share(shape[dim])),), dim % len(shape), **options)

    @classmethod
    def replicated(
        cls, shape: tuple[int, ...], init: Init, axis: Axis, partial: bool = False, **options: Any
    ) -> "ParamSpec":
        """Each rank of `axis` holds the whole tensor. A scalar gets the shape (1,).

        With `partial`, the ranks' gradients are all-reduced once a step. Pass True between a
        column-parallel and a row-parallel layer, where a rank sees only its own channels.
        Elsewhere pass `parallel.sequence`, under which a rank sees only its own tokens.
        """
        shape = shape or (1,)
        return cls(shape, init, (Piece(range(shape[0]), axis, partial),), **options)

    @property
    def has_decay(self) -> bool:
        by_default = len(self.shape) > 1 and self.role not in ("norm", "bias")
        return by_default if self.decays is None else self.decays

    def decay_with(self, weight_decay: float) -> float:
        """The parameter's decay, where the config has this `weight_decay`."""
        return weight_decay * self.has_decay if self.weight_decay is None else self.weight_decay

    @property
    def local_shape(self) -> tuple[int, ...]:
        length = sum(len(piece.indices) for piece in self.pieces)
        return (*self.shape[: self.dim], length, *self.shape[self.dim + 1 :])

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return (self.shape[0] // self.matrices, *self.shape[1:])

    def locate(self, box: Box) -> tuple[int, Box]:
        """The matrix that holds a region's `box`, and the box within that matrix."""
        index, start = divmod(box[0].start, self.matrix_shape[0])
        return index, (slice(start, start + box[0].stop - box[0].start), *box[1:])

    def regions(self, rows: range) -> Iterator[Region]:
        """Map `rows` of the rank's tensor, such as its ZeRO shard, to the global tensor."""
        position = 0
        for piece in self.pieces:
            held = [range(length) for length in self.shape]
            held[self.dim] = range(position, position + len(piece.indices))
            held[0] = range(max(held[0].start, rows.start), min(held[0].stop, rows.stop))
            if all(held):
                yield Region(
                    local=_moved(held, 0, -rows.start),
                    box=_moved(held, self.dim, piece.indices.start - position),
                    piece=piece,
                )
            position += len(piece.indices)


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def overlap(first: Box, second: Box) -> Box | None:
    sides = zip(first, second, strict=True)
    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides)
    return common if all(length > 0 for length in box_shape(common)) else None


def within(box: Box, outer: Box) -> Box:
    """`box` as an index into a tensor that holds just `outer`."""
    sides = zip(box, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in sides)


def _moved(ranges: list[range], dim: int, distance: int) -> Box:
    shifts = [distance * (index == dim) for index in range(len(ranges))]
    return tuple(slice(r.start + by, r.stop + by) for r, by in zip(ranges, shifts, strict=True))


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
