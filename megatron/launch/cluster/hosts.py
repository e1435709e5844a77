"""The hosts that a job runs on, and the slots that it uses on each."""

import math
import os
import re
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatron.config import LaunchConfig, ParallelConfig, Settings, build_section
from megatron.errors import UserError
from megatron.launch.environment import entries
from megatron.runtime import slurm

MOST_SLOTS = 4096
_SHIPPED_PLACEHOLDER = "/mock_path"
_NAME = r"\w[\w.-]*"
_FIELD = r"\s+(slots|max[_-]slots)\s*=\s*(\d{1,9})"
_HOST_AND_COUNT = re.compile(rf"((?:{_NAME}@)?{_NAME}):(\d{{1,9}})")
_IPV6 = r"[\da-f]*:[\da-f]*:[\w.:-]*"
_HOST_AND_FIELDS = re.compile(rf"((?:{_NAME}@)?(?:{_NAME}|{_IPV6}))((?:{_FIELD})*)", re.IGNORECASE)
_SELECTION = re.compile(rf"({_NAME})(?::(\d{{1,9}}(?:,\d{{1,9}})*))?")


@dataclass(frozen=True)
class Host:
    name: str
    """The name that ssh takes, which may begin with `user@`."""
    slots: int | None = None
    """The slot count from the hostfile. None means one for each device."""
    included: tuple[int, ...] = ()
    excluded: tuple[int, ...] = ()

    @property
    def machine(self) -> str:
        return self.name.rpartition("@")[2]

    @property
    def has_our_name(self) -> bool:
        own = socket.gethostname().lower()
        return self.machine.lower() in ("localhost", "127.0.0.1", own, own.partition(".")[0])

    def usable(self, count: int) -> list[int]:
        return [slot for slot in self.included or range(count) if slot not in self.excluded]


def this_host() -> Host:
    return Host(socket.gethostname())


def hostfile(launch: LaunchConfig) -> Path | None:
    name = launch.hostfile or os.environ.get("DLTS_HOSTFILE")
    path = Path(name or "/job/hostfile")
    return None if name in (None, "", _SHIPPED_PLACEHOLDER) and not path.exists() else path


def available_hosts(launch: LaunchConfig) -> list[Host] | None:
    """The hosts of the hostfile or the Slurm allocation. Those beyond `num_nodes` are spares."""
    path = hostfile(launch)
    hosts = _read_hostfile(path) if path else _allocation(launch)
    if hosts is None:
        return None
    hosts = chosen(hosts, launch)
    if len(hosts) < launch.num_nodes:
        raise UserError(
            f"num_nodes is {launch.num_nodes}, but {path or 'the Slurm allocation'} leaves "
            f"{len(hosts)} hosts to use. Lower it, or add hosts."
        )
    return hosts


def chosen(hosts: Sequence[Host], launch: LaunchConfig) -> list[Host]:
    """The hosts that `include` and `exclude` leave, in the same order."""
    included = _selection("include", launch.include, hosts)
    excluded = _selection("exclude", launch.exclude, hosts)
    kept = [
        replace(host, included=included.get(host, ()), excluded=excluded.get(host, ()))
        for host in hosts
        if (host in included or not included) and excluded.get(host) != ()
    ]
    if not (kept := [host for host in kept if not host.slots or host.usable(host.slots)]):
        raise UserError(f"exclude is {launch.exclude!r}, which leaves no host. Change it.")
    return kept


def assign_slots(
    hosts: Sequence[Host],
    devices: Sequence[int | None],
    launch: LaunchConfig,
    parallel: ParallelConfig,
    cpu_ranks: int = 1,
) -> list[list[int]]:
    """The slot of each rank on each host. `devices` is None on CPU."""
    groups = parallel.ranks_per_model // parallel.tensor
    fewest = parallel.tensor * groups // math.gcd(groups, len(hosts))
    fewest *= math.ceil(cpu_ranks / (fewest * len(hosts)))
    assigned = []
    for host, count in zip(hosts, devices, strict=True):
        wanted = launch.ranks_per_host
        slots = host.usable(host.slots or count or min(wanted or fewest, MOST_SLOTS))
        if len(slots) < (wanted or 1) or (count and max(slots[:wanted]) >= count):
            asked = (
                f"num_gpus is {wanted}"
                if wanted
                else "the hostfile, include or exclude chooses the GPUs"
            )
            shown = slots if len(slots) <= 16 else f"{slots[0]} to {slots[-1]}"
            has = f", which has {count} GPUs" if count else ""
            raise UserError(
                f"{asked}, but the usable slots are {shown} on {host.name}{has}. "
                "Ask only for devices that are there."
            )
        assigned.append(slots[:wanted])
        if len(hosts) > 1 and len(assigned[-1]) % parallel.tensor:
            raise UserError(
                f"{host.name} would run {len(assigned[-1])} ranks, so a tensor group of "
                f"model_parallel_size ({parallel.tensor}) would span two hosts, over the slow "
                "network. Give each host a multiple of that, with num_gpus or the hostfile."
            )
    if len({count is None for count in devices}) > 1:
        raise UserError(
            f"{hosts[devices.index(None)].name} has no GPU, unlike other hosts of the job. "
            "Fix it, or leave it out with exclude."
        )
    parallel.layout(sum(map(len, assigned)))
    return assigned


