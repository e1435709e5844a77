"""This host's Trainium hardware, read from local files without starting AWS's runtime."""

import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path

from megatron.errors import UserError
from megatron.runtime.trainium.cores import CORES, Core, core_of

ROOT = Path("/")
PJRT_DEVICE = "NEURON"
USE_THE_CPU = "ask for the CPU with --set device=cpu"
_CORE_RANGE = re.compile(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*")


def instance_type() -> str:
    """The EC2 instance type, such as `trn1.32xlarge`. Elsewhere the product name, or empty."""
    try:
        return (ROOT / "sys/devices/virtual/dmi/id/product_name").read_text("latin-1").strip()
    except OSError:
        return ""


def chip_count() -> int:
    return len(list(ROOT.glob("dev/neuron[0-9]*")))


def peak_memory() -> int:
    """The largest peak memory of any core, in bytes."""
    counters = "neuron*/neuron_core*/stats/memory_usage/device_mem/peak"
    peaks = (ROOT / "sys/devices/virtual/neuron_device").glob(counters)
    return max((int(path.read_text()) for path in peaks), default=0)


def has_efa() -> bool:
    return any(ROOT.glob("dev/infiniband/uverbs*"))


def has_trainium() -> bool:
    """Whether the host has Trainium chips, working or not. Inferentia has the same driver."""
    name = instance_type()
    return name.startswith("trn") or (chip_count() > 0 and not name.startswith("inf"))


def xla_runs_on_trainium() -> bool:
    """Whether the host has Trainium, and `PJRT_DEVICE` does not send XLA elsewhere."""
    return has_trainium() and (os.environ.get("PJRT_DEVICE") or PJRT_DEVICE) == PJRT_DEVICE


def installed_stack() -> str:
    """The device that `device: auto` selects on Trainium."""
    if core().chip.family != "trn1" and missing("torch_xla", "libneuronxla"):
        return "neuron"
    if not xla_runs_on_trainium():
        raise UserError(
            f"this host has Trainium, but PJRT_DEVICE is {os.environ['PJRT_DEVICE']!r:.50}. "
            "Unset it, or ask for that device with --set device=xla."
        )
    return "xla"


def missing(*packages: str) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def core() -> Core:
    name = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or instance_type()
    families = list(dict.fromkeys(known.chip.family for known in CORES))
    if name[:4] not in families:
        raise UserError(
            f"cannot tell this host's Trainium chips from {name!r:.50}. Set "
            f"NEURON_PLATFORM_TARGET_OVERRIDE to one of {', '.join(families)}, or {USE_THE_CPU}."
        )
    return core_of(name[:4], os.environ.get("NEURON_LOGICAL_NC_CONFIG"))


def visible_cores(environment: Mapping[str, str]) -> list[int] | None:
    """The cores in `NEURON_RT_VISIBLE_CORES`, or None if all are visible."""
    text = environment.get("NEURON_RT_VISIBLE_CORES")
    if not text:
        return None
    cores: list[int] = []
    for part in text.split(","):
        match = _CORE_RANGE.fullmatch(part)
        named = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not named or not set(cores).isdisjoint(named):
            raise UserError(
                f"NEURON_RT_VISIBLE_CORES is {text!r:.200}; name each core once, as in 0-3,8"
            )
        cores += named
    return cores


def core_count() -> int:
    """The number of cores that this process may use."""
    visible = visible_cores(os.environ)
    return len(visible) if visible else chip_count() * core().per_chip
