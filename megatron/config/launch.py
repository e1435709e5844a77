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
    """The number of ranks on each host. The default is one for each GPU or hostfile slot. On CPUs,
    it is as many as the layout needs."""
    num_nodes: Annotated[int, Field(ge=-1)] = -1
    """The number of hosts to use, from the start of the hostfile or the Slurm allocation. The rest
    are spares. -1 uses all of them."""
    hostfile: LocalPath | None = None
    """A file that lists one host on each line, as `name`, `name slots=N` or `name:N`. The default
    is `$DLTS_HOSTFILE`, or `/job/hostfile` if that exists."""
    include: str | None = None
    """Use only these hosts and GPUs. `host1@host2:0,1` means all of host1, and GPUs 0 and 1 of
    host2."""
    exclude: str | None = None
    """Leave out these hosts and GPUs, written as for `include`."""
    launcher: Literal["pdsh", "ssh", "slurm", "openmpi", "rendezvous", "mvapich"] = "pdsh"
    """How deepy starts the other hosts. `pdsh` needs no pdsh: it means `slurm` in an allocation
    without a hostfile, and otherwise `ssh` with the options in `$PDSH_SSH_ARGS_APPEND`.
    `rendezvous` ignores any hostfile or allocation, and `mvapich` is refused."""
    force_multi: bool = False
    """Start this host's ranks through `launcher` too, as if it were another host."""
    master_addr: str | None = None
    """The first host's address. If `num_nodes` is set and there is no hostfile or allocation, the
    hosts meet there in a rendezvous, where `$MASTER_ADDR` is the default."""
    master_port: Annotated[int, Field(gt=0, lt=65536)] | None = None
    """The port on which the hosts meet. The default is a free port, or in a rendezvous
    `$MASTER_PORT` or 29500. Two rendezvous that start at once on the same first host need different
    ports."""
    node_rank: NonNegativeInt | None = None
    """This host's position in a rendezvous, from 0. The default is `$NODE_RANK`, or else the order
    of the host names."""
    launch_timeout: Annotated[float, Field(gt=0, le=_WEEK)] = 600
    """The seconds to wait for all hosts to join."""
    forward_env: list[str] = []
    """More environment variables to send to the other hosts, as in `[HTTPS_PROXY, MY_*]`. These are
    always sent: `NCCL_*`, `OFI_NCCL_*`, `NVSHMEM_*`, `FI_*`, `GLOO_*`, `UCX_*`, `TORCH*`,
    `PYTORCH_*`, `TRITON_*`, `CUBLAS*`, `CUDNN_*`, `CUDA_DEVICE_MAX_CONNECTIONS`, `OMP_NUM_THREADS`,
    `NEURON_*`, `NKI_*`, `CCOM_*`, `XLA_*`, `AWS_*`, `AZURE_*`, `GCSFS_*`,
    `GOOGLE_APPLICATION_CREDENTIALS`, `FSSPEC_*`, `HF_*`, `TIKTOKEN_CACHE_DIR` and the search
    paths."""
    account: str | None = None
    """The Slurm account. It is used when `launcher: slurm` has to request the hosts of a
    hostfile."""
    comment: str | None = None
    """The Slurm job's comment. It is used in the same case as `account`."""
    max_restarts: NonNegativeInt = 3
    """How often to restart after a rank or host dies or hangs. The count starts again at each new
    checkpoint."""
    hang_timeout: Annotated[float, Field(ge=0, le=_WEEK)] = 600
    """Restart the job when no rank has done any work for this many seconds. 0 turns the watchdog
    off."""
    collective_timeout: Annotated[float, Field(ge=1, le=_WEEK)] | None = None
    """The seconds that a rank waits for the others in a collective. The default is 4 hours with the
    watchdog, and 30 minutes without it."""
    on_failure: _Command | None = None
    """A shell command to run when the job restarts, stalls on storage or fails. `$DEEPY_EVENT` and
    `$DEEPY_MESSAGE` say what happened."""
    on_finish: _Command | None = None
    """A shell command to run when training finishes, or stops for a signal or a limit."""
    checkpoint_interval_in_mins: PositiveFloat | None = None
    """Also save a checkpoint when this many minutes have passed since the last one."""
    exit_duration_in_mins: PositiveFloat | None = None
    """Save and stop this many minutes after the command started. Restarts do not reset the
    clock."""
    slurm_margin_in_mins: PositiveFloat | None = None
    """The minutes to reserve for one save before Slurm's time limit. deepy adds the longest step
    and evaluation so far. The default is a tenth of the limit, and at most 10."""
    requeue: bool = True
    """Requeue a Slurm batch job that stops for its time limit, preemption or SIGUSR1. Slurm then
    runs the whole batch script again, so turn this off if the script does more than train."""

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
