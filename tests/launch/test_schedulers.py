"""The ways in which Slurm and Kubeflow start a job. Character devices stand in for Slurm's GPUs."""

import os
import resource
import shlex
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.config.launch import RankInfo
from megatron.errors import UserError
from megatron.mpu import startup
from tests.launch.cluster import NODES
from tests.launch.running import through
from tests.support.harness import ROOT, run_script

SAYS = "import os, socket\nprint(socket.gethostname(), *map(os.environ.get, {names!r}))"
PLACE = SAYS.format(names=["RANK", "LOCAL_RANK", "WORLD_SIZE"])
TWO_BY_TWO = ["node1 0 0 4", "node1 1 1 4", "node2 2 0 4", "node2 3 1 4"]


def lines(result):
    status, output, errors = result
    assert status == 0, errors + output
    return sorted(line.strip() for line in output.splitlines() if line.startswith("node"))


@through("slurm")
@pytest.mark.parametrize(
    ("request_", "visible"),
    [
        (["--nodes=2", "--ntasks-per-node=4", "--gpus-per-task=1"], ["0,1,2,3"] * 2),
        (["--nodes=2", "--exclusive"], ["0,1,2,3"] * 2),
        pytest.param(["--nodes=2", "--gres=gpu:2"], ["0,1"] * 2, marks=pytest.mark.slow),
        pytest.param(["--nodes=2", "--gpus=7"], ["0,1,2"] * 2, marks=pytest.mark.slow),
        pytest.param(["--ntasks=4", "--gpus-per-task=1"], ["0,1,2,3"], marks=pytest.mark.slow),
        pytest.param(["--nodes=1", "--exclusive"], ["0,1,2,3"], marks=pytest.mark.slow),
    ],
)
def test_each_host_gets_all_its_gpus(running, job, request_, visible):
    arguments = job(SAYS.format(names=["CUDA_VISIBLE_DEVICES"]), num_gpus=1)
    line = shlex.join(map(str, [sys.executable, ROOT / "deepy.py", *arguments]))
    command = ["sbatch", "--output=out", *request_, f"--wrap={line}; echo $? > status"]
    running.end(running.cluster.start("head", *command, cwd=running.folder))
    status = running.wait_for_file("status")
    seen = lines((int(status), (running.folder / "out").read_text(), ""))
    assert sorted(line.split()[1] for line in seen) == visible


@pytest.mark.slow
@through("slurm")
def test_hosts_that_deepy_asks_slurm_for_come_with_their_gpus(running, job):
    keys = {"num_gpus": 1, "hostfile": "hosts", "launcher": "slurm"}
    result = running.end(running.start(job(SAYS.format(names=["CUDA_VISIBLE_DEVICES"]), **keys)))
    assert lines(result) == ["node1 0,1,2,3", "node2 0,1,2,3"]


@through("slurm")
def test_one_task_on_each_host_runs_all_of_that_hosts_ranks(running, job):
    srun = ["srun", "--nodes=2", "--ntasks-per-node=1"]
    assert lines(running.end(running.start(job(PLACE), under=srun))) == TWO_BY_TWO


@through("slurm")
def test_a_command_typed_in_an_srun_shell_waits_for_no_other_task(running, job):
    """The tasks of an srun that is given there are ranks as usual."""
    code = "from megatron.config.launch import *; print('node', RankInfo.from_environment().rank)"
    typed = [
        [sys.executable, ROOT / "deepy.py", *job(PLACE)],
        ["srun", "--overlap", "--ntasks=2", "env", "-C", ROOT, sys.executable, "-c", code],
    ]
    script = " && ".join(f"{shlex.join(map(str, words))} >> out" for words in typed)
    (running.folder / "typed.sh").write_text(f'[ "$SLURM_PROCID" != 0 ] || {{ {script}; }}; exit\n')
    terminal, theirs = os.openpty()
    command = ["srun", "--nodes=1", "--ntasks=4", "--pty", "sh", "typed.sh"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    status, *_ = running.end(running.cluster.start("head", *command, cwd=running.folder, **streams))
    os.close(theirs)
    os.close(terminal)
    seen = lines((status, (running.folder / "out").read_text(), ""))
    assert seen == ["node 0", "node 1", "node1 0 0 2", "node1 1 1 2"]


def pytorch_job(pod):
    return {"MASTER_ADDR": "node1", "MASTER_PORT": "23456", "RANK": str(pod), "WORLD_SIZE": "2"}


def with_torchruns_variables(pod):
    return pytorch_job(pod) | {"WORLD_SIZE": "4", "PET_NNODES": "2", "PET_NODE_RANK": str(pod)}


@through("rendezvous")
@pytest.mark.parametrize("variables", [pytorch_job, with_torchruns_variables])
def test_kubeflows_pods_train_together(running, job, variables, monkeypatch):
    arguments = job(PLACE)
    pods = [running.start(arguments, host, env=variables(n)) for n, host in enumerate(NODES)]
    assert [line for pod in pods for line in lines(running.end(pod))] == TWO_BY_TWO
    monkeypatch.setattr(os, "environ", variables(1))
    assert RankInfo.from_environment() == RankInfo(1, 0, 2)  # where train.py is the pod's command
    monkeypatch.setattr(os, "environ", pytorch_job(0) | {"SLURM_JOB_ID": "1"})
    assert RankInfo.from_environment() == RankInfo()


@pytest.mark.slow
@through("slurm")
def test_doctor_says_how_to_show_each_task_its_neighbours_gpus(running):
    def advises(*flags):
        srun = ["srun", "--nodes=1", "--ntasks=2", "--gpus-per-task=1", *flags]
        status, output, errors = running.end(
            running.start(["doctor", "--set", "device=cpu"], under=srun)
        )
        assert status == 0, errors
        return "Add --gpu-bind=none" in output

    assert (advises(), advises("--gpu-bind=none")) == (True, False)


def test_nccl_is_given_its_device_and_its_failure_under_slurm_is_explained(monkeypatch):
    """A mock stands in for NCCL."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "CUDA_VISIBLE_DEVICES": "0"}
    monkeypatch.setattr(os, "environ", step)
    monkeypatch.setattr(dist, "init_process_group", init := mock.Mock())
    failure = dist.DistBackendError("invalid device ordinal")
    monkeypatch.setattr(dist, "barrier", mock.Mock(side_effect=failure))
    with pytest.raises(UserError, match=r"--gpu-bind=none.*invalid device ordinal"):
        startup._meet(RankInfo(), "nccl", torch.device("cuda", 0))
    assert init.call_args.kwargs["device_id"] == torch.device("cuda", 0)


CROWD = """
import os, resource
from datetime import timedelta
from torch.distributed import TCPStore
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
clients = [TCPStore(*where, timeout=timedelta(seconds=60)) for _ in range(1100)]
print([client.add("ranks", 1) for client in clients][-1])
"""


def limited(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
def test_the_store_takes_more_ranks_than_the_usual_limit_on_open_files(job, tmp_path):
    """One process opens the connections of all."""
    options = {"cwd": tmp_path, "preexec_fn": limited(1024, 4096)}
    result = run_script("deepy.py", *job(CROWD, num_gpus=1), **options)
    assert (result.returncode, result.stdout) == (0, "1100\n"), result.stderr


def test_a_hard_limit_that_is_too_low_is_named(job, tmp_path):
    result = run_script("deepy.py", *job(""), cwd=tmp_path, preexec_fn=limited(60, 60))
    assert (result.returncode, "Raise `ulimit -Hn`" in result.stderr) == (2, True)
