"""Hosts that start by themselves, with one command, and meet at `master_addr`."""

import hashlib
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from megatron import network
from megatron.config import LaunchConfig, Settings
from megatron.config.launch import DEFAULT_PORT, without_places
from megatron.config.root import lift_nested_aliases
from megatron.errors import UserError
from megatron.launch import admission
from megatron.launch.channel import Channel

_RETRY_SECONDS = 0.5
_SECRET = "DEEPY_JOB_SECRET"


def job_key(command: str, settings: Settings) -> str:
    """A hash of what the hosts of one job have in common, by which they recognise one another."""
    values = lift_nested_aliases(settings).values
    shared = {
        key: value
        for key, value in values.items()
        if value is not None and (key == "num_nodes" or key not in LaunchConfig.model_fields)
    }
    script = Path(command).read_bytes().hex() if Path(command).is_absolute() else command
    # Without a secret, two jobs may differ in nothing but where they save or what they read.
    data = values.get("train_data_paths") or [values.get("data_path")]
    names = [Path(str(path)).name for path in data] if isinstance(data, list) else None
    own = os.environ.get(_SECRET) or [values.get("save"), names]
    text = json.dumps([script, without_places(shared), own], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _meeting_address(launch: LaunchConfig) -> str:
    if address := launch.master_addr or os.environ.get("MASTER_ADDR"):
        return address
    raise UserError(
        f"num_nodes is {launch.num_nodes}, but nothing says where the hosts are. Name a hostfile, "
        "run inside a Slurm allocation, or set master_addr and run this command on each host."
    )


def meet(launch: LaunchConfig, key: str, may_lead: bool = True) -> socket.socket | Channel:
    """A listening socket on the first host, and on the others a channel to it."""
    address = _meeting_address(launch)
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
            with suppress(OSError):  # of several commands on that machine, the first listens
                return network.listen(bound, port)
        try:
            with suppress(OSError):
                return admission.call(address, port, key, node_rank=node_rank)
        except admission.TurnedAway:
            raise UserError(
                f"the job at master_addr ({address}), port {port}, is another one: its command, "
                f"script, config, save folder or {_SECRET} differs from this host's. Give each "
                "job a master_port of its own, and all hosts of one job the same of those."
            ) from None
        if time.monotonic() > deadline:
            raise UserError(
                f"nothing answered at master_addr ({address}), port {port}, within launch_timeout "
                f"({launch.launch_timeout:g} s). Start this command on that host too. If the "
                "address is not the first host's own, give that host node_rank 0."
            )
        time.sleep(_RETRY_SECONDS)


def _number(variable: str, limit: int) -> int | None:
    text = os.environ.get(variable)
    if text and not (text.isdecimal() and int(text) < limit):
        raise UserError(f"{variable} is {text!r}; it must be a number below {limit}")
    return int(text) if text else None
