"""The commands that start an agent on each host. They hold no setting and no variable."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron.config import LaunchConfig
from megatron.errors import UserError
from megatron.launch import entry
from megatron.launch.cluster.hosts import Host, hostfile
from megatron.runtime import network, slurm

_SSH_OPTIONS = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30"]
_PROGRAMS = {"ssh": "ssh", "slurm": "srun", "openmpi": "mpirun"}
# An allocation may be shaped for one task on each GPU, and an agent needs the whole host.
_PER_TASK = ("_PER_TASK", "_NTASKS", "_NPROCS", "_BIND", "_DISTRIBUTION")
# The job's own request for GPUs, which `srun` would repeat for the step.
_GPU_REQUESTS = ("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GRES")
_HOSTS_TO_ROUTE_TO = 3


@dataclass(frozen=True)
class Starter:
    """A local process, such as ssh or srun, that starts agents and relays their I/O."""

    hosts: Sequence[Host]
    command: list[str]
    environment: dict[str, str] | None = None
    is_local: bool = False


@dataclass(frozen=True)
class Route:
    """How each host is reached."""

    hosts: list[Host]
    remote: list[Host] = field(default_factory=list)
    """The hosts that are reached by `method`. The others are this machine."""
    method: str = "ssh"

    @classmethod
    def to(cls, hosts: list[Host], launch: LaunchConfig) -> "Route":
        method: str = launch.launcher
        if method == "pdsh":
            is_allocated = "SLURM_JOB_NODELIST" in os.environ and not hostfile(launch)
            method = "slurm" if is_allocated else "ssh"
        local = [host for host in hosts if host.has_our_name]
        if not local and network.is_own(hosts[0].machine):
            local = hosts[:1]
        # Slurm and Open MPI give out resources, so they start all agents or none.
        if launch.force_multi or (method != "ssh" and len(local) < len(hosts)):
            local = []
        remote = [host for host in hosts if host not in local]
        if remote and method not in _PROGRAMS:
            raise UserError(f"launcher: {method} is not supported; use {', '.join(_PROGRAMS)}")
        if remote and not shutil.which(_PROGRAMS[method]):
            raise UserError(
                f"launcher: {_PROGRAMS[method]} is needed to reach {remote[0].name}, and is not "
                "on PATH. Install it, or choose another launcher."
            )
        return cls(hosts, remote, method)

    def own_address(self) -> str | None:
        """The address at which agents can reach this process. None if no route is known."""
        found = network.LOOPBACK if not self.remote else None
        for host in self.remote[:_HOSTS_TO_ROUTE_TO]:
            found = network.address_towards(self._real_name(host))
            if found and not network.is_loopback(found):
                break
        return found

    def starters(self, launch: LaunchConfig) -> list[Starter]:
        agent = entry.command("agent")
        local = set(self.hosts).difference(self.remote)
        here = [Starter([host], [*agent, host.machine], is_local=True) for host in local]
        return here + (_METHODS[self.method](self.remote, agent, launch) if self.remote else [])

    def _real_name(self, host: Host) -> str:
        """The host's name, with an alias in ssh's config resolved."""
        if self.method != "slurm" and shutil.which("ssh"):
            resolved = subprocess.run(
                ["ssh", "-G", "--", host.name], capture_output=True, text=True
            )
            for line in resolved.stdout.splitlines():
                if line.startswith("hostname "):
                    return line.split()[1]
        return host.machine


def _ssh(hosts: list[Host], agent: list[str], launch: LaunchConfig) -> list[Starter]:
    """One ssh for each host. Also for `launcher: pdsh`, since pdsh would drop their input."""
    appended = os.environ.get("PDSH_SSH_ARGS_APPEND", "") if launch.launcher == "pdsh" else ""
    ssh = ["ssh", *appended.split(), *_SSH_OPTIONS, "--"]
    return [
        Starter([host], [*ssh, host.name, shlex.join([*agent, host.machine])]) for host in hosts
    ]


def _slurm(hosts: list[Host], agent: list[str], launch: LaunchConfig) -> list[Starter]:
    # Slurm gives a step no more GPUs on each host than the job has on its smallest.
    gpus = min(slurm.gpu_counts([host.machine for host in hosts]))
    options = {
        "nodelist": ",".join(host.machine for host in hosts),
        "nodes": len(hosts),
        "ntasks": len(hosts),
        "ntasks-per-node": 1,
        # Unasked, a step gets the job's GPUs per task, and none that came with `--exclusive`.
        "gpus-per-node": gpus,
        "cpu-bind": "none",
        "kill-on-bad-exit": 1,
        "mpi": "none",
        "export": "ALL",
        "input": "all",
    }
    if "SLURM_JOB_ID" in os.environ:
        flags = ["--whole", "--overlap"]
    else:
        flags = ["--exclusive"]
        options |= {"account": launch.account, "comment": launch.comment}
    flags += [f"--{name}={value}" for name, value in options.items() if value]
    environment = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("SLURM_", "SRUN_")) and any(word in name for word in _PER_TASK))
        and not (gpus and name in _GPU_REQUESTS)
    }
    return [Starter(hosts, ["srun", *flags, *agent], environment)]


def _openmpi(hosts: list[Host], agent: list[str], launch: LaunchConfig) -> list[Starter]:
    command = ["mpirun", "--bind-to", "none", "--stdin", "all"]
    command += ["--allow-run-as-root"] * (os.geteuid() == 0)
    for host in hosts:
        command += ["-n", "1", "--host", host.name, *agent, host.machine, ":"]
    return [Starter(hosts, command[:-1])]


_METHODS = {"ssh": _ssh, "slurm": _slurm, "openmpi": _openmpi}
