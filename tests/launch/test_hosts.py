import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config import LaunchConfig, ParallelConfig, Settings
from megatron.errors import UserError
from megatron.launch.cluster.hosts import (
    Host,
    assign_slots,
    available_hosts,
    chosen,
    planned_world_size,
    this_host,
)
from megatron.launch.cluster.starters import Route
from megatron.launch.environment import forwarded, rank_environments, usable_devices
from megatron.launch.ipc.messages import StartRanks

THREE = "# ours\r\n\r\na  slots=4 # new\r\nB SLOTS = 4\r\nme@c slots=2\r\n"


@pytest.fixture(autouse=True)
def no_cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("SLURM_JOB_NODELIST", "DLTS_HOSTFILE", "DS_ENV_FILE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "three").write_bytes(THREE.encode("utf-8-sig"))


def slots(gpus, **keys):
    launch = LaunchConfig(**keys)
    hosts = available_hosts(launch) or chosen([this_host()], launch)
    hosts = hosts[: keys.get("num_nodes")]
    assigned = assign_slots(
        hosts, [gpus] * len(hosts), launch, ParallelConfig(model_parallel_size=2)
    )
    return (
        assigned[0]
        if hosts[0].has_our_name
        else dict(zip([h.name for h in hosts], assigned, strict=True))
    )


def test_processes_on_this_host(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("localhost slots=4")
    assert slots(None) == slots(None, hostfile="/mock_path") == [0, 1]
    assert slots(None, num_gpus=4) == slots(8, num_gpus=4) == slots(4) == [0, 1, 2, 3]
    assert slots(8, hostfile="hosts", exclude="localhost:1,2") == [0, 3]
    assert slots(8, include="localhost:6,2") == [2, 6]
    for name, value in [("JOB_NODELIST", "n[1-4]"), ("JOB_NUM_NODES", "4")]:
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    assert slots(2, num_nodes=1) == [0, 1]


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("a\nb # the new one\n", {"a": 8, "b": 8}),
        ("a slots=2\nb\n", {"a": 2, "b": 8}),
        ("a max_slots=4\nb\tmax-slots=8 slots=2\n", {"a": 4, "b": 2}),
        ("a:2\nme@10.0.0.2:4\n", {"a": 2, "me@10.0.0.2": 4}),
        ("a\nb\nA\nb\nb\nb\n", {"a": 2, "b": 4}),
        ("fd00::1\nfd00::2 slots=2\n", {"fd00::1": 8, "fd00::2": 2}),
    ],
)
def test_the_hostfiles_of_open_mpi_mpich_and_pbs(tmp_path, text, counts):
    for saved in (text.encode(), text.replace("\n", "\r\n\r\n").encode("utf-8-sig")):
        (tmp_path / "hosts").write_bytes(saved)
        assert {name: len(used) for name, used in slots(8, hostfile="hosts").items()} == counts
        assert slots(8, hostfile="hosts", num_gpus=2) == {name: [0, 1] for name in counts}


def test_hosts_and_slots_are_chosen_as_in_deepspeed():
    four, two = [0, 1, 2, 3], [0, 1]
    assert slots(8, hostfile="three") == {"a": four, "B": four, "me@c": two}
    assert slots(8, hostfile="three", num_nodes=2, num_gpus=2) == {"a": two, "B": two}
    assert slots(8, hostfile="three", include="c@b:3,1") == {"B": [1, 3], "me@c": two}
    assert slots(8, hostfile="three", exclude="a@b:0,1", num_nodes=1) == {"B": [2, 3]}
    assert slots(8, hostfile="three", exclude="c:0,1") == {"a": four, "B": four}


