"""Who may join a job, and what crosses the network."""

import importlib.util
import subprocess
import sys

import pytest

from megatron.config import Settings
from megatron.launch.cluster.rendezvous import JobKeys
from tests.launch.cluster import wait_until
from tests.launch.running import through

SECRET = "s3cr3tv4lu3"
SAYS_RANK = "import os\nprint(os.environ['RANK'])"
# Copies the packets of the test's own host, until its input ends.
RECORDER = """
import select, socket, sys
cable = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
cable.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
cable.bind(("eth0", 0))
with open(sys.argv[1], "wb") as file:
    while cable in select.select([cable, sys.stdin], [], [])[0]:
        file.write(cable.recv(2**17))
"""


def recording(running, host):
    path = running.folder / "packets"
    command = [sys.executable, "-Sc", RECORDER, path]
    recorder = running.cluster.start(host, *command, stdin=subprocess.PIPE)
    wait_until(path.exists)

    def stop():
        recorder.communicate()
        return path.read_bytes()

    return stop


@through("rendezvous")
def test_strangers_are_turned_away_and_the_job_goes_on(running, job):
    arguments = job(SAYS_RANK, num_nodes=2, num_gpus=1, master_addr="node1")
    (running.folder / "other.py").write_text("print('a stranger')")
    ours = {"DEEPY_JOB_SECRET": SECRET, "HF_TOKEN": SECRET}
    stop = recording(running, "node1")
    first = running.start(arguments, "node1", env=ours)
    wait_until(lambda: ":29500" in running.cluster.shell("node1", "ss -ltn"))
    for host, words, variables in [
        ("node2", ["other.py", arguments[1]], ours),
        ("node1", [*arguments, "--set", "seed=7"], ours),
        ("node2", arguments, {"DEEPY_JOB_SECRET": "a guess"}),
    ]:
        status, output, errors = running.end(running.start(words, host, env=variables))
        assert (status, output, "is a different job" in errors) == (2, "", True), errors
    second = running.start([*arguments, "--set", "log_dir=elsewhere"], "node2", env=ours)
    status, output, errors = running.end(first)
    assert (status, sorted(output.split()), errors) == (0, ["0", "1"], "")
    assert running.end(second)[0] == 0
    packets = stop()
    assert (b"Refusal" in packets, SECRET.encode() in packets) == (True, False)


def keys_of(**values):
    values = {"save": "/a/run", "data_path": "/a/text", "log_dir": "logs"} | values
    return JobKeys("train", Settings().updated(values, "the test"), trains=True)


def test_jobs_that_differ_only_in_their_files_are_different_jobs(monkeypatch):
    def key(**values):
        return next(keys_of(**values).to_try())

    assert key() == key(data_path="/copy/text", log_dir="mine", node_rank=1, seed=None)
    assert key() == key(seed=1234, lr_decay_style="Linear", wall_clock_breakdown=True)
    assert len({key(), key(save="/b/run"), key(data_path="/a/code"), key(num_nodes=2)}) == 4
    monkeypatch.setenv("DEEPY_JOB_SECRET", SECRET)
    assert key() == key(save="/another/mount") != key(seed=1)


def test_only_the_same_config_and_save_folder_give_the_second_key(tmp_path):
    (tmp_path / "mount").symlink_to(tmp_path)
    with keys_of(save=str(tmp_path / "run")).offered() as offered:

        def is_admitted(save, **values):
            return not set(offered).isdisjoint(keys_of(save=str(save), **values).to_try())

        assert is_admitted(tmp_path / "mount/run", data_path="/a/copy")
        assert not is_admitted(tmp_path / "mount/run", seed=7)
        with keys_of(save=str(tmp_path / "other/run")).offered():
            assert not is_admitted(tmp_path / "other/run")
    assert not any((tmp_path / "run").iterdir())


@through("rendezvous")
def test_a_host_that_mounts_save_elsewhere_joins(running, job):
    (running.folder / "mount").symlink_to(running.folder)
    arguments = job(SAYS_RANK, num_nodes=2, num_gpus=1, master_addr="node1", save="run")
    second = running.start([*arguments, "--set", "save=mount/run"], "node2")
    status, output, errors = running.end(running.start(arguments, "node1"))
    assert (status, sorted(output.split()), errors) == (0, ["0", "1"], "")
    assert running.end(second)[0] == 0


def test_credentials_and_settings_travel_inside_ssh_alone(running, job):
    script = "import os\nassert len(os.environ['AWS_SECRET_ACCESS_KEY']) == 11\nprint('seen')"
    arguments = job(script, hostfile="hosts", num_gpus=1, comet_others={"a": SECRET})
    stop = recording(running, "node1")
    words = [*arguments, "--set", f"on_finish=true {SECRET}"]
    result = running.end(running.start(words, env={"AWS_SECRET_ACCESS_KEY": SECRET}))
    packets = stop()
    assert result == (0, "seen\n" * 2, "")
    assert (b"Welcome" in packets, SECRET.encode() in packets) == (True, False)


@through(*(pytest.param(way, marks=pytest.mark.slow) for way in ("ssh", "openmpi", "slurm")))
def test_a_large_config_and_typed_text_reach_a_rank(running, launcher, job):
    script = (
        "import os; from megatron.runtime import launch_arguments\n"
        "tags = launch_arguments.received.values['comet_tags']\n"
        "if os.environ['RANK'] == '0': print(len(tags), input())"
    )
    keys = {"text_gen_type": "interactive", "comet_tags": ["x" * 1000] * 1000, "num_gpus": 1}
    arguments = job(script, hostfile="hosts", launcher=launcher, **keys)
    (running.folder / "typed").write_text("a prompt\n")
    with (running.folder / "typed").open() as typed:
        assert running.end(running.start(arguments, stdin=typed)) == (0, "1000 a prompt\n", "")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("moto"), reason="moto serves the bucket")
def test_other_hosts_reach_a_private_object_store(running, job):
    # It travels in any case, so that a host without credentials looks nowhere else for them.
    (running.folder / ".deepspeed_env").write_text("AWS_EC2_METADATA_DISABLED=true\n")
    script = (
        "import os, s3fs\nassert os.environ['AWS_ENDPOINT_URL']\nstore = s3fs.S3FileSystem()\n"
        "store.mkdir('bucket' + os.environ['RANK'])\nprint('made')"
    )
    store = {"AWS_ENDPOINT_URL": "http://head:5000", "AWS_DEFAULT_REGION": "us-east-1"}
    store |= {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": SECRET}
    running.cluster.start("head", sys.executable, "-m", "moto.server", "-H", "10.77.0.1")
    try:
        wait_until(lambda: ":5000" in running.cluster.shell("head", "ss -ltn"))
        result = running.end(running.start(job(script, hostfile="hosts", num_gpus=1), env=store))
    finally:
        running.kill("head", "moto.server")
    assert result[:2] == (0, "made\n" * 2), result[2]
