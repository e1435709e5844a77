"""Jobs on several hosts, through real sshd, mpirun and Slurm."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.launch.cluster import ADDRESSES, NODES
from tests.launch.running import through
from tests.support.harness import ROOT, column, read_metrics, train, write_config

# Each rank says who it is, starts a child of its own, and stays until it is told how to end.
SCRIPT = """
import json, os, pathlib, socket, subprocess, sys, time
rank = os.environ["RANK"]
subprocess.Popen(["sleep", "1000"])
print("hello from", rank)
print("a warning", file=sys.stderr)
seen = dict(os.environ, host=socket.gethostname(), cpus=len(os.sched_getaffinity(0)))
pathlib.Path("partial" + rank).write_text(json.dumps(seen))
os.rename("partial" + rank, "seen" + rank)
while not os.path.exists("order"):
    time.sleep(0.05)
exec(pathlib.Path("order").read_text())
"""
AWKWARD = "a b'c\" $(touch made) `touch made` %h;\nsecret-é"


def one_error(errors):
    [message] = re.findall(r"^error: .*", errors, re.MULTILINE | re.DOTALL)
    assert message.count("error: ") == 1
    return message


@through("pdsh", "openmpi", "slurm")
def test_ranks_get_their_places_and_variables_and_a_log_each(running, launcher, job, tmp_path):
    (tmp_path / ".deepspeed_env").write_bytes(b"\xef\xbb\xbf# mine\r\nFROM_FILE='x $y'\r\n")
    names = [
        "NCCL_A",
        "FI_B",
        "NEURON_C",
        "XLA_D",
        "MY_E",
        "AWS_F",
        "HF_G",
        "OFI_NCCL_H",
        "TRITON_I",
    ]
    sent = dict.fromkeys(names, AWKWARD)
    arguments = job(SCRIPT, hostfile="hosts", launcher=launcher, forward_env=["MY_*"])
    process = running.start([*arguments, "--set", "wandb_team=secret-"], env=sent | {"OTHER": "1"})
    ranks = running.ranks(4, process)
    lines = running.cluster.command_lines().values()
    assert [line for line in lines if "secret-" in line and "deepy.py" not in line] == []
    running.order()
    status, output, errors = running.end(process)

    assert (status, errors) == (0, "a warning\n")
    assert sorted(output.splitlines()) == [f"hello from {rank}" for rank in range(4)]
    for number, (rank, host) in enumerate(zip(ranks, ["node2"] * 2 + ["node1"] * 2, strict=True)):
        expected = sent | {
            "host": host,
            "LOCAL_RANK": str(number % 2),
            "WORLD_SIZE": "4",
            "MASTER_ADDR": ADDRESSES["node2"],
            "GLOO_SOCKET_IFNAME": "eth0",
            "FROM_FILE": "x $y",
            "PATH": running.cluster.environment["PATH"],
            "cpus": int(running.cluster.shell(host, "nproc")),
        }
        assert {key: rank.get(key) for key in expected} == expected
        assert ("OTHER" in rank) == (launcher == "slurm")
        first, *log = (tmp_path / f"logs/rank{number}.log").read_text().splitlines()
        assert f"rank {number} on {host} is process" in first
        assert sorted(log) == ["a warning", f"hello from {number}"]
    assert not list(tmp_path.parent.rglob("made"))


@through("ssh", "openmpi", "slurm")
def test_nothing_outlives_a_killed_launcher(running, launcher, job):
    process = running.start(job(SCRIPT, hostfile="hosts", launcher=launcher))
    running.ranks(4, process)
    running.kill("head", str(ROOT / "deepy.py"))
    running.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("code", "status", "pattern"),
    [
        ("1 / 0", 1, r"rank 3 on node1 failed:\nTraceback.*ZeroDivisionError: division by zero"),
        ("sys.exit('my reason')", 1, r"rank 3 on node1 exited with status 1\n.*my reason"),
        (
            "import psutil; psutil.Process().parents()[1].kill()",
            1,
            r"lost the host node1: .*killed",
        ),
    ],
)
def test_one_failure_on_another_host_is_the_one_message(running, job, code, status, pattern):
    process = running.start(job(SCRIPT, hostfile="hosts", launcher="ssh"))
    running.ranks(4, process)
    running.order(f"if rank == '3': {code}\ntime.sleep(1000)")
    result = running.end(process)
    assert result[0] == status
    assert re.fullmatch(rf"error: {pattern}\n", one_error(result[2]), re.DOTALL)


def test_a_job_outlives_its_ssh_connections_and_runs_on_the_launchers_host_too(running, job):
    (running.folder / "hosts").write_text("head slots=4\nnode1 slots=1\nroot@alias slots=3\n")
    keys = {"launcher": "ssh", "num_gpus": None, "exclude": "head:0,1,2@node1"}
    process = running.start(job(SCRIPT, hostfile="hosts", **keys))
    ranks = running.ranks(4, process)
    assert [rank["host"] for rank in ranks] == ["head", "node2", "node2", "node2"]
    assert {rank["MASTER_ADDR"] for rank in ranks} == {ADDRESSES["head"]}
    running.kill("head", "ssh")
    running.order("print('still here')")
    status, output, _ = running.end(process)
    assert (status, output.count("still here")) == (0, 4)


@through("ssh", "openmpi", "slurm")
def test_deepy_and_the_job_may_be_at_any_path(running, launcher, job, tmp_path):
    place = tmp_path / "a b'c\" $(touch made) $HOME %h"
    shutil.copytree(ROOT / "megatron", place / "megatron")
    shutil.copy(ROOT / "deepy.py", place)
    (place / "env").symlink_to(sys.prefix)
    python, running.folder = place / "env/bin/python", place
    code = "import megatron, os, sys; print(megatron.__file__, os.getcwd(), sys.executable)"
    keys = {"hostfile": str(tmp_path / "hosts"), "launcher": launcher, "log_dir": str(place / "l")}
    script, config = job(code, num_gpus=1, **keys)
    command = [python, place / "deepy.py", tmp_path / script, shutil.move(config, place)]
    result = running.end(running.cluster.start("head", *command, cwd=place))
    assert result == (0, f"{place}/megatron/__init__.py {place} {python}\n" * 2, "")
    assert (place / "l/rank1.log").exists()
    assert not list(tmp_path.parent.rglob("made"))


@through("ssh", "openmpi")
def test_a_host_that_cannot_be_reached_is_named(running, launcher, job):
    (running.folder / "hosts").write_text("node1 slots=2\nabsent slots=2\n")
    status, _, errors = running.end(running.start(job("", hostfile="hosts", launcher=launcher)))
    assert status == 2
    assert "Could not resolve hostname absent" in one_error(errors)


def test_the_config_need_not_be_on_the_hosts_but_the_folder_must(running, job):
    script, config = job(
        "from megatron.config.parsing.command_line import parse_settings\n"
        "print(parse_settings(None).values['seed'])",
        hostfile=str(running.folder / "hosts"),
        launcher="ssh",
        num_gpus=1,
    )
    shutil.move(config, running.cluster.disk("head") / "job.yml")
    arguments = [running.folder / script, running.cluster.local / "job.yml", "--set", "seed=7"]
    assert running.end(running.start(arguments)) == (0, "7\n7\n", "")
    (running.cluster.disk("head") / "only").mkdir()
    running.folder = running.cluster.local / "only"
    status, _, errors = running.end(running.start(arguments))
    assert status == 2
    assert re.match(r"error: node\d cannot enter .*only: No such file", one_error(errors))


@through("slurm")
def test_inside_an_allocation_that_is_shaped_for_one_task_a_gpu(running, job):
    salloc = ["salloc", "--quiet", "--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=2"]
    running.order()
    status, output, errors = running.end(running.start(job(SCRIPT), under=salloc))
    assert (status, errors, output.count("hello")) == (0, "a warning\n", 4)
    assert [rank["host"] for rank in running.ranks(4)] == ["node1", "node1", "node2", "node2"]


@through("slurm")
def test_the_sbatch_script_and_scancel(running, job):
    command = ["sbatch", "--parsable", "--nodes=2", ROOT / "tools/deepy.sbatch", *job(SCRIPT)]
    (running.folder / "deepy.py").symlink_to(ROOT / "deepy.py")
    number = running.end(running.cluster.start("head", *command, cwd=running.folder))[1].strip()
    ranks = running.ranks(4)
    assert [rank["host"] for rank in ranks] == ["node1", "node1", "node2", "node2"]
    assert {rank["MASTER_ADDR"] for rank in ranks} == {ADDRESSES["node1"]}
    running.cluster.shell("head", f"scancel {number}")
    running.assert_nothing_is_left()
    output = (running.folder / f"deepy-{number}.out").read_text()
    assert output.count("hello") == 4
    assert len(re.findall(r"^error: .*SIGTERM", output, re.MULTILINE)) == 1


@through("rendezvous")
@pytest.mark.parametrize("node_ranks", [{}, {"head": "2", "node1": "1", "node2": "0"}])
def test_hosts_meet_at_an_address(running, job, node_ranks):
    arguments = job(SCRIPT, num_nodes=3, num_gpus=1, master_addr="node2")
    processes = [
        running.start(arguments, host, env={"NODE_RANK": node_ranks.get(host, "")})
        for host in ADDRESSES
    ]
    ranks = running.ranks(3, *processes)
    order = ["node2", "node1", "head"] if node_ranks else ["node2", "head", "node1"]
    assert [rank["host"] for rank in ranks] == order
    assert {(r["MASTER_ADDR"], r["GLOO_SOCKET_IFNAME"]) for r in ranks} == {("10.77.0.12", "eth0")}
    running.order("sys.exit(7) if rank == '2' else time.sleep(1000)")
    for status, _, errors in map(running.end, processes):
        assert status == 7
        assert one_error(errors).startswith(f"error: rank 2 on {order[2]} exited with status 7")


@through("rendezvous")
def test_a_rendezvous_ends_with_its_first_host_or_its_time(running, job):
    arguments = job(SCRIPT, num_nodes=2, master_addr="node1")
    for host, pattern in [("node1", "only 1 of num_nodes"), ("node2", "nothing answered at")]:
        status, _, errors = running.end(
            running.start([*arguments, "--set", "launch_timeout=1"], host)
        )
        assert (status, pattern in one_error(errors)) == (2, True)
    first, second = (running.start(arguments, host) for host in NODES)
    running.ranks(4, first, second)
    running.kill("node1", str(ROOT / "deepy.py"))
    status, _, errors = running.end(second)
    assert (status, errors.startswith("error: lost the first host")) == (1, True)


WAYS_TO_TRAIN = {
    "ssh": (["head"], [], {"hostfile": "hosts", "launcher": "ssh"}),
    "rendezvous": (NODES, [], {"num_nodes": 2, "master_addr": "node1"}),
    # These two start train.py as the ranks.
    "slurm": (["head"], ["srun", "--nodes=2", "env", "GLOO_SOCKET_IFNAME=eth0"], {}),
    "openmpi": (
        ["head"],
        ["mpirun", "--allow-run-as-root", "-H", "node1,node2", "-x", "GLOO_SOCKET_IFNAME=eth0"],
        {"master_addr": "node1"},
    ),
}


@through(*(pytest.param(way, marks=[pytest.mark.slow] * (way != "ssh")) for way in WAYS_TO_TRAIN))
def test_two_hosts_with_their_own_data_train_to_one_hosts_losses(running, launcher, tiny, tmp_path):
    expected = train(tiny | {"log_dir": str(tmp_path / "expected")})
    cluster, data = running.cluster, Path(tiny["data_path"])
    for host in NODES:
        (cluster.disk(host) / launcher).mkdir()
        for path in data.parent.glob(f"{data.name}.*"):
            shutil.copy(path, cluster.disk(host) / launcher)
    hosts, under, where = WAYS_TO_TRAIN[launcher]
    keys = {"data_path": str(cluster.local / launcher / data.name), "save": "save", "num_gpus": 1}
    config = write_config(tmp_path / "a.yml", tiny | keys | where)
    program = [ROOT / "train.py"] if under else [ROOT / "deepy.py", "train.py"]
    command = [*under, sys.executable, *program, config]
    processes = [cluster.start(host, *command, cwd=tmp_path) for host in hosts]
    for status, _, errors in map(running.end, processes):
        assert status == 0, errors
    actual = read_metrics(tiny["log_dir"])
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)
    assert (tmp_path / "save/latest").read_text() == "global_step10"
    assert all(any((cluster.disk(host) / launcher).glob("index_cache/*.npy")) for host in NODES)
