"""Choosing among kernels by checking and timing them, the same on all ranks and after a restart."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.backends import backend_of
from megatron.config import Config
from megatron.locations import Location, locate, replace_content
from megatron.mpu import Mesh

CHOICES_FILE = "kernels.json"
_TOLERANCE = 0.03
"""Relative to a tensor's norm. Rounding to bf16 stays several times below it."""
_PASSES, _REPEATS = 5, 3


class WrongResultError(RuntimeError):
    """A kernel ran, and its result differs from the reference's."""


def check(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for ours, exact in zip(actual, expected, strict=True):
        error = float((ours.float() - exact).norm() / exact.norm().clamp(min=1e-3))
        if not error <= _TOLERANCE:
            raise WrongResultError(f"its result is off by {error:.1%}")


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    def timed(count: int) -> float:
        backend_of(device.type).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            work()
        backend_of(device.type).synchronize()
        return (time.perf_counter() - start) / count

    timed(1)  # It compiles here, or cuDNN builds its plan.
    return min(timed(_PASSES) for _ in range(_REPEATS))


def attempt(topic: str, name: str, trial: Callable[[str], float]) -> float:
    """`trial(name)`, or infinity if that kernel cannot run here or is wrong."""
    try:
        return trial(name)
    except WrongResultError as error:
        print(f"warning: the {name} kernel for {topic} is not used: {error}", file=sys.stderr)
    except Exception:  # Compilers and optional packages refuse a shape with errors of any type.
        pass
    return math.inf


def fastest(
    topic: str,
    names: Sequence[str],
    trial: Callable[[str], float],
    config: Config,
    mesh: Mesh,
    device: torch.device,
) -> str | None:
    """The kernel whose `trial` takes least on its slowest rank. Every rank calls this together.

    The choice is kept in the `save` folder, since another kernel would round differently.
    """
    save = config.checkpoint.save
    file = locate(save) / CHOICES_FILE if save and mesh.host.rank == 0 else None
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    answers = mesh.host.gather_objects((card, _read(file) if file else {}))
    kept = answers[0][1]
    conditions = {
        "cards": sorted({card for card, _ in answers}),
        "torch": str(torch.__version__),
        "layout": str(mesh.layout),
        "precision": config.precision.compute,
        "candidates": list(names),
    }
    entry = kept.get(topic)
    if isinstance(entry, dict) and entry.get("for") == conditions and entry.get("choice") in names:
        return entry["choice"]
    own = torch.tensor([attempt(topic, name, trial) for name in names], dtype=torch.float64)
    slowest = zip(names, mesh.host.max_(own).tolist(), strict=True)
    seconds = {name: taken for name, taken in slowest if taken < math.inf}
    choice = min(seconds, key=seconds.__getitem__, default=None)
    if file and choice:
        _write(file, kept | {topic: {"choice": choice, "seconds": seconds, "for": conditions}})
    return choice


def _read(file: Location) -> dict[str, Any]:
    """A file that is absent or damaged only costs another timing."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(kept := json.loads(file.read_bytes()), dict):
            return kept
    return {}


def _write(file: Location, choices: Mapping[str, Any]) -> None:
    try:
        replace_content(file, json.dumps(choices, indent=1).encode())
    except OSError as error:
        print(f"warning: the choice of kernels is not kept in {file}: {error}", file=sys.stderr)
