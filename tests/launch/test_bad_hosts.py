"""Hosts that answer, but whose ranks fail. CUDA's words stand in for a broken GPU."""

import pytest

from tests.launch.processes import acting
from tests.launch.running import through
from tests.support.harness import column, read_metrics, run_script

KILL = "os.kill(os.getpid(), 9)"
ECC = "CUDA error: uncorrectable ECC error encountered"
ON_NODE2 = """
import socket
host = socket.gethostname()
time.sleep(0.5)  # for rank 0's event to arrive
if host == "node2":
    {fault}
stay() if start < {failures} else print(host, os.environ["WORLD_SIZE"])
"""
slow = pytest.mark.slow


def run_on(running, job, script, **keys):
    (running.folder / "hosts").write_text("node1 slots=1\nnode2 slots=1\nhead slots=1\n")
    keys = {"hostfile": "hosts", "launcher": "ssh", "num_gpus": 1, "num_nodes": 2} | keys
    status, output, errors = running.end(running.start(job(acting(script), **keys)))
    return status, sorted(output.splitlines()), errors


@pytest.mark.parametrize(
    ("fault", "failures", "reason"),
    [
        (KILL, 2, "its ranks have failed 2 times"),
        (f"raise RuntimeError({ECC!r})", 1, "its GPU reports a hardware error"),
        pytest.param("1 / 0", 2, "its ranks have failed 2 times", marks=slow),
        pytest.param(f"print({ECC!r}, file=sys.stderr); {KILL}", 1, "its GPU reports", marks=slow),
        pytest.param("os.kill(os.getpid(), 19)", 2, "its ranks have failed", marks=slow),
    ],
)
def test_a_spare_takes_a_bad_hosts_place(running, job, fault, failures, reason):
    script = ON_NODE2.format(fault=fault, failures=failures)
    status, output, errors = run_on(running, job, script, hang_timeout=4)
    assert (status, output) == (0, ["head 2", "node1 2"]), errors
    assert errors.count("Restart ") == failures
    assert f"node2 is left out: {reason}" in errors


@slow
@pytest.mark.parametrize("pipe", [1, 3])
def test_without_a_spare_it_is_left_out_only_if_the_layout_allows(running, job, pipe):
    script = ON_NODE2.format(fault=f"start < 2 and {KILL}", failures=2)
    keys = {"num_nodes": 3, "num_layers": 3, "pipe_parallel_size": pipe}
    status, output, errors = run_on(running, job, script, **keys)
    expected = ["head 2", "node1 2"] if pipe == 1 else ["head 3", "node1 3", "node2 3"]
    assert (status, output) == (0, expected), errors


@slow
def test_a_failure_that_follows_the_rank_to_the_spare_ends_the_job(running, job):
    status, _, errors = run_on(running, job, "time.sleep(0.5); 1 / 0 if rank else stay()")
    assert status == 1
    assert errors.endswith("Not restarted: the previous attempt failed in the same way.\n")


def test_the_only_host_is_kept(job, tmp_path):
    script = acting(f"if not start: raise RuntimeError({ECC!r})")
    result = run_script("deepy.py", *job(script, num_gpus=1), cwd=tmp_path)
    assert (result.returncode, "left out" in result.stderr) == (0, False)


@slow
@through("rendezvous")
def test_a_bad_peer_is_sent_away_and_another_may_call(running, job):
    script = acting(ON_NODE2.format(fault=f"raise RuntimeError({ECC!r})", failures=1))
    arguments = job(script, num_nodes=2, num_gpus=1, master_addr="head")
    first, bad = (running.start(arguments, host) for host in ("head", "node2"))
    status, _, errors = running.end(bad)
    assert (status, errors.startswith("error: node2 is left out")) == (1, True)
    spare = running.start(arguments, "node1")
    assert sorted(running.end(first)[1].splitlines()) == ["head 2", "node1 2"]
    assert running.end(spare)[0] == 0


@slow
def test_training_keeps_its_losses_on_the_spare(running, faulty, unbroken, tiny):
    (running.folder / "hosts").write_text("node1 slots=1\nnode2 slots=1\nhead slots=1\n")
    keys = {"hostfile": "hosts", "launcher": "ssh", "num_gpus": 1, "num_nodes": 2}
    arguments = faulty((0, 6, f"raise RuntimeError({ECC!r})"), checkpoint_factor=2, **keys)
    status, _, errors = running.end(running.start(arguments))
    assert (status, "node1 is left out" in errors) == (0, True), errors
    assert "rank 1 on head" in (running.folder / "logs/rank1.log").read_text()
    assert column(read_metrics(tiny["log_dir"]), "loss") == pytest.approx(unbroken(), abs=1e-5)
