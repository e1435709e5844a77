"""`deepy doctor`: what each host has, and how fast each rank and the network are."""

import importlib.metadata
import os
import platform
import re
import shutil
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.backends import Backend, backend_of
from megatron.backends.trainium import TrainiumBackend
from megatron.config import (
    CheckpointConfig,
    LaunchConfig,
    ParallelConfig,
    ReportingConfig,
    Settings,
    build_section,
)
from megatron.mpu import Axis
from megatron.mpu.startup import init_distributed_job
from megatron.planner import cpu_device
from megatron.runtime import slurm
from megatron.runtime.trainium import host as trainium
from megatron.storage.paths import is_url

_PACKAGES = (
    *("torch", "triton", "deepspeed", "numpy", "tokenizers", "safetensors", "torch-xla"),
    *("torch-neuronx", "neuronx-cc", "neuronx-distributed"),
)
_OLDEST_SAFE_KERNEL = (5, 5)
_LITTLE_SPACE = 5 * 2**30
_SLOW = 1.25
_REPEATS = 5
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class RankReport:
    host: str
    facts: dict[str, str]
    """The facts that ought to be the same on every rank."""
    free_bytes: dict[str, int]
    flops: float


def doctor(settings: Settings) -> None:
    launch = build_section(LaunchConfig, settings)
    device = init_distributed_job(build_section(ParallelConfig, settings), launch)
    backend, ranks = backend_of(device.type), dist.get_world_size()
    folders = {
        "save": build_section(CheckpointConfig, settings).save,
        "log_dir": build_section(ReportingConfig, settings).log_dir,
        "working folder": ".",
        "temporary folder": tempfile.gettempdir(),
    }
    network = _all_reduce(backend, device) if ranks > 1 else "not measured on one rank"
    own = RankReport(
        socket.gethostname(),
        _facts(backend),
        {
            name: _free_bytes(Path(path))
            for name, path in folders.items()
            if path and not is_url(path)
        },
        _matmul_flops(backend, device),
    )
    reports = [own] * ranks if dist.get_rank() == 0 else None
    dist.gather_object(own, reports)
    if reports:
        print(*findings(reports, network), sep="\n", flush=True)
        if slurm.isolates_gpus():
            print(f"warning: {slurm.ISOLATED_GPUS}", flush=True)


def findings(reports: Sequence[RankReport], network: str) -> Iterator[str]:
    rows = [("job", f"{len(reports)} ranks on {len({report.host for report in reports})} hosts")]
    warnings = []
    for topic in reports[0].facts:
        hosts = defaultdict(list)
        for report in reports:
            hosts[report.facts[topic]].append(report.host)
        for value, names in hosts.items():
            rows.append((topic, value + f"  [{_listing(names)}]" * (len(hosts) > 1)))
        warnings += [f"the hosts differ in {topic}"] * (len(hosts) > 1)
    for folder in reports[0].free_bytes:
        free, host = min((r.free_bytes[folder], r.host) for r in reports if folder in r.free_bytes)
        rows.append((folder, f"{free / 2**30:,.1f} GiB free on {host}"))
        warnings += [f"{host} is short of disk space: {folder}"] * (free < _LITTLE_SPACE)

    median = statistics.median_high(report.flops for report in reports)
    rank, slowest = min(enumerate(reports), key=lambda entry: entry[1].flops)
    who = f"rank {rank} on {slowest.host}"
    rows += [
        ("all-reduce", network),
        ("matmuls", f"{median / 1e12:.3g} TFLOP/s on the median rank"),
        ("slowest rank", f"{who}, at {slowest.flops / median:.0%} of that"),
    ]
    if slowest.flops * _SLOW < median:
        warnings.append(f"{who} is slow, and every step waits for the slowest rank")
    if old := [report.host for report in reports if _is_old_linux(report.facts["system"])]:
        warnings.append(f"Linux before 5.5 can hang distributed jobs; update it on {_listing(old)}")
    yield from (f"{topic:<18}{text}" for topic, text in rows)
    yield from (f"warning: {warning}" for warning in warnings)


def _facts(backend: Backend) -> dict[str, str]:
    device = f"cpu ({platform.machine()}), {torch.get_num_threads()} threads a rank, over gloo"
    if backend.name == "cuda":
        gpu = torch.cuda.get_device_properties()
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        device = (
            f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB; CUDA {torch.version.cuda}, "
            f"NCCL {nccl}"
        )
    elif isinstance(backend, TrainiumBackend):
        core = trainium.core()
        device = (
            f"{trainium.instance_type()}, {trainium.chip_count() * core.per_chip} cores of "
            f"{core.memory_gib:g} GiB, {'with' if trainium.has_efa() else 'no'} EFA; "
            f"device: {backend.name}"
        )
    elif backend.name == "xla":
        device = f"XLA's {os.environ['PJRT_DEVICE']} device"
    return {
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "packages": ", ".join(_versions()),
        "devices": device,
        "host memory": f"{cpu_device(1).memory_gib:.0f} GiB",
        "compiler": _compiler(backend),
    }


def _compiler(backend: Backend) -> str:
    if backend.name == "xla":
        return "XLA's, which compiles whole passes"
    if backend.can_compile():
        return "installed, so blocks can be compiled"
    return f"missing, so blocks run eagerly; install {backend.compiler_needs}"


def _versions() -> Iterator[str]:
    for name in _PACKAGES:
        for package in list(importlib.metadata.distributions(name=name))[:1]:
            yield f"{name} {package.version}"


def _is_old_linux(system: str) -> bool:
    match = re.match(r"Linux (\d+)\.(\d+)", system)
    return match is not None and (int(match[1]), int(match[2])) < _OLDEST_SAFE_KERNEL


def _free_bytes(path: Path) -> int:
    path = path.absolute()
    return shutil.disk_usage(next(filter(os.path.exists, [path, *path.parents]))).free


def _listing(hosts: list[str]) -> str:
    names = list(dict.fromkeys(hosts))
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {rest} more" * (rest > 0)


def _all_reduce(backend: Backend, device: torch.device) -> str:
    """Time an all-reduce. Its bus bandwidth can be compared with one link's data sheet."""
    values = torch.zeros(2**26 if backend.device_count() else 2**22, device=device)
    ranks, group = dist.get_world_size(), dist.group.WORLD
    assert group is not None
    collectives = backend.collectives([list(range(ranks))], group, spans_stages=False)
    world = Axis(dist.get_rank(), ranks, group, collectives)
    seconds = _fastest(lambda: world.sum_(values), backend)
    bandwidth = values.nbytes * 2 * (ranks - 1) / ranks / seconds
    return (
        f"{values.nbytes // 2**20} MiB in {seconds * 1e3:,.1f} ms: "
        f"{bandwidth / 1e9:.3g} GB/s of bus bandwidth"
    )


def _matmul_flops(backend: Backend, device: torch.device) -> float:
    side, dtype = (8192, torch.float16) if backend.device_count() else (1024, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / _fastest(lambda: matrix @ matrix, backend)


def _fastest(work: Callable[[], object], backend: Backend) -> float:
    """The fastest of several calls, in seconds. The first also warms up."""
    seconds = []
    for _ in range(1 + _REPEATS):
        backend.synchronize()
        began = time.perf_counter()
        _result = work()  # XLA computes only what is still held
        backend.synchronize()
        seconds.append(time.perf_counter() - began)
    return min(seconds)
