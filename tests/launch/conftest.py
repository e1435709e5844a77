import json

import pytest

from tests.launch.cluster import Cluster, need
from tests.launch.running import Running
from tests.support.harness import column, train, write_config

MODEL = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 4, "max_position_embeddings": 8}


@pytest.fixture
def job(tmp_path):
    """The arguments that run a script of this text, which needs no PyTorch."""

    def arguments(script, **keys):
        (tmp_path / "my $cript.py").write_text(script)
        values = MODEL | {"device": "cpu", "log_dir": "logs", "num_gpus": 2} | keys
        return ["my $cript.py", write_config(tmp_path / "job.yml", values)]

    return arguments


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    hosts = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        hosts.boot()
        yield hosts
    finally:
        hosts.close()


@pytest.fixture(scope="session")
def sshd(cluster):
    cluster.start_ssh()


@pytest.fixture(scope="session")
def slurm(cluster):
    cluster.start_slurm()


@pytest.fixture
def faulty(tiny, tmp_path):
    """The arguments that train on two ranks with these faults. See `faults.py`."""

    def arguments(*faults, **keys):
        (tmp_path / "faults.json").write_text(json.dumps(faults))
        optimizer = tiny["optimizer"] | {"type": "tests.launch.faults.Faulty"}
        values = tiny | {"optimizer": optimizer, "save": "save", "num_gpus": 2} | keys
        return ["train.py", write_config(tmp_path / "a.yml", values)]

    return arguments


@pytest.fixture
def unbroken(tiny, tmp_path):
    """The losses of `faulty` without faults."""

    def losses(**keys):
        optimizer = tiny["optimizer"] | {"type": "torch.optim.AdamW"}
        values = tiny | {"optimizer": optimizer, "log_dir": str(tmp_path / "expected")} | keys
        return column(train(values, 2), "loss")

    return losses


@pytest.fixture
def launcher(request):
    return getattr(request, "param", "ssh")


@pytest.fixture
def running(request, cluster, launcher, tmp_path):
    need(*{"openmpi": ["mpirun"]}.get(launcher, []))
    if launcher != "rendezvous":
        request.getfixturevalue("slurm" if launcher == "slurm" else "sshd")
    (tmp_path / "hosts").write_text("node2 slots=2\nnode1 slots=2\n")
    running = Running(cluster, tmp_path)
    yield running
    running.assert_nothing_is_left()
