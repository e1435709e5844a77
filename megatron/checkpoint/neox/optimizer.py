"""Adam's state for each tensor rank's shards, checked against itself and against the weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from megatron.checkpoint.neox.optimizer_layouts import OptimizerLayout, Part, StateLocation
from megatron.checkpoint.neox.pickles import Entry
from megatron.checkpoint.neox.weights import StoredName, Weights
from megatron.errors import UserError

ShardReader = Callable[[StoredName, int, int, int], Tensor]
"""A function of a name, a tensor rank, a start and a stop, giving a flattened shard's values."""
_POWER_OF_GRADIENT = {"exp_avg": 1, "exp_avg_sq": 2}


class AdamState:
    """Adam's stored state. `gradient_factor` is the ratio of the gradients that it saw to ours."""

    def __init__(self, layout: OptimizerLayout, weights: Weights, gradient_factor: int) -> None:
        self._weights = weights
        self._gradient_factor = gradient_factor
        self._agreeing: set[Entry] = set()
        self._locations: dict[tuple[StoredName, int], StateLocation] = {}
        optimizers = [layout.optimizer_in(wrapper) for wrapper in layout.wrappers]
        self.steps = max(map(_steps_of, optimizers))
        if not self.steps:
            return
        for rank in range(weights.tensor_size):
            for name, location in layout.locations(rank):
                # Of a tied embedding, the first stage's copy is the one in the layer file.
                self._locations.setdefault((name, rank), location)

    @property
    def moments(self) -> dict[str, ShardReader]:
        return {key: partial(self._moment, key) for key in _POWER_OF_GRADIENT}

    def check_covers(self, names: Iterable[StoredName]) -> None:
        """Check that each name has state. A flat group's later slices are checked when read."""
        for name in names:
            for rank in range(self._weights.tensor_size):
                location = self._locations.get((name, rank))
                if location is None:
                    raise UserError(f"the optimizer's files have no state for {name}.")
                self._check(location.parts[0], location.part_size)

    def master(self, name: StoredName, rank: int, start: int, stop: int) -> Tensor:
        """The fp32 weights, or the weights themselves where the optimizer kept no copy."""
        runs = []
        for part, first, last in self._runs(name, rank, start, stop):
            rounded = self._weights.values(name, rank, start, start + last - first)
            start += last - first
            runs.append(rounded if part.master is None else part.master.values(first, last))
            if part.master is not None and not _rounds_to(runs[-1], rounded):
                raise UserError(
                    f"the master weights of {name} in {part.master.path} are not those in "
                    f"{self._weights.entry(name, rank).path}, so the two files come from different "
                    "saves. Restore them from one, or load with no_load_optim: true."
                )
        return _concatenated(runs)

    def _moment(self, key: str, name: StoredName, rank: int, start: int, stop: int) -> Tensor:
        runs = self._runs(name, rank, start, stop)
        values = _concatenated([part.state[key].values(first, last) for part, first, last in runs])
        # GPT-NeoX divides the experts' gradients by the number of tensor ranks.
        factor = self._gradient_factor / (self._weights.tensor_size if name.is_expert else 1)
        divisor = factor ** _POWER_OF_GRADIENT[key]
        return values if divisor == 1 else values / divisor

    def _runs(
        self, name: StoredName, rank: int, start: int, stop: int
    ) -> Iterator[tuple[Part, int, int]]:
        parts, size, offset = self._locations[name, rank]
        start, stop = start + offset, stop + offset
        for index in range(start // size, math.ceil(stop / size)):
            self._check(parts[index], size)
            yield parts[index], max(start - index * size, 0), min(stop - index * size, size)

    def _check(self, part: Part, size: int) -> None:
        if part.optimizer not in self._agreeing:
            if (steps := _steps_of(part.optimizer)) != self.steps:
                raise part.optimizer.error(f"has seen {steps} steps, and other files {self.steps}")
            self._agreeing.add(part.optimizer)
        for key in _POWER_OF_GRADIENT:
            if math.prod(part.state[key].shape) != size:
                raise part.state[key].error(f"does not have {size} values")


def _concatenated(runs: list[Tensor]) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def _steps_of(optimizer: Entry) -> int:
    """The step count. Apex has it in each group, DeepSpeed and PyTorch in parameters' state."""
    states, groups = optimizer["state"], optimizer["param_groups"]
    counters = [states[number] for number in states.parsed(dict[int, object])]
    if not counters:
        return 0
    counters += [groups[index] for index in range(len(groups.parsed(list[object])))]
    steps = [entry["step"].parsed(float) for entry in counters if "step" in entry]
    if not steps or not all(0 <= count < math.inf for count in steps):
        raise optimizer.error("does not count its steps")
    return int(max(steps))


def _rounds_to(master: Tensor, rounded: Tensor) -> bool:
    """Whether they agree to one unit in the last location, since some kernels truncate."""
    limits = torch.finfo(rounded.dtype)
    return torch.equal(master.to(rounded.dtype), rounded) or torch.allclose(
        rounded.float(), master.float(), limits.eps, limits.tiny * limits.eps, equal_nan=True
    )
