"""Where each of DeepSpeed's optimizer wrappers puts a parameter's moments and master weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from pydantic import BaseModel, PositiveInt

from megatron.checkpoint.neox.metadata import model_file
from megatron.checkpoint.neox.pickles import Entry, Pickles
from megatron.checkpoint.neox.weights import RPE_TABLE, StoredName, Weights
from megatron.errors import UserError

_ZERO_SUFFIX = "_optim_states.pt"
_ZERO_MASTERS = "single_partition_of_fp32_groups"
_FLAT_MASTERS = "fp32_groups_flat"
_UNFUSED_MASTERS = "fp32_groups"


class Part(NamedTuple):
    """One tensor that an optimizer steps: a parameter, or a data rank's slice of a flat group."""

    optimizer: Entry
    number: int
    master: Entry | None

    @property
    def state(self) -> Entry:
        return self.optimizer["state"][self.number]


class StateLocation(NamedTuple):
    """Where a parameter's values start: at `offset` in `parts` laid end to end."""

    parts: list[Part]
    part_size: int
    offset: int


Locations = Iterator[tuple[StoredName, StateLocation]]


class _Group(BaseModel):
    params: list[int]


class OptimizerLayout(ABC):
    """A wrapper's layout. `wrappers` has the first data rank's state for each model rank."""

    wrappers: list[Entry]

    def __init__(self, pickles: Pickles, weights: Weights) -> None:
        self._pickles = pickles
        self._weights = weights
        self._model_ranks = range(weights.stages * weights.tensor_size)

    @abstractmethod
    def optimizer_in(self, wrapper: Entry) -> Entry:
        """The `state_dict` of the PyTorch optimizer itself."""

    @abstractmethod
    def locations(self, rank: int) -> Locations:
        """The state locations of one tensor rank's parameters, stage by stage."""


def find_layout(pickles: Pickles, weights: Weights) -> OptimizerLayout | None:
    """The optimizer's layout, or None for a folder of weights alone."""
    if any(name.endswith(_ZERO_SUFFIX) for name in pickles.names):
        return _Partitioned(pickles, weights)
    files = [model_file(rank) for rank in range(weights.stages * weights.tensor_size)]
    present = [pickles[file] for file in files if file in pickles.names]
    if any("optimizer" in file and file["optimizer"].value != {} for file in present):
        return _Unpartitioned(pickles, weights)
    return None


class _Partitioned(OptimizerLayout):
    """ZeRO 1 and 2, and the bf16 optimizer: each data rank has an equal slice of a flat group."""

    def __init__(self, pickles: Pickles, weights: Weights) -> None:
        super().__init__(pickles, weights)
        self._prefix = "bf16_" * any(name.startswith("bf16_zero_") for name in pickles.names)
        self.wrappers = [self._wrapper(0, model_rank) for model_rank in self._model_ranks]
        first = self.wrappers[0]
        if not (
            _ZERO_MASTERS in first
            and "param_groups" in self.optimizer_in(first)
            and "param_shapes" in pickles[model_file(0)]
        ):
            raise UserError(
                f"{first.path} is in an elastic or early ZeRO format, which cannot be imported."
            )

    def optimizer_in(self, wrapper: Entry) -> Entry:
        return wrapper["base_optimizer_state"]

    def locations(self, rank: int) -> Locations:
        for model_rank in self._model_ranks[rank :: self._weights.tensor_size]:
            counts = self.wrappers[model_rank]["partition_count"]
            counts = counts[0] if isinstance(counts.value, list) else counts
            wrappers = [
                self._wrapper(data, model_rank) for data in range(counts.parsed(PositiveInt))
            ]
            groups = self._pickles[model_file(model_rank)]["param_shapes"]
            for group in range(len(groups.parsed(list[object]))):
                parts = [
                    Part(self.optimizer_in(w), group, w[_ZERO_MASTERS][group]) for w in wrappers
                ]
                yield from _flat_locations(self._sizes(groups[group]), parts)

    def _wrapper(self, data_rank: int, model_rank: int) -> Entry:
        name = f"{self._prefix}zero_pp_rank_{data_rank}_mp_rank_{model_rank:02}{_ZERO_SUFFIX}"
        return self._pickles[name]["optimizer_state_dict"]

    def _sizes(self, group: Entry) -> dict[StoredName, int]:
        sizes = {}
        for path, shape in group.parsed(dict[str, tuple[int, ...]]).items():
            name = StoredName.parse(path)
            if name is None or self._weights.shapes.get(name) != shape:
                raise group[path].error("fits none of the weights")
            sizes[name] = math.prod(shape)
        return sizes