@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        ({}, None),
        ({"num_nodes": 4}, None),
        ({"num_gpus": 4}, 4),
        ({"num_nodes": 4, "num_gpus": 8, "hostfile": "absent"}, 32),
        ({"hostfile": "three", "exclude": "a:0"}, 9),
    ],
)
def test_the_rank_count_without_the_hosts(keys, ranks):
    assert planned_world_size(Settings().updated(keys, "the test")) == ranks


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_gpus": 8}, "num_gpus is 8.* 4 GPUs"),
        ({"include": "localhost:5"}, "4 GPUs"),
        ({"exclude": "localhost"}, "leaves no host"),
        ({"hostfile": "absent"}, "hostfile: cannot read absent"),
        ({"include": "worker-0@worker-1"}, "include names worker-0, but the hostfile"),
        ({"hostfile": "three", "include": "a:one"}, "write it as host1@host2:0,1"),
        ({"hostfile": "three", "include": "a:0@a:1"}, "names a, twice"),
        ({"hostfile": "three", "exclude": "c:2"}, "slot 2 of me@c, which has slots=2"),
        ({"hostfile": "three", "num_nodes": 4}, "num_nodes is 4, but three leaves 3"),
        ({"hostfile": "three", "num_gpus": 4}, "num_gpus is 4.* on me@c"),
        ({"hostfile": "three", "exclude": "a:0@b:0"}, "a would run 3 ranks.* span two hosts"),
    ],
)
def test_what_is_not_there_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        slots(4, **keys)


@pytest.mark.parametrize(
    "line",
    [
        *("b slots=0", "b slots=99999", "b:0", "b slots=4 max_slots=2", "b slots=1 slots=2"),
        *("-oProxyCommand=x slots=1", "-oProxyCommand=x", "b;c slots=1", "b 8", "b,c", "b slots="),
        *("A slots=1", "a", "b:2 slots=2"),
    ],
)
def test_a_bad_hostfile_line_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"a slots=1\n{line}\n")
    with pytest.raises(UserError, match="hostfile: hosts:2: "):
        slots(4, hostfile="hosts")


def test_a_host_without_its_gpus_and_an_unknown_launcher_are_refused():
    hosts = [Host("192.0.2.1"), Host("192.0.2.2")]
    with pytest.raises(UserError, match=r"192\.0\.2\.2 has no GPU"):
        assign_slots(hosts, [2, None], LaunchConfig(), ParallelConfig())
    with pytest.raises(UserError, match="mvapich is not supported"):
        Route.to([this_host()], LaunchConfig(launcher="mvapich", force_multi=True))


@given(*[st.integers(1, 6)] * 4)
def test_cpu_hosts_get_the_fewest_ranks_that_keep_tensor_groups_whole(count, tensor, pipe, context):
    parallel = ParallelConfig(
        model_parallel_size=tensor, pipe_parallel_size=pipe, context_parallel_size=context
    )
    hosts = [Host(f"n{number}") for number in range(count)]
    fewest = next(
        each for each in range(tensor, 999, tensor) if each * count % (tensor * pipe * context) == 0
    )
    assigned = assign_slots(hosts, [None] * count, LaunchConfig(), parallel)
    assert assigned == [list(range(fewest))] * count


def test_slots_are_counted_among_the_gpus_that_a_host_was_given():
    start = StartRanks([0, 2], True, 4, 8, "b", 1, 2, "127.0.0.1", 1)
    for host, visible in [({}, "0,2"), ({"CUDA_VISIBLE_DEVICES": "7,5,GPU-3f"}, "7,GPU-3f")]:
        ranks = rank_environments(host, start)
        seen = [(r["RANK"], r["LOCAL_RANK"], r["CUDA_VISIBLE_DEVICES"]) for r in ranks]
        assert seen == [("4", "0", visible), ("5", "1", visible)]


def test_ranks_that_share_a_gpu_look_like_hosts_to_nccl(monkeypatch):
    monkeypatch.setenv("DEEPY_RANKS_ON_ONE_GPU", "3")
    assert (usable_devices(1), usable_devices(None)) == (3, None)
    start = StartRanks([0, 1, 2], True, 0, 3, "a", 0, 1, "127.0.0.1", 1)
    ranks = rank_environments(os.environ | {"CUDA_VISIBLE_DEVICES": "5,6"}, start)
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["5"] * 3
    assert len({rank["NCCL_HOSTID"] for rank in ranks}) == 3


def test_deepspeed_env_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": os.environ["HOME"], "NCCL_A": "0", "KEY": "0"})
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.deepspeed_env").write_text("NCCL_A=1\nB=1\n")
    (tmp_path / ".deepspeed_env").write_text('export B="two words"\n\nC==a#"b\nD=\n')
    assert forwarded([]) == {"NCCL_A": "1", "B": "two words", "C": '=a#"b', "D": ""}
    (tmp_path / ".deepspeed_env").write_text("B=1\nmy-secret\n")
    with pytest.raises(UserError, match=r"^\.deepspeed_env:2: write each variable as NAME=value$"):
        forwarded([])
