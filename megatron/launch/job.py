"""From a checked command line to running ranks."""

import os
import sys
from pathlib import Path

from megatron.backends import select_backend
from megatron.config import LaunchConfig, ParallelConfig, ReportingConfig, Settings, build_section
from megatron.launch import worker
from megatron.launch.commands import COMMANDS
from megatron.launch.hosts import local_slots
from megatron.launch.supervisor import supervise
from megatron.mpu.startup import Place
from megatron.training.reporting import log_file


def launch(command: str | None, script: str, arguments: list[str], settings: Settings) -> int:
    """Run one of our commands, or else the user's `script`, on every rank. Returns the status."""
    worker_arguments = [command or str(Path(script).absolute()), *arguments]
    if Place.from_environment().world_size > 1:  # `srun deepy.py`: this is a rank already
        worker.main(worker_arguments)
        return 0
    hosts, parallel = build_section(LaunchConfig, settings), build_section(ParallelConfig, settings)
    backend = select_backend(parallel.device)
    slots = local_slots(hosts, parallel, backend.device_count())
    parallel.layout(len(slots))
    if command:
        COMMANDS[command].check(settings, len(slots))

    environment = {}
    if backend.name == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[slot] if visible else str(slot) for slot in slots]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    failure = supervise(worker_arguments, len(slots), hosts.master_port, environment)
    if failure is None:
        return 0
    print(f"error: {failure.message}", file=sys.stderr)
    if copy := log_file(build_section(ReportingConfig, settings), "stderr"):
        with copy.open("a", encoding="utf-8") as file:
            print(f"error: {failure.message}", file=file)
    return failure.status
