"""The devices to plan for, and the fastest layout that fits them."""

from typing import Any, NamedTuple

import torch

from megatron.backends import select_backend
from megatron.commands.init.config_text import KeyGroup
from megatron.commands.plan import hardware_named, likely_device
from megatron.config import Config, ParallelConfig
from megatron.errors import UserError
from megatron.planner import GIB, GPUS, Search

_FIRST_WITH_BF16 = (8, 0)


class Hardware(NamedTuple):
    """The kind and number of devices to write a config for."""

    name: str
    """The device's name for `deepy plan --device`."""
    world_size: int
    per_host: int | None = None
    memory_gib: float | None = None
    """The measured memory, which overrides the data sheet's."""
    has_bf16: bool = True

    @property
    def precision(self) -> str:
        return "fp32" if self.name == "cpu" else "bf16" if self.has_bf16 else "fp16"


def local_hardware() -> Hardware:
    backend = select_backend("auto")
    if backend.name == "cpu":
        return Hardware("cpu", world_size=1)  # whose threads use all the cores
    count = backend.device_count()
    assert count
    if backend.name != "cuda":
        return Hardware(likely_device(backend.name), count, count)
    gpu = torch.cuda.get_device_properties(0)
    # An unknown GPU is ranked by an A100's speeds, in its own memory.
    name = next((name for name in GPUS if name in gpu.name.lower()), "a100")
    has_bf16 = (gpu.major, gpu.minor) >= _FIRST_WITH_BF16
    return Hardware(name, count, count, gpu.total_memory / GIB, has_bf16)


def fastest_layout(config: Config, vocab_size: int, hardware: Hardware) -> tuple[KeyGroup, float]:
    """The keys of the fastest layout, and its estimated seconds per step."""
    ranks, batch_size = hardware.world_size, config.training.train_batch_size
    assert batch_size
    device = hardware_named(config, hardware.name, ranks, hardware.per_host)
    device = device.with_memory(hardware.memory_gib)
    hosts, spare = divmod(ranks, per_host := min(ranks, device.per_host))
    if spare:
        raise UserError(f"--world-size {ranks} is no multiple of --gpus-per-host ({per_host})")
    config = config.updated(device=device.backend)
    choices = Search(config, vocab_size, batch_size, ranks, device).ranked(1)
    if not choices:
        raise UserError(
            f"a model of this size does not fit {ranks:,} x {hardware.name} with "
            f"{device.memory_gib:,.0f} GiB each. Lower --size or --seq-length, or plan for other "
            "hardware with --device and --world-size."
        )
    [(overrides, estimate)] = choices
    keys = {"device": device.backend, "num_gpus": per_host, "precision": hardware.precision}
    keys |= {"num_nodes": hosts} if hosts > 1 else {}
    comment = (
        f"Hardware: the fastest layout that fits {ranks:,} x {hardware.name}, at an estimated "
        f"{estimate.memory.total / GIB:,.1f} GiB for each rank. `num_gpus` counts the processes on "
        "a host. On other hardware, `deepy plan` finds another layout for the same run."
    )
    if hosts > 1:
        comment += " Start it in a Slurm allocation, or add a `hostfile`."
    return KeyGroup(comment, keys | _unusual(overrides)), estimate.speed.seconds


def _unusual(overrides: dict[str, Any]) -> dict[str, Any]:
    """The overrides that differ from the defaults. The batch size is written elsewhere."""
    usual = ParallelConfig(pipe_parallel_size=1).model_dump()
    return {
        key: value
        for key, value in overrides.items()
        if key != "train_batch_size" and value not in (None, usual.get(key))
    }
