"""CPU ranks for one check, forked afresh so that no state, crash or hang reaches the next."""

import faulthandler
import multiprocessing
import os
import pickle
import re
import sysconfig
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron.errors import UserError
from megatron.runtime.network import LOOPBACK_INTERFACE

TIMEOUT_SECONDS = 120.0
_SECONDS_FOR_STACKS = 2
_PACKAGE = str(Path(__file__).parents[2])
_LIBRARIES = (_PACKAGE, "<", sysconfig.get_path("stdlib"), str(Path(torch.__file__).parent))
_T = TypeVar("_T")


def run_ranks(world_size: int, function: Callable[..., _T], *args: Any) -> _T:
    """Return rank 0's `function(*args)`. Any rank's error, crash or hang becomes a `UserError`.

    The calling process must not have run PyTorch's thread pools, which do not survive a fork.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank, args=(rank, world_size, folder, function, args))
            for rank in range(world_size)
        ]
        deadline = time.monotonic() + TIMEOUT_SECONDS + _SECONDS_FOR_STACKS
        for process in ranks:
            process.start()
        try:
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    break
                if not wait(running, deadline - time.monotonic()):
                    raise UserError(_describe_hang(folder))
            statuses = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()
                process.join()
        for rank, status in enumerate(statuses):  # a crash makes the other ranks raise
            if status and not any(folder.glob(f"error*-{rank}")):
                last = (folder / f"log{rank}").read_text(errors="replace").strip()[-300:]
                raise UserError(f"rank {rank} died with status {status}: {' '.join(last.split())}")
        if errors := sorted(folder.glob("error*")):
            raise UserError(errors[0].read_text())
        return pickle.loads((folder / "result0").read_bytes())


def describe_error(error: BaseException) -> str:
    """An exception in one line, with the innermost line of the plugin that led to it."""
    if isinstance(error, UserError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    place = next((f for f in reversed(frames) if _is_users(f.filename)), frames[-1])
    text = str(error).strip().partition("\n")[0]
    return f"{place.filename}:{place.lineno}: {type(error).__name__}: {text}"


def _is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and Path(file).stem not in ("deepy", "__main__")


def _describe_hang(folder: Path) -> str:
    logs = "".join(path.read_text(errors="replace") for path in sorted(folder.glob("log*")))
    frames = re.findall(r'File "(.+)", line (\d+)', logs)
    place = next((f" at {file}:{line}" for file, line in frames if _is_users(file)), "")
    return (
        f"no result after {TIMEOUT_SECONDS:g} s{place}. Check that every rank calls the same "
        "collectives in the same order"
    )


def _rank(rank: int, world_size: int, folder: Path, function: Callable, args: tuple) -> None:
    log = (folder / f"log{rank}").open("w")
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, file=log)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_"))]:
        del os.environ[name]  # these ranks are no part of a scheduler's job
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException as error:
        (draft := folder / f"draft{rank}").write_text(describe_error(error), errors="replace")
        draft.rename(folder / f"error{time.time_ns()}-{rank}")
        os._exit(1)
    os._exit(0)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
