"""Measurements of a step, taken whenever it is logged. To add one, mark a function `@metric`."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import SupportsFloat

from megatron.backends import xla_backend
from megatron.engines import TorchEngine
from megatron.engines.batch import StepBatch
from megatron.errors import UserError
from megatron.training.logging.records import Interval
from megatron.training.tensor_statistics import tensor_statistics

Metric = Callable[[TorchEngine, StepBatch], Mapping[str, SupportsFloat]]
_METRICS: list[Metric] = []


def metric(function: Metric) -> Metric:
    """Every rank calls `function`, between the backward pass and the update.

    Rank 0's values go to the trackers, and those without a `/` in the name to `metrics.jsonl` too.
    """
    _METRICS.append(function)
    return function


def measure(engine: TorchEngine, batch: StepBatch) -> dict[str, float]:
    values = {
        name: float(value) for each in _METRICS for name, value in each(engine, batch).items()
    }
    if taken := values.keys() & {field.name for field in fields(Interval)}:
        raise UserError(f"a metric is called {min(taken)}, which deepy logs itself. Rename it.")
    return values


@metric
def of_each_tensor(engine: TorchEngine, batch: StepBatch) -> dict[str, float]:
    return tensor_statistics(engine, engine.model.config.reporting)


@metric
def of_xla(engine: TorchEngine, batch: StepBatch) -> dict[str, float]:
    """Both should stop growing after the first evaluation."""
    if engine.model.device.type != "xla":
        return {}
    backend = xla_backend()
    return {"xla_graphs": backend.compiled_graphs(), "xla_fallbacks": len(backend.host_fallbacks())}
