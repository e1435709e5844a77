"""The resume checks: a run that stops and resumes in new processes, against an unbroken one."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron.checkpoint import open_checkpoint
from megatron.config import Config
from megatron.config.registry import register
from megatron.diagnostics.conformance.ranks import run_ranks
from megatron.diagnostics.conformance.small_config import STEPS
from megatron.errors import UserError
from megatron.mpu.sharding import whole
from megatron.training.callbacks import Callback, CallbackSpec, Trainer
from megatron.training.logging.records import RESERVED_KEYS
from megatron.training.loop import train

_Snapshot = dict[str, np.ndarray | str]
"""What a finished run leaves, by description: live attributes, logged values, its checkpoint.

The values are NumPy's, since the process that forks the ranks must not start PyTorch's threads.
"""
_ATTRIBUTE = "the attribute "
_TOLERANCE, _FLOOR = 1e-2, 1e-6
_NAMES_SHOWN, _MAX_DEPTH = 3, 4
_UNLOGGED = RESERVED_KEYS - {"loss", "grad_norm", "valid_loss"}


class ResumeChecks:
    """Compares resumed runs with one unbroken run, which it trains on first use."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def exact(self) -> str:
        resumed = self._train((1, self._config, STEPS // 2), (1, self._config, None))
        self._compare(resumed, 0, "Something is not saved, or not restored")
        return f"{len(self._unbroken)} values are bit-equal"

    def across(self, world_size: int, layout: Config) -> str:
        """One process starts the run and ends it. The layout trains the steps between."""
        single = self._config
        resumed = self._train((1, single, 1), (world_size, layout, STEPS - 1), (1, single, None))
        self._compare(resumed, _TOLERANCE, "Something depends on the layout, or is not saved")
        return ""

    @cached_property
    def _unbroken(self) -> _Snapshot:
        """The values that two unbroken runs share. That leaves out times and paths."""
        first, second = (self._train((1, self._config, None)) for _ in range(2))
        varying = _differences(second, first, 0)
        if losses := [name for name in varying if name.startswith("the logged loss")]:
            raise UserError(f"two unbroken runs differ in {losses[0]}. Seed every random number")
        return {name: value for name, value in first.items() if name not in varying}

    def _compare(self, resumed: _Snapshot, tolerance: float, advice: str) -> None:
        if names := _differences(resumed, self._unbroken, tolerance):
            more = f", and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            if names[0].startswith(_ATTRIBUTE):
                advice += ". If an attribute need not survive a resume, begin its name with _"
            listed = ", ".join(names[:_NAMES_SHOWN])
            raise UserError(f"the run differs from an unbroken one in {listed}{more}. {advice}")

    def _train(self, *jobs: tuple[int, Config, int | None]) -> _Snapshot:
        """Run jobs in turn on one `save`. Each has its rank count, its config and its last step."""
        with tempfile.TemporaryDirectory() as folder:
            keys = {"save": f"{folder}/save", "log_dir": f"{folder}/logs"}
            for world_size, config, stop in jobs:
                snapshot = run_ranks(world_size, _job, config.updated(exit_interval=stop, **keys))
        return snapshot


def _differences(actual: _Snapshot, expected: _Snapshot, tolerance: float) -> list[str]:
    return [name for name in expected if not _is_close(actual.get(name), expected[name], tolerance)]


def _is_close(
    actual: np.ndarray | str | None, expected: np.ndarray | str, tolerance: float
) -> bool:
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return type(actual) is type(expected) and actual == expected
    if actual.shape != expected.shape:
        return False
    error, size = ((values**2).sum() ** 0.5 for values in (actual - expected, expected))
    return actual.tobytes() == expected.tobytes() or error < tolerance * max(size, _FLOOR)


class _Recorder(Callback):
    """Records the plugins' live attributes, since state that is never saved shows only there."""

    def __init__(self, attributes: _Snapshot) -> None:
        self._attributes = attributes

    def on_exit(self, trainer: Trainer) -> None:
        layers = trainer.model.module.sequential.named_modules()
        for path, owner in [*trainer.callbacks.items(), *layers]:
            if not type(owner).__module__.startswith(("megatron.", "torch.")):
                public = {k: v for k, v in vars(owner).items() if not k.startswith("_")}
                self._attributes.update(_flattened(f"{_ATTRIBUTE}{path}", public))
        buffers = dict(trainer.model.module.sequential.named_buffers())
        self._attributes.update(_flattened("the buffer", buffers, separator=" "))


def _job(config: Config) -> _Snapshot:
    """Train on every rank. Rank 0 of the run's last job returns what the run has left."""
    snapshot: _Snapshot = {}

    @register("conformance_recorder")
    class RecorderSpec(CallbackSpec):
        def build(self) -> Callback:
            return _Recorder(snapshot)

    callbacks = [*(config.settings.values.get("callbacks") or ()), "conformance_recorder"]
    train(config.updated(callbacks=callbacks).settings)
    if dist.get_rank() or config.training.exit_interval:
        return {}
    return snapshot | dict(_logged(config)) | dict(_saved(config))


def _logged(config: Config) -> Iterator[tuple[str, np.ndarray | str]]:
    for line in Path(str(config.reporting.log_dir), "metrics.jsonl").read_text().splitlines():
        values = json.loads(line)
        for key in values if "event" not in values else ():
            if key not in _UNLOGGED:
                yield from _flattened(f"the logged {key} of step {values['step']}", values[key])


def _saved(config: Config) -> Iterator[tuple[str, np.ndarray | str]]:
    checkpoint = open_checkpoint(str(config.checkpoint.save))
    assert checkpoint and checkpoint.progress
    for spec in config.callbacks.callbacks:
        state = json.loads(checkpoint.progress.callbacks.get(spec.state_name, "{}"))
        yield from _flattened(f"the saved {spec.state_name}", state)
    tensors = checkpoint.tensors_with_optimizer(config.model)
    for name, shape in tensors.shapes.items():
        yield from _flattened(f"the saved {name}", tensors.read(name, whole(shape)))


def _flattened(
    name: str, value: Any, depth: int = 0, separator: str = "."
) -> Iterator[tuple[str, np.ndarray | str]]:
    """Yield the tensors, numbers and texts inside a value. Other objects are left out."""
    if isinstance(value, Tensor | np.ndarray | int | float):
        yield name, torch.as_tensor(value, dtype=torch.float64).numpy(force=True).copy()
    elif isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping | list | tuple) and depth < _MAX_DEPTH:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}{separator}{getattr(key, 'name', key)}", item, depth + 1)
