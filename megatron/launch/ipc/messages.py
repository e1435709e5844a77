"""The messages between the launcher, the agents and their children, in the order of a job."""

import re
from dataclasses import field
from typing import Any

from megatron.runtime.launcher_events import Message

OUT_OF_MEMORY = "out of memory"
"""The fingerprint of a kill for lack of host memory."""
# CUDA's and NVML's own words for errors that no program can cause.
_HARDWARE_ERROR = re.compile(
    r"uncorrectable (ECC|NVLink) error|cudaError(ECC|Nvlink)Uncorrectable|fallen off the bus"
    r"|GPU is lost|GPU requires (a )?reset",
    re.IGNORECASE,
)


class ConnectInfo(Message):
    """An agent's first input. It comes by the ssh, Slurm or MPI channel that started the agent,
    as does the `JobRequest`, so that no secret is on a command line or on our own connection."""

    address: str
    port: int
    key: str


class Challenge(Message):
    """The launcher's first message on a connection. See `handshake.py`."""

    nonce: str


class Hello(Message):
    """An agent's answer to the challenge."""

    host: str | None
    """The name that the launcher started it under. None in a rendezvous."""
    name: str
    address: str
    node_rank: int | None
    nonce: str
    proof: str


class Welcome(Message):
    proof: str


class Refusal(Message):
    """The agent's proof is wrong: it belongs to another job."""


class JobRequest(Message):
    command: str
    """A built-in command's name, or the absolute path of a script."""
    options: dict[str, Any]
    launch_arguments: dict[str, Any]
    folder: str
    environment: dict[str, str]
    device: str
    log_dir: str | None
    terminal: list[int] | None
    """The columns and lines of the terminal that shows the output, if one does."""
    modules: list[str] = field(default_factory=list)
    """The modules that the fork server imports for the ranks."""
    changes: dict[str, Any] = field(default_factory=dict)


class Spawn(Message):
    """Asks the fork server for a child, with the variables that differ from its own."""

    environment: dict[str, str]


class Spawned(Message):
    pid: int | None
    """The child's id. None means that the fork server itself is ready."""


class Exited(Message):
    pid: int
    status: int


class CountDevices(Message):
    device: str


class Ready(Message):
    devices: int | None
    """The host's device count. None on CPU, where any number of processes may run."""


class OpenStore(Message):
    """Asks the first host to listen for the TCP store, through which the ranks meet."""

    address: str | None
    port: int


class ServeStore(Message):
    ranks: int


class StoreIsOpen(Message):
    port: int


class StartRanks(Message):
    slots: list[int]
    on_gpus: bool
    first_rank: int
    world_size: int
    host_name: str
    host_index: int
    host_count: int
    store_address: str
    store_port: int
    changes: dict[str, Any] = field(default_factory=dict)
    """Keys that keep the batch on another number of ranks."""
    saved_step: int = 0


class ConsoleOutput(Message):
    stream: str
    text: str
    """The bytes, decoded as Latin-1."""


class RequestHeartbeat(Message):
    pass


class Heartbeat(Message):
    """A rank's answer to its agent."""

    is_watched: bool = False
    has_progressed: bool = False
    """Whether its main thread has run Python, and is not overdue."""
    cpu_is_work: bool = True
    io_is_work: bool = True
    is_in_storage: bool = False
    remote_bytes: int = 0
    uses_gpu: bool = False
    compiles_natively: bool = False
    """Whether it has XLA's or Neuron's compiler, which does not show on the Python stack."""


class HostHeartbeat(Message):
    has_worked: bool
    stopped: list[str]
    waiting_for_storage: list[str]


class DumpCollectives(Message):
    """Asks each agent, and then its ranks, for their flight recorders."""

    log_dir: str | None = None


class CollectiveRecord(Message):
    """A summary of a rank's flight recorder, by the names of its process groups."""

    entered: dict[str, int]
    """The number of the latest collective."""
    pending: dict[str, tuple[int, str]]
    """The number and the name of the earliest that has not finished."""


class DumpStacks(Message):
    pass


class Stacks(Message):
    ranks: list[tuple[int, str, str, dict[str, Any] | None]]
    """Each rank's number, name, thread stacks and `CollectiveRecord`, if it sent one."""


class Signal(Message):
    """A signal for the agent to forward to its ranks, which then save and stop."""

    number: int


class Failure(Message):
    text: str
    status: int
    may_be_secondary: bool = False
    """True for an exception, which may be only a broken connection to a rank that died."""
    is_final: bool = False
    """True if a restart would not help."""
    fingerprint: str = ""
    """Identifies the error. The same one twice in a row is not restarted."""
    signal: int = 0
    """The stop signal that the launcher received, or if `is_relayed`, that an agent did."""
    is_relayed: bool = False
    host: int | None = None
    """The index of the host that caused it, if one did."""

    def result(self) -> "JobResult":
        return JobResult(self.status, self.text, signal=self.signal)


class Finished(Message):
    """All of a host's ranks have ended by themselves."""


class StopRanks(Message):
    """Ends each `StartRanks`. The agent can then be given another."""

    at_once: bool = False


class Stopped(Message):
    pass


class JobResult(Message):
    """How the job ended. The last message."""

    status: int = 0
    text: str = ""
    is_halt: bool = False
    """True if training stopped early on request."""
    wants_requeue: bool = False
    is_regrouping: bool = False
    """True if the job continues, and the peers of a rendezvous must reconnect."""
    signal: int = 0
    """The signal that stopped the job without a save."""


def hardware_error(text: str) -> str | None:
    match = _HARDWARE_ERROR.search(text)
    return match[0] if match else None
