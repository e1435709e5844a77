"""Checks that all ranks have the same config, plugins and folders.

Every rank of the default process group calls them together, and all raise alike. None costs a
rank more in a larger job.
"""

import json
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
import xxhash

from megatron.config import Config, LaunchConfig
from megatron.config.launch import without_rank_variables
from megatron.errors import UserError

_T = TypeVar("_T")
SECONDS_FOR_A_FILE_TO_SHOW = 10.0


def first_difference(value: _T) -> tuple[int, _T, _T] | None:
    """The lowest rank whose value is not rank 0's, then rank 0's value and that rank's."""
    if dist.get_world_size() == 1:
        return None
    digest = xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True).encode()) >> 1
    if _all_reduce_max(digest, -digest) == [digest, -digest]:  # the largest and the least are ours
        return None
    first = _broadcast(0, (digest, value))
    other = _lowest_rank(digest != first[0])
    assert other is not None
    return other, first[1], _broadcast(other, value)


def check_same_config(config: Config) -> None:
    if checksums := first_difference(config.plugins.checksums()):
        rank, ours, theirs = checksums
        names = ", ".join(name for name in ours | theirs if ours.get(name) != theirs.get(name))
        raise UserError(
            f"rank {rank} has another copy of the plugin {names} than rank 0. "
            "Give every host the same files."
        )
    keys = {k: v for k, v in config.resolved().items() if k not in LaunchConfig.model_fields}
    if difference := first_difference(without_rank_variables(keys)):
        rank, first, other = difference
        changes = [
            f"{key} is {json.dumps(other.get(key)):.80}, not {json.dumps(first.get(key)):.80}"
            for key in first | other
            if first.get(key) != other.get(key)
        ]
        raise UserError(
            f"rank {rank} has another config than rank 0: {'; '.join(changes)}. Give every host "
            "the same config files, arguments, checkpoints and version of deepy."
        )


def check_shared_folder(folder: Path, key: str) -> None:
    """Check that every rank finds a file that rank 0 writes in `folder`."""
    if dist.get_world_size() == 1:
        return
    if dist.get_backend() == "fake" and dist.get_rank():  # there is no rank 0 to hear from
        return
    marker = folder / _broadcast(0, f".shared-{uuid.uuid4().hex}")
    failure = None
    try:
        if dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            marker.touch()
    except OSError as error:
        failure = error.strerror
    if failure := _broadcast(0, failure):
        raise UserError(f"{key}: cannot write to {folder}: {failure}")
    failing = _lowest_rank(not (_appears(marker) and os.access(folder, os.W_OK)))
    if dist.get_rank() == 0:
        marker.unlink()
    _all_reduce_max(0)  # an error now would kill rank 0 before it has removed the file
    if failing is not None:
        raise UserError(
            f"{key}: rank {failing} does not see the folder {folder} that rank 0 sees, or cannot "
            f"write there. Put {key} on a file system that all hosts share."
        )


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SECONDS_FOR_A_FILE_TO_SHOW
    while not os.path.exists(path):  # noqa: PTH110  (never raises)
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        for parent in path.absolute().parents:
            with suppress(OSError):  # NFS forgets that a name was absent when its folder is opened
                os.scandir(parent).close()
    return True


def _all_reduce_max(*numbers: int) -> list[int]:
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    values = torch.tensor(numbers, dtype=torch.int64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


def _lowest_rank(condition: bool) -> int | None:
    size = dist.get_world_size()
    rank = -_all_reduce_max(-(dist.get_rank() if condition else size))[0]
    return rank if rank < size else None


def _broadcast(rank: int, value: _T) -> _T:
    objects = [value]
    dist.broadcast_object_list(objects, rank)
    return objects[0]
