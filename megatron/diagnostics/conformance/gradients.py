"""The gradient check: a layout's gradients, loss, metrics and updates against one process's."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.config import Config
from megatron.diagnostics.assembly import Assembly, assemble, held_blocks, relative_errors
from megatron.diagnostics.step_setup import StepSetup, fresh_start
from megatron.diagnostics.verification import Reference, start
from megatron.engines import ShardedModel
from megatron.engines.gradients import gradient_of
from megatron.errors import UserError
from megatron.mpu import Shard
from megatron.mpu.startup import join_job, world_size

_STEPS = 2  # a matrix that starts at zero hides the gradients before it for one step
_TOLERANCE, _UPDATE_TOLERANCE = 1e-4, 1e-2
_TENSOR_HINT = (
    ". Look for a missing or extra all-reduce. A replicated parameter that each tensor rank uses "
    "on its own share needs ParamSpec.replicated(..., partial=True)"
)


def check_gradients(config: Config) -> str:
    """Run on every rank. Rank 0 raises `UserError` at the first difference."""
    setup = StepSetup(*fresh_start(config.settings), world_size())
    mesh, device = join_job(setup.config)
    engine = start(setup, mesh, device)
    model, batches = engine.model, setup.batches(engine.model, setup.batching)
    reference = Reference(setup, device) if mesh.world.rank == 0 else None
    initial, worst = _values(model).tensors, 0.0
    for step in range(1, _STEPS + 1):
        engine.accumulate(next(batches))
        gradients = _gathered(model.trained_shards, gradient_of)
        result = engine.update()
        values = _values(model)
        if not reference:
            continue
        if result.skipped:
            broken = [name for name, each in gradients.tensors.items() if not each.isfinite().all()]
            raise UserError(
                f"the {f'gradient of {broken[-1]}' if broken else 'loss'} is not finite"
            )
        comparison = reference.follow(gradients, float(result.loss), float(result.grad_norm))
        if mismatch := comparison.mismatch(_TOLERANCE):
            raise UserError(f"in step {step}, {mismatch}" + _TENSOR_HINT * (mesh.tensor.size > 1))
        for name, expected in comparison.expected_metrics.items():
            if not math.isclose(own := result.metrics[name], expected, rel_tol=1e-3, abs_tol=1e-6):
                raise UserError(
                    f"the metric {name} is {own:.6g}, but {expected:.6g} on one process"
                )
        _compare_updates(initial, values, reference.engine.model)
        worst = max(worst, comparison.worst_gradient[1])
    return f"largest difference {worst:.0e}"


def check_half_precision(config: Config) -> str:
    """Run a step in the config's dtype, which shows tensors that a plugin creates in fp32."""
    setup = StepSetup(*fresh_start(config.settings), world_size())
    engine = start(setup, *join_job(setup.config))
    engine.accumulate(next(setup.batches(engine.model, setup.batching)))
    if engine.update().skipped:
        raise UserError("the loss or a gradient is not finite")
    return ""


def _compare_updates(initial: dict[str, Tensor], values: Assembly, model: ShardedModel) -> None:
    """Both sides have applied the same gradients, so only the optimizer or a state can differ."""
    if values.unequal_copies:
        raise UserError(
            f"after the update, the ranks' copies of {min(values.unequal_copies)} differ"
        )
    expected = assemble(held_blocks(model.shards + model.state_shards, _own_values)).tensors
    for shards in filter(None, [model.shards, model.state_shards]):
        updates = [
            {shard.name: tensors[shard.name] - initial[shard.name] for shard in shards}
            for tensors in (values.tensors, expected)
        ]
        for name, error in relative_errors(*updates).items():
            if not error <= _UPDATE_TOLERANCE:
                raise UserError(
                    f"the gradients agree, but the update of {name} is off by {error:.1e}"
                )


def _own_values(shard: Shard) -> Tensor:
    return shard.values


def _values(model: ShardedModel) -> Assembly:
    return _gathered(model.shards + model.state_shards, _own_values)


@torch.no_grad()
def _gathered(shards: Iterable[Shard], pick: Callable[[Shard], Tensor]) -> Assembly:
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, held_blocks(shards, pick))
    return assemble(part for of_rank in parts for part in of_rank)
