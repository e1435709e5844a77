"""Recognising a scheduler that has started this same command once on each host."""

import os
from typing import Any

from megatron.config import LaunchConfig
from megatron.config.launch import is_typed_in_srun_shell, kubeflow_pod
from megatron.errors import UserError
from megatron.runtime import slurm


def with_schedulers_hosts(launch: LaunchConfig) -> LaunchConfig:
    """Such commands meet in a rendezvous, and each runs the ranks of its own host."""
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
