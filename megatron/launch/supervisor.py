"""Starting this host's ranks, and turning their end into one verdict."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    SignalException,
    SubprocessContext,
    start_processes,
)

from megatron.errors import USER_ERROR_STATUS, UserError
from megatron.launch.worker import LAUNCHER_PID, REPORT_FILE
from megatron.mpu.startup import LOOPBACK_INTERFACE

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10


class Failure(NamedTuple):
    message: str
    status: int


def supervise(
    arguments: list[str], count: int, port: int | None, environment: dict[str, str]
) -> Failure | None:
    """Run `worker` with `arguments` in `count` processes. None of them outlives this call."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    store = _open_store(port)
    with tempfile.TemporaryDirectory(prefix="deepy-") as folder:
        reports = [Path(folder, f"rank{rank}.json") for rank in range(count)]
        shared = _shared_environment(count, store.port) | environment
        ranks = start_processes(
            name="deepy",
            entrypoint=sys.executable,
            args=dict.fromkeys(range(count), ("-u", "-m", "megatron.launch.worker", *arguments)),
            envs={
                rank: shared
                | {"RANK": str(rank), "LOCAL_RANK": str(rank), REPORT_FILE: str(report)}
                for rank, report in enumerate(reports)
            },
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        assert isinstance(ranks, SubprocessContext)
        try:
            return _verdict(_wait(ranks), reports)
        except SignalException as received:
            return Failure(f"stopped by {received.sigval.name}", 128 + received.sigval)
        finally:
            ranks.close(timeout=_GRACE_SECONDS)


def _open_store(port: int | None) -> dist.TCPStore:
    """On our own socket, since the store would otherwise listen on every interface."""
    try:
        listener = socket.create_server((_LOOPBACK, port or 0))
    except OSError as error:
        raise UserError(
            f"master_port: cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Remove the key to take a free port."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _shared_environment(count: int, port: int) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    }
    # The ranks must import this copy of the package, installed or not.
    search_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        LAUNCHER_PID: str(os.getpid()),
    }


def _wait(ranks: SubprocessContext) -> dict[int, int]:
    """The failed ranks' statuses, at the moment of the first failure: before we stop the rest."""
    while True:
        statuses = {
            rank: handler.proc.poll() for rank, handler in ranks.subprocess_handlers.items()
        }
        failed = {rank: status for rank, status in statuses.items() if status}
        if failed or None not in statuses.values():
            return failed
        time.sleep(_POLL_SECONDS)


def _verdict(failed: dict[int, int], reports: list[Path]) -> Failure | None:
    """Name the cause. One rank's end makes the others fail too, but later, and with a report."""
    for rank, status in failed.items():
        if reports[rank].exists():
            continue
        if status > 0:
            return Failure(f"rank {rank} exited with status {status}", status)
        hint = ", which is how the kernel ends a process when memory runs out" * (status == -9)
        return Failure(
            f"rank {rank} was killed by {signal.Signals(-status).name}{hint}. The other ranks "
            "were stopped; the same command carries on from the last checkpoint.",
            1,
        )
    written = [
        (json.loads(path.read_text()), rank) for rank, path in enumerate(reports) if path.exists()
    ]
    if not written:
        return None
    report, rank = min(written, key=lambda entry: entry[0]["time"])
    if report["is_user_error"]:
        return Failure(report["message"], USER_ERROR_STATUS)
    return Failure(f"rank {rank} failed:\n{report['message']}", 1)
