"""PyTorch's flight recorder: each rank's latest collectives, which show who is missing from one."""

import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from megatron.launch.ipc.messages import CollectiveRecord
from megatron.runtime.launcher_events import BACKGROUND_GROUP

_FOLDER = "flight_recorder"


class StuckCollective(NamedTuple):
    """A collective that some members of its group have entered, and others have not."""

    operation: str
    number: int
    waiting: list[int]
    missing: list[int]


def report(send: Callable[[CollectiveRecord], None], rank: int, log_dir: str | None) -> None:
    """Send this rank's summary, then write its dumps: the log's disk may be what hangs."""
    dumps = _dumps()
    entries = [entry for dump in dumps.values() for entry in pickle.loads(dump).get("entries", ())]
    send(_summary(entries))
    for backend, dump in dumps.items() if log_dir else ():
        with suppress(OSError):
            folder = Path(log_dir or "", _FOLDER, backend)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"rank_{rank}").write_bytes(dump)


def stuck_collectives(ranks: Mapping[int, CollectiveRecord]) -> list[StuckCollective]:
    """Each group's earliest unfinished collective, if a member has not entered it."""
    pending = defaultdict(list)
    for rank, record in ranks.items():
        for group, (number, operation) in record.pending.items():
            pending[group].append((number, operation, rank))
    members = defaultdict(list)
    for rank, record in sorted(ranks.items()):
        for group, latest in record.entered.items():
            members[group].append((rank, latest))
    found = []
    for group, waits in pending.items():
        number, operation, _ = min(waits)
        if missing := [rank for rank, latest in members[group] if latest < number]:
            waiting = sorted(rank for *_, rank in waits)
            found.append(StuckCollective(operation, number, waiting, missing))
    return found


def _dumps() -> dict[str, bytes]:
    """The recorders' dumps by backend, in the format that `torchfrtrace` reads."""
    if not (c10d := sys.modules.get("torch._C._distributed_c10d")):
        return {}
    dumps = {}
    if hasattr(c10d, "_dump_fr_trace"):
        dumps["gloo"] = c10d._dump_fr_trace()
        with suppress(TypeError):  # from PyTorch 2.15 on, each backend has a recorder here
            dumps |= {name: c10d._dump_fr_trace(backend=name) for name in ("nccl", "nccl2")}
    dumps = {name: dump for name, dump in dumps.items() if pickle.loads(dump).get("entries")}
    if hasattr(c10d, "_dump_nccl_trace") and dumps.keys() <= {"gloo"}:
        dumps["nccl"] = c10d._dump_nccl_trace()
    return dumps


def _summary(entries: list[dict[str, Any]]) -> CollectiveRecord:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    entered = dict.fromkeys(list(c10d._world.pg_names.values()) if c10d else (), 0)
    pending: dict[str, tuple[int, str]] = {}
    for entry in entries:
        group, description = entry["process_group"]
        if description == BACKGROUND_GROUP:
            continue
        # Our groups carry collectives, or else messages between two ranks.
        number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
        entered[group] = max(number, entered.get(group, 0))
        if not (entry["retired"] or entry["state"] == "completed"):
            pending.setdefault(group, (number, entry["profiling_name"]))
    return CollectiveRecord(entered, pending)
