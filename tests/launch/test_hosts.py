import pytest

from megatron.config import LaunchConfig, ParallelConfig
from megatron.errors import UserError
from megatron.launch.hosts import local_slots


def slots(gpus, **keys):
    return local_slots(LaunchConfig(**keys), ParallelConfig(model_parallel_size=2), gpus)


def test_processes_on_this_host(tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_bytes("# mine\r\n\r\nlocalhost  slots=4\r\n".encode("utf-8-sig"))
    assert slots(None) == slots(None, hostfile="/mock_path") == [0, 1]
    assert slots(None, num_gpus=4) == slots(8, num_gpus=4) == slots(4) == [0, 1, 2, 3]
    assert slots(8, hostfile=str(hostfile), exclude="localhost:1,2") == [0, 3]
    assert slots(8, include="localhost:6,2") == [2, 6]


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
