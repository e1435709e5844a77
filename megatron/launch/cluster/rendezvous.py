"""The rendezvous: each host runs the same command, and they meet at `master_addr`."""

import hashlib
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megatron.config import LaunchConfig, Settings, build_section
from megatron.config.launch import (
    DEFAULT_PORT,
    is_typed_in_srun_shell,
    kubeflow_pod,
    without_rank_variables,
)
from megatron.config.parsing.neox_keys import WITHOUT_EFFECT
from megatron.config.schema import SECTIONS
from megatron.errors import UserError
from megatron.launch.ipc import handshake
from megatron.launch.ipc.channel import Channel
from megatron.runtime import network, slurm

SECRET_VARIABLE = "DEEPY_JOB_SECRET"
_TOKEN_FILE = ".rendezvous"
_RETRY_SECONDS = 0.5


class JobKeys:
    """Hashes of the command, the config, and a value that only this job has.

    That is the secret, if one is set. Otherwise it is the names of `save` and the training data,
    or, for a host that has other names for them, a token that the first host leaves in `save`.
    """

    def __init__(self, command: str, settings: Settings, trains: bool) -> None:
        values = _resolved(settings)
        script = Path(command).read_bytes().hex() if Path(command).is_absolute() else command
        self._job = [script, without_rank_variables(values)]
        save, secret = values.get("save"), os.environ.get(SECRET_VARIABLE)
        data = values.get("train_data_paths") or [values.get("data_path")]
        names = [Path(str(path)).name for path in data] if isinstance(data, list) else None
        self._own = self._key(secret or [save, names])
        has_folder = trains and not secret and save and "://" not in str(save)
        self._token_file = Path(str(save), _TOKEN_FILE) if has_folder else None

    @contextmanager
    def offered(self) -> Iterator[list[str]]:
        """The keys that the first host accepts while it waits for the others."""
        if not self._token_file:
            yield [self._own]
            return
        token = handshake.new_key()
        with suppress(OSError):  # the ranks explain a folder that cannot be written
            self._token_file.parent.mkdir(parents=True, exist_ok=True)
            self._token_file.write_text(token)
        try:
            yield [self._own, self._key(token)]
        finally:
            with suppress(OSError):
                self._token_file.unlink()

    def to_try(self) -> Iterator[str]:
        """The keys that other hosts try. The token is read after a refusal, when it must exist."""
        yield self._own
        if self._token_file:
            with suppress(OSError, ValueError):
                yield self._key(self._token_file.read_text())

    def _key(self, own: object) -> str:
        text = json.dumps([self._job, own], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()


def _resolved(settings: Settings) -> dict[str, Any]:
    """The config with defaults filled in, so that two spellings are equal, less launch keys."""
    values = dict(settings.values)
    for section in set(SECTIONS.values()) - {LaunchConfig}:
        with suppress(UserError):  # a checkpoint or a script may still complete it
            values |= build_section(section, settings).model_dump(mode="json")
    may_differ = WITHOUT_EFFECT | (LaunchConfig.model_fields.keys() - {"num_nodes"})
    return {k: v for k, v in values.items() if v is not None and k not in may_differ}


def with_schedulers_hosts(launch: LaunchConfig) -> LaunchConfig:
    """Switch to a rendezvous if a scheduler has started this command once on each host."""
    keys = {} if "LOCAL_RANK" in os.environ else _kubeflow() or _mpi() or _slurm(launch)
    if keys.get("num_nodes", 1) < 2 or launch.launcher == "rendezvous":
        return launch
    if launch.num_nodes not in (-1, 0, keys["num_nodes"]):
        raise UserError(
            f"num_nodes is {launch.num_nodes}, but this command was started on "
            f"{keys['num_nodes']} hosts. Make the two agree, or remove the key."
        )
    unset = {key: value for key, value in keys.items() if getattr(launch, key) is None}
    return launch.model_copy(
        update=unset | {"launcher": "rendezvous", "num_nodes": keys["num_nodes"]}
    )


def _kubeflow() -> dict[str, Any]:
    if not (pod := kubeflow_pod()):
        return {}
    keys = {"node_rank": pod[0], "num_nodes": pod[1], "master_addr": os.getenv("PET_MASTER_ADDR")}
    return keys | _numbers(master_port="PET_MASTER_PORT")


def _mpi() -> dict[str, Any]:
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") != "1":
        return {}
    return _numbers(num_nodes="OMPI_COMM_WORLD_SIZE", node_rank="OMPI_COMM_WORLD_RANK")


def _slurm(launch: LaunchConfig) -> dict[str, Any]:
    keys = _numbers(num_nodes="SLURM_STEP_NUM_NODES", node_rank="SLURM_NODEID")
    hosts = keys.get("num_nodes", 1)
    if hosts < 2 or os.environ.get("SLURM_STEP_NUM_TASKS") != str(hosts):
        return {}
    if is_typed_in_srun_shell():
        return {}
    if not (launch.master_addr or os.environ.get("MASTER_ADDR")):
        keys["master_addr"] = slurm.host_names(os.environ["SLURM_STEP_NODELIST"])[0]
    return keys


def _numbers(**variables: str) -> dict[str, Any]:
    """Each key with its variable's number. Empty unless all of them hold one."""
    texts = {key: os.environ.get(name, "") for key, name in variables.items()}
    if not all(text.isdecimal() for text in texts.values()):
        return {}
    return {key: int(text) for key, text in texts.items()}


def meet(launch: LaunchConfig, keys: JobKeys, may_lead: bool = True) -> socket.socket | Channel:
    """A listening socket on the first host, and on the others a channel to it."""
    if not (address := launch.master_addr or os.environ.get("MASTER_ADDR")):
        raise UserError(
            f"num_nodes is {launch.num_nodes}, but nothing says where the hosts are. Name a "
            "hostfile, run inside a Slurm allocation, or set master_addr and run this command on "
            "each host."
        )
    port = launch.master_port or _number("MASTER_PORT", 2**16) or DEFAULT_PORT
    node_rank = launch.node_rank
    if node_rank is None:
        node_rank = _number("NODE_RANK", launch.num_nodes)
    bound = address if network.is_loopback(address) else None
    if node_rank == 0:
        return network.listen_or_explain(bound, port)
    deadline = time.monotonic() + launch.launch_timeout
    while True:  # in Kubernetes, a name resolves only once its pod runs
        if may_lead and node_rank is None and network.is_own(address):
            with suppress(UserError):  # of several commands on that machine, the first listens
                return network.listen_or_explain(bound, port)
        with suppress(OSError):
            return _connect(address, port, keys, node_rank)
        if time.monotonic() > deadline:
            raise UserError(
                f"nothing answered at master_addr ({address}), port {port}, within launch_timeout "
                f"({launch.launch_timeout:g} s). Start this command on that host too. If the "
                "address is not the first host's own, give that host node_rank 0."
            )
        time.sleep(_RETRY_SECONDS)


def _connect(address: str, port: int, keys: JobKeys, node_rank: int | None) -> Channel:
    for key in keys.to_try():
        with suppress(handshake.HandshakeRefused):
            return handshake.connect(address, port, key, node_rank=node_rank)
    raise UserError(
        f"the job at master_addr ({address}), port {port}, is a different job: its command, "
        f"script, config, save folder or {SECRET_VARIABLE} differs from this host's. Make these "
        "the same on all hosts of one job, and give each job its own master_port."
    )


def _number(variable: str, limit: int) -> int | None:
    text = os.environ.get(variable)
    if text and not (text.isdecimal() and int(text) < limit):
        raise UserError(f"{variable} is {text!r}; it must be a number below {limit}")
    return int(text) if text else None
