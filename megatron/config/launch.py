"""Settings of how processes start and stop, and each process's rank."""

import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PlainSerializer, PositiveFloat, model_validator

from megatron.config.section import LocalPath, Section, require

DEFAULT_PORT = 29500
_WEEK = 7 * 86400
# It may hold a webhook's token, so no checkpoint or tracker is given it.
_Command = Annotated[str, PlainSerializer(lambda _: None, return_type=None)]
# A host may mount a folder elsewhere, or put the time in a run's name.
_NAMES_A_PATH = re.compile(r"save|load|plugins|.*_(paths?|dir|file|cache|output)|(wandb|comet)_.*")
RANK_VARIABLES = [
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    # An sbatch script has SLURM_PROCID too, but only srun's tasks belong to a step.
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
]


class LaunchConfig(Section):
    """Launch"""

    num_gpus: Annotated[int, Field(ge=-1)] | None = None
    """Processes on a host. By default one for each GPU, or on CPU as many as the layout needs."""
    num_nodes: Annotated[int, Field(ge=-1)] = -1
    """Use this many hosts, the first ones. -1 is all of the hostfile or the Slurm allocation."""
    hostfile: LocalPath | None = None
    """A file of `name slots=N` lines. By default `$DLTS_HOSTFILE`, or `/job/hostfile`."""
    include: str | None = None
    """Hosts and GPUs to use, as `host1@host2:0,1`."""
    exclude: str | None = None
    """Hosts and GPUs to leave out, written the same way."""
    launcher: Literal["pdsh", "ssh", "slurm", "openmpi", "rendezvous", "mvapich"] = "pdsh"
    """What reaches the other hosts. `pdsh` means Slurm inside a Slurm job, and otherwise `ssh`."""
    force_multi: bool = False
    """Reach this host through `launcher` too."""
    master_addr: str | None = None
    """The first host's address. With `num_nodes` and no list of hosts, the others join there."""
    master_port: Annotated[int, Field(gt=0, lt=65536)] | None = None
    """The port to meet on. By default a free one, or 29500 where the hosts start by themselves."""
    node_rank: NonNegativeInt | None = None
    """This host's place in a rendezvous. By default `$NODE_RANK`, or by the hosts' names."""
    launch_timeout: Annotated[float, Field(gt=0, le=_WEEK)] = 600
    """Seconds for all hosts to join."""
    forward_env: list[str] = []
    """More environment variables to send to the other hosts. `*` matches any text."""
    account: str | None = None
    """The Slurm account, where `srun` has to ask for the hosts."""
    comment: str | None = None
    """The Slurm comment, where `srun` has to ask for the hosts."""
    max_restarts: NonNegativeInt = 3
    """Restarts after a dead or hung rank or host, counted since the last new checkpoint."""
    hang_timeout: Annotated[float, Field(ge=0, le=_WEEK)] = 600
    """Seconds in which no rank works, after which training has hung. 0 turns the watchdog off."""
    collective_timeout: Annotated[float, Field(ge=1, le=_WEEK)] | None = None
    """Seconds that a rank waits for the others. By default 4 hours if watched, else 30 minutes."""
    on_failure: _Command | None = None
    """A shell command to run at each restart, and when training fails for good."""
    on_finish: _Command | None = None
    """A shell command to run when training has finished, or has stopped as it was asked to."""
    checkpoint_interval_in_mins: PositiveFloat | None = None
    """Also save once this many minutes have passed since the last save."""
    exit_duration_in_mins: PositiveFloat | None = None
    """Save and stop this many minutes after the command was given."""
    slurm_margin_in_mins: PositiveFloat | None = None
    """Time to save in, ahead of Slurm's limit. By default a tenth of that, and at most 10."""
    requeue: bool = True
    """Requeue a Slurm batch job that has stopped for its time limit, preemption or SIGUSR1."""

    @property
    def ranks_per_host(self) -> int | None:
        return self.num_gpus if self.num_gpus and self.num_gpus > 0 else None

    @model_validator(mode="after")
    def _check(self) -> "LaunchConfig":
        require(
            self.launcher != "rendezvous" or self.num_nodes > 0,
            "launcher: rendezvous needs num_nodes, the number of hosts to wait for",
        )
        require(
            self.node_rank is None or self.node_rank < self.num_nodes,
            "node_rank counts from 0, and must be below num_nodes",
        )
        require(not 0 < self.hang_timeout < 1, "hang_timeout is in seconds: 1 or more, or 0")
        return self


def without_rank_variables(value: Any, is_place: bool = False) -> Any:
    """The settings that hosts must share. Paths and tracker names count only as set or unset."""
    if isinstance(value, dict):
        return {
            str(key): without_rank_variables(
                entry, is_place or bool(_NAMES_A_PATH.fullmatch(str(key)))
            )
            for key, entry in value.items()
        }
    if isinstance(value, list):
        return [without_rank_variables(entry, is_place) for entry in value]
    return "set" if is_place and isinstance(value, str) else value


def is_typed_in_srun_shell() -> bool:
    """Whether the command was typed in a shell from `srun --pty`, and so runs as one task.

    The shell has its step's variables. The tasks of an `srun` given in that shell inherit
    `SLURM_PTY_PORT`, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def kubeflow_pod() -> tuple[int, int] | None:
    """This pod's number and the count of pods, where Kubeflow has started one process in each."""
    names = [("PET_NODE_RANK", "PET_NNODES")]
    # Where those are set, WORLD_SIZE counts GPUs. Batch scripts export these for other programs.
    if "MASTER_ADDR" in os.environ and "SLURM_JOB_ID" not in os.environ:
        names += [("RANK", "PET_NNODES"), ("RANK", "WORLD_SIZE")]
    for pair in names:
        rank, count = (os.environ.get(name, "") for name in pair)
        if rank.isdecimal() and count.isdecimal():
            return int(rank), int(count)
    return None


@dataclass(frozen=True)
class RankInfo:
    """This process's rank and local rank, and the job's world size."""

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls) -> "RankInfo":
        for names in RANK_VARIABLES:
            if all(name in os.environ for name in names):
                if names[0] == "SLURM_PROCID" and is_typed_in_srun_shell():
                    return cls()
                return cls(*(int(os.environ[name]) for name in names))
        rank, pods = kubeflow_pod() or (0, 1)
        return cls(rank, 0, pods)

    @property
    def is_on_one_host(self) -> bool:
        """Whether all ranks share one host, as far as their launcher says."""
        local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
        if local or self.world_size == 1:
            return int(local or 1) >= self.world_size
        if os.environ.get("SLURM_STEP_NUM_TASKS") == str(self.world_size):
            return os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        return os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1")