def planned_world_size(settings: Settings) -> int | None:
    """The number of ranks, if the config determines it without counting the hosts' devices."""
    launch = build_section(LaunchConfig, settings)
    if launch.ranks_per_host and launch.num_nodes > 0:
        return launch.ranks_per_host * launch.num_nodes
    hosts = available_hosts(launch) or chosen([this_host()], launch) * max(launch.num_nodes, 1)
    hosts = hosts[: launch.num_nodes] if launch.num_nodes > 0 else hosts
    counts = [launch.ranks_per_host or len(host.usable(host.slots or 0)) for host in hosts]
    return sum(counts) if all(counts) else None


def _read_hostfile(path: Path) -> list[Host]:
    """Read a hostfile. If it repeats a bare name, as PBS does, each such line is one slot."""
    try:
        lines = [(f"{path}:{number}", line) for number, line in entries(path)]
        listed = [(place, _host_on(line, place)) for place, line in lines]
        hosts: dict[str, Host] = {}
        for place, host in listed:
            first = hosts.setdefault(host.machine.lower(), host)
            if first is not host and (first.slots or host.slots):
                raise UserError(f"{place}: {host.machine} is listed twice; remove one")
        if not hosts:
            raise UserError(f"{path} names no host; write one host name on each line")
    except UserError as error:
        raise UserError(f"hostfile: {error}") from None
    if len(hosts) == len(listed):
        return list(hosts.values())
    counts = Counter(host.machine.lower() for _, host in listed)
    return [replace(host, slots=host.slots or counts[name]) for name, host in hosts.items()]


def _host_on(line: str, place: str) -> Host:
    """The host of a line in the format of DeepSpeed, Open MPI or MPICH."""
    text = line.partition("#")[0].strip()
    if match := _HOST_AND_COUNT.fullmatch(text):
        name, counts = match[1], {"slots": match[2]}
    elif match := _HOST_AND_FIELDS.fullmatch(text):
        fields = re.findall(_FIELD, match[2].lower())
        name, counts = match[1], {"max" if "max" in key else "slots": n for key, n in fields}
        match = match if len(counts) == len(fields) else None
    if not match:
        raise UserError(
            f"{place}: write one host on each line, as `name`, `name slots=N` or `name:N`"
        )
    count = counts.get("slots") or counts.get("max")
    if count and not 0 < int(count) <= min(int(counts.get("max", MOST_SLOTS)), MOST_SLOTS):
        raise UserError(f"{place}: slots must be from 1 to {MOST_SLOTS}, and at most max_slots")
    return Host(name, int(count) if count else None)


def _allocation(launch: LaunchConfig) -> list[Host] | None:
    """The Slurm allocation's hosts. None if the job needs only the one that it is on."""
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    is_one_host = launch.num_nodes == 1 or os.environ.get("SLURM_JOB_NUM_NODES") == "1"
    if not nodes or (is_one_host and "SLURMD_NODENAME" in os.environ):
        return None
    return [Host(name) for name in slurm.host_names(nodes)]


def _selection(key: str, text: str | None, hosts: Sequence[Host]) -> dict[Host, tuple[int, ...]]:
    """The named hosts, each with its named slots or with none."""
    by_name = {host.machine.lower(): host for host in hosts}
    ours = next((host for host in hosts if host.has_our_name), None)
    named = {}
    for part in text.replace(" ", "").split("@") if text else ():
        if not (match := _SELECTION.fullmatch(part)):
            raise UserError(f"{key} is {text!r:.200}; write it as host1@host2:0,1")
        host = by_name.get(match[1].lower()) or (ours if Host(match[1]).has_our_name else None)
        if host is None or host in named:
            problem = "twice" if host else "but the hostfile or the Slurm allocation does not"
            raise UserError(f"{key} names {match[1]}, {problem}. Correct the name.")
        named[host] = tuple(sorted(set(map(int, match[2].split(","))))) if match[2] else ()
        if host.slots and max(named[host], default=0) >= host.slots:
            raise UserError(
                f"{key} names slot {named[host][-1]} of {host.name}, which has "
                f"slots={host.slots}. They are counted from 0."
            )
    return named
