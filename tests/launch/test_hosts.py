import pytest

from megatron.config import LaunchConfig, ParallelConfig
from megatron.errors import UserError
from megatron.launch.hosts import local_slots
from tests.harness import train


def slots(gpus, **keys):
    return local_slots(LaunchConfig(**keys), ParallelConfig(model_parallel_size=2), gpus)


def test_processes_on_this_host(tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_bytes("# mine\r\n\r\nlocalhost  slots=4\r\n".encode("utf-8-sig"))
    assert slots(None) == slots(None, hostfile="/mock_path") == [0, 1]
    assert slots(None, num_gpus=4) == slots(8, num_gpus=4) == slots(4) == [0, 1, 2, 3]
    assert slots(8, hostfile=str(hostfile), exclude="localhost:1,2") == [0, 3]
    assert slots(8, include="localhost:6,2") == [2, 6]


def test_hosts_and_gpus_are_not_left_idle_silently(tiny, monkeypatch):
    with pytest.raises(UserError, match="ask for 16 ranks, but 2 were started"):
        train(tiny | {"num_gpus": 8, "num_nodes": 2}, world_size=2)
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "4")
    assert slots(2, num_nodes=1) == [0, 1]
    with pytest.raises(UserError, match="Slurm allocation has several hosts"):
        slots(2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_gpus": 8}, "num_gpus is 8.* 4 GPUs"),
        ({"include": "localhost:5"}, "4 GPUs"),
        ({"hostfile": "absent"}, "cannot read absent"),
        ({"num_nodes": 2}, "torchrun or srun"),
        ({"include": "worker-0@worker-1"}, "torchrun or srun"),
    ],
)
def test_what_is_not_there_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        slots(4, **keys)
