"""Restarts on other hosts, through real sshd, mpirun and Slurm."""

import pytest

from tests.launch.cluster import wait_until
from tests.launch.processes import acting
from tests.launch.running import through
from tests.support.harness import column, read_metrics

# The last rank kills its agent. At the next start, rank 0 says what it was given.
LOSES_A_HOST = """
if not start:
    while not os.path.exists("starts0"):
        time.sleep(0.05)
    time.sleep(1)  # for rank 0's event to arrive
    if rank == int(os.environ["WORLD_SIZE"]) - 1:
        import psutil
        {before}
        psutil.Process().parents()[1].kill()
    stay()
if rank == 0:
    from megatron.runtime import launch_arguments
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu")
    print(os.environ["WORLD_SIZE"], *map(launch_arguments.received.values.get, keys))
"""


@through("ssh", "openmpi", "slurm")
def test_a_host_whose_agent_was_killed_is_taken_back(running, launcher, job):
    script = acting(LOSES_A_HOST.format(before=""))
    arguments = job(script, hostfile="hosts", launcher=launcher, num_gpus=1)
    status, output, errors = running.end(running.start(arguments))
    assert (status, output) == (0, "2 None None\n"), errors
    assert errors.startswith("warning: lost the host node")


@pytest.mark.parametrize(("num_nodes", "expected"), [(2, "2 None None\n"), (-1, "2 12 3\n")])
def test_a_host_that_stays_away_is_replaced_or_done_without(running, job, num_nodes, expected):
    """The name `alias` stops leading anywhere."""
    hosts = ["node1", "alias", "head"] if num_nodes == 2 else ["node1", "head", "alias"]
    (running.folder / "hosts").write_text("".join(f"{name} slots=1\n" for name in hosts))
    config = running.cluster.folder / "ssh_config"
    working = config.read_text()
    vanish = f"open({str(config)!r}, 'w').write({working.replace('alias', 'other')!r})"
    keys = {"hostfile": "hosts", "launcher": "ssh", "num_gpus": 1, "num_nodes": num_nodes}
    try:
        arguments = job(acting(LOSES_A_HOST.format(before=vanish)), **keys)
        status, output, errors = running.end(running.start(arguments))
    finally:
        config.write_text(working)
    assert (status, output) == (0, expected), errors
    assert "warning: continuing without alias" in errors


@through("rendezvous")
@pytest.mark.parametrize(("returns", "expected"), [(True, "3 None None\n"), (False, "2 12 3\n")])
def test_a_rendezvous_waits_for_a_lost_host_and_then_goes_on(running, job, returns, expected):
    script = acting(LOSES_A_HOST.format(before=""))
    keys = {"num_nodes": 3, "num_gpus": 1, "master_addr": "head"}
    arguments = job(script, launch_timeout=600 if returns else 15, **keys)
    first, second, third = (running.start(arguments, host) for host in ("head", "node1", "node2"))
    running.end(third)
    others = [second, running.start(arguments, "node2")] if returns else [second]
    assert running.end(first)[:2] == (0, expected)
    assert [running.end(other)[0] for other in others] == [0] * len(others)


@pytest.mark.slow
def test_training_keeps_its_losses_on_fewer_hosts_and_on_more(
    running, faulty, unbroken, tiny, tmp_path
):
    """The batch follows from the number of ranks, and no checkpoint holds it when a host goes."""
    keys = {"train_batch_size": None, "train_micro_batch_size_per_gpu": 4, "num_gpus": 1}
    keys |= {"hostfile": "hosts", "launcher": "ssh", "hang_timeout": 10}
    arguments = faulty((1, 3, "open('held', 'w').close(); time.sleep(1000)"), **keys)
    process = running.start([*arguments, "--set", "exit_interval=6"])
    wait_until((tmp_path / "held").exists, 600)
    running.cluster.shell("node1", "ip link set eth0 down")
    try:
        status, output, errors = running.end(process)
    finally:
        running.cluster.shell("node1", "ip link set eth0 up")
    assert status == 0, errors
    assert "lost the host node1" in errors
    assert "continuing with 1 ranks on 1 hosts" in errors
    assert "4 micro-batch x 2 accumulation x 1 data" in output
    status, output, errors = running.end(running.start(arguments))
    assert (status, "4 micro-batch x 1 accumulation x 2 data" in output) == (0, True), errors
    actual = column(read_metrics(tiny["log_dir"]), "loss")
    assert actual == pytest.approx(unbroken(), abs=1e-4)
    running.assert_nothing_is_left(seconds=150)  # TCP tells the lost agent within two minutes