class _Unpartitioned(OptimizerLayout):
    """An optimizer in the model files: bare in fp32, or inside one of two fp16 wrappers."""

    def __init__(self, pickles: Pickles, weights: Weights) -> None:
        super().__init__(pickles, weights)
        self.wrappers = [pickles[model_file(rank)]["optimizer"] for rank in self._model_ranks]

    def optimizer_in(self, wrapper: Entry) -> Entry:
        return wrapper.get("optimizer_state_dict") or wrapper

    def locations(self, rank: int) -> Locations:
        stages = self.wrappers[rank :: self._weights.tensor_size]
        shapes = self._weights.shapes
        # A stage tells how many values it has if its groups are flat, else how many tensors.
        is_flat = _FLAT_MASTERS in stages[0]
        sizes = {name: math.prod(shape) if is_flat else 1 for name, shape in shapes.items()}
        group_sizes = [self._group_sizes(stage, is_flat) for stage in stages]
        held = _stage_parameters(sizes, [sum(stored) for stored in group_sizes])
        for stage, stored, names in zip(stages, group_sizes, held, strict=True):
            groups = _in_groups(names, len(stored))
            if stored != [sum(sizes[name] for name in group) for group in groups]:
                raise stage.error("does not hold the parameters of a run of this model's layers")
            for index, group in enumerate(groups):
                if is_flat:
                    part = Part(self.optimizer_in(stage), index, stage[_FLAT_MASTERS][index])
                    yield from _flat_locations({name: sizes[name] for name in group}, [part])
                else:
                    yield from self._separate_locations(stage, index, group)

    def _numbers(self, stage: Entry) -> list[list[int]]:
        groups = self.optimizer_in(stage)["param_groups"].parsed(list[_Group])
        return [group.params for group in groups]

    def _group_sizes(self, stage: Entry, is_flat: bool) -> list[int]:
        return [
            math.prod(stage[_FLAT_MASTERS][group].shape) if is_flat else len(numbers)
            for group, numbers in enumerate(self._numbers(stage))
        ]

    def _separate_locations(self, stage: Entry, group: int, names: list[StoredName]) -> Locations:
        optimizer = self.optimizer_in(stage)
        for index, (name, number) in enumerate(
            zip(names, self._numbers(stage)[group], strict=True)
        ):
            master = stage[_UNFUSED_MASTERS][group][index] if _UNFUSED_MASTERS in stage else None
            size = math.prod(self._weights.shapes[name])
            yield name, StateLocation([Part(optimizer, number, master)], size, 0)


def _flat_locations(sizes: Mapping[StoredName, int], parts: list[Part]) -> Locations:
    """The locations in a flat group. Moments keep its trailing padding; master weights do not."""
    if not sizes:
        return
    first = parts[0].state["exp_avg"]
    part_size, total = math.prod(first.shape), sum(sizes.values())
    if part_size * len(parts) < total:
        raise first.error(f"is too short to be one of {len(parts)} slices of {total} values")
    offset = 0
    for name, size in sizes.items():
        yield name, StateLocation(parts, part_size, offset)
        offset += size


def _stage_parameters(
    sizes: Mapping[StoredName, int], stage_sizes: list[int]
) -> Iterator[list[StoredName]]:
    """Each stage's parameters, in the order of its modules, which `sizes` is in too.

    The files number the parameters, and do not say where the pipeline was cut, so a stage
    takes layers until it is full.
    """
    layers = [list(names) for _, names in groupby(sizes, key=lambda name: name.layer)]
    embedding = layers[0]
    is_tied = all(name.ours != "head.weight" for name in sizes)
    for stage, stage_size in enumerate(stage_sizes):
        held = list(embedding) if is_tied and 0 < stage == len(stage_sizes) - 1 else []
        while layers and sum(sizes[name] for name in held) < stage_size:
            has_table = any(name.name == RPE_TABLE for name in held)
            held += [name for name in layers.pop(0) if not (has_table and name.name == RPE_TABLE)]
        yield held


def _in_groups(names: list[StoredName], count: int) -> list[list[StoredName]]:
    """The decayed parameters and then the others, or all in one group without weight decay."""
    if count == 1:
        return [names]
    return [[name for name in names if name.decays == decays] for decays in (True, False)]
