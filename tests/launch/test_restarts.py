"""What is restarted and what is not, and the user's commands that hear of it."""

import os
import re
from queue import SimpleQueue

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config import Config, LaunchConfig, ParallelConfig, TrainingConfig
from megatron.launch.cluster.agent_pool import JobFailed
from megatron.launch.cluster.hosts import Host
from megatron.launch.coordinator import RankPlacement
from megatron.launch.fault_tolerance.restarts import Restarts
from megatron.launch.ipc.messages import Failure, JobRequest
from megatron.launch.node import children
from megatron.launch.node.fork_server import ForkServer
from megatron.runtime.launcher_events import Planned, Stepping
from tests.launch.cluster import wait_until
from tests.launch.conftest import MODEL
from tests.launch.processes import acting, launched
from tests.support.harness import TIMEOUT, column, read_metrics, run_script

ALERT = 'printf "%s\\n" "$DEEPY_EVENT $DEEPY_STATUS ${DEEPY_MESSAGE%%\n*}" >> alerts'
ALERTS = {"on_failure": ALERT, "on_finish": ALERT}
KILL = "os.kill(os.getpid(), 9)"


def test_training_survives_a_kill_an_exception_and_a_hang(faulty, unbroken, tiny, tmp_path):
    def once_saved(step, code):
        return f"while not os.path.exists('save/global_step{step}'): time.sleep(0.05)\n{code}"

    arguments = faulty(
        (1, 4, once_saved(2, KILL)),
        (0, 7, once_saved(6, "raise RuntimeError('a bit flipped')")),
        (1, 10, once_saved(8, "while True: time.sleep(0.01)")),
        checkpoint_factor=2,
        max_restarts=1,
        hang_timeout=3,
        **ALERTS,
    )
    result = run_script("deepy.py", *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert column(read_metrics(tiny["log_dir"]), "loss") == unbroken()
    assert (tmp_path / "alerts").read_text().splitlines() == [
        "restarted 1 rank 1 was killed by SIGKILL",
        "restarted 1 rank 0 failed:",
        "restarted 1 rank 1 seems to hang: no rank has done any work for hang_timeout (3 s)",
        "finished 0 finished",
    ]
    assert result.stderr.count("Restart 1 of 1, from step") == 3
    assert "RuntimeError: a bit flipped" in result.stderr
    assert "faults.py" in (tmp_path / "logs/rank1.log").read_text()
    assert "most recent call first" in (tmp_path / "logs/rank0.log").read_text()
    assert "DEEPY_EVENT" not in (tmp_path / "save/global_step10/manifest.json").read_text()


@pytest.mark.parametrize(
    ("code", "saves", "starts", "status", "ending"),
    [
        (KILL, True, 4, 1, r"SIGKILL\nNot restarted: max_restarts \(3\) was reached with no"),
        (f"{KILL} if start < 2 else None", True, 3, 0, r"Restart 2 of 3"),
        (f"saved(start); {KILL} if start < 5 else None", True, 6, 0, "Restart 1 of 3, from step 4"),
        (f"saved(1); {KILL}", True, 4, 1, "was reached with no new checkpoint"),
        (KILL, False, 1, 1, "Not restarted: save is not set"),
        (KILL, None, 1, 1, r"killed by SIGKILL\n$"),
        (
            f"launcher_events.tell(launcher_events.Stepping(False)); {KILL}",
            True,
            1,
            1,
            r"killed by SIGKILL\n$",
        ),
        ("raise UserError('bad data')", True, 1, 2, r"^error: bad data\n$"),
        ("undefined_name", True, 1, 1, r"NameError: name 'undefined_name' is not defined\n$"),
        (
            "1 / 0",
            True,
            2,
            1,
            "by zero\nNot restarted: the previous attempt failed in the same way",
        ),
        ("raise OSError('stale handle')", True, 4, 1, "Not restarted: max_restarts"),
        (f"{KILL} if not start else 0\nraise UserError('bad')", True, 2, 2, r"\nerror: bad\n$"),
    ],
)
def test_what_is_restarted(job, tmp_path, code, saves, starts, status, ending):
    result = run_script("deepy.py", *job(acting(code, saves), num_gpus=1, **ALERTS), cwd=tmp_path)
    assert (len((tmp_path / "starts0").read_text()), result.returncode) == (starts, status)
    assert re.search(ending, result.stderr), result.stderr
    events = [line.split()[0] for line in (tmp_path / "alerts").read_text().splitlines()]
    assert sorted(events) == ["failed" if status else "finished"] + ["restarted"] * (starts - 1)


@pytest.mark.parametrize(
    ("victim", "cause"),
    [
        ("me.parent()", "the fork server on .* was killed by SIGKILL"),
        ("me.parent().parent()", "lost the host"),
        (
            "me.parent().children()[0]",
            "the ranks' store",
        ),
    ],
)
def test_the_launchers_own_processes_may_be_killed_too(job, tmp_path, victim, cause):
    code = f"import psutil; me = psutil.Process()\nif (start, rank) == (0, 0): {victim}.kill()"
    result = run_script("deepy.py", *job(acting(f"{code}\nif not start: stay()")), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(f"warning: {cause}.*\nRestart 1 of 3.*\n", result.stderr)


def test_a_stopped_parent_holds_nothing_up(job, tmp_path):
    code = f"os.kill(os.getppid(), signal.SIGSTOP)\nif not start: {KILL}"
    result = run_script("deepy.py", *job(acting(code), num_gpus=1), cwd=tmp_path)
    assert result.returncode == 0
    assert re.fullmatch("warning: rank 0 was killed by SIGKILL\nRestart 1 of 3.*\n", result.stderr)


def test_a_restart_waits_for_a_missing_mount_and_never_starts_afresh(
    faulty, unbroken, tiny, tmp_path
):
    unmount = "while not os.path.exists('save/latest'): time.sleep(0.05)\ntime.sleep(1)\n"
    unmount += f"os.rename('save', 'unmounted'); {KILL}"
    arguments = faulty((0, 8, unmount), extra_save_iters=[6])
    with launched(arguments, tmp_path) as launcher:
        lines = iter(launcher.stderr.readline, "")
        assert any("has saved step 6, but save holds no checkpoint" in line for line in lines)
        assert column(read_metrics(tiny["log_dir"]), "loss")[:6] == unbroken()[:6]
        assert not (tmp_path / "save").exists()
        (tmp_path / "unmounted").rename(tmp_path / "save")
        output, errors = launcher.communicate(timeout=TIMEOUT)
    assert launcher.returncode == 0, errors
    assert re.findall(r"^resuming .* at step (\d+)", output, re.M) == ["6"]


@pytest.mark.parametrize("failure", [Failure("lock", 2), Failure("net", 1, True, fingerprint="a")])
def test_a_restart_is_patient_with_what_ends_a_first_start(failure):
    restarts, pauses = Restarts(3, saves=True), []
    restarts.on_message(Stepping(True))
    for each in (Failure("killed", 1), failure, failure):
        restarts.allow(each)
        pauses.append(restarts.pause)
    assert pauses == [0, 20, 45]
    with pytest.raises(JobFailed) as refused:
        restarts.allow(failure)
    assert refused.value.failure.status == failure.status
    with pytest.raises(JobFailed):
        first = Restarts(3, saves=True)
        first.allow(failure)
        first.allow(failure)


def test_a_host_that_never_counts_its_devices_is_named(job, tmp_path):
    """An import that never returns stands in for a GPU's driver."""
    (tmp_path / "torch.py").write_text("import time; time.sleep(1000)")
    arguments = job("", device="auto", launch_timeout=8, hang_timeout=1)
    with launched(arguments, tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as launcher:
        assert "is not ready after 8 s" in launcher.communicate(timeout=TIMEOUT)[1]
    assert launcher.returncode == 1


def test_a_kill_for_memory_says_what_to_change(monkeypatch, tmp_path):
    """The kernel's count is simulated."""
    monkeypatch.setattr(children, "out_of_memory_kills", iter([4, 5]).__next__)
    (tmp_path / "a.py").write_text(f"import os; {KILL}")
    launch_arguments = {"arguments": [], "values": {}, "origins": {}}
    task = JobRequest(
        str(tmp_path / "a.py"), {}, launch_arguments, str(tmp_path), {}, "cpu", None, None
    )
    environment, heard = os.environ | {"RANK": "0"}, SimpleQueue()
    fork_server = ForkServer(environment, [], print)
    rank = children.Child(task, children.ChildRole("rank 0"), environment, fork_server, heard.put)
    wait_until(lambda: rank.poll() or rank.has_ended)
    fork_server.close()
    assert "ran out of memory. Lower train_micro_batch_size_per_gpu" in heard.get_nowait().text


def test_a_command_is_in_no_process_list_and_its_failure_changes_nothing(job, tmp_path):
    command = "token=hush-hush; echo $$ > a; mv a pid; until [ -e go ]; do sleep 0.1; done; exit 9"
    with launched(job("", on_finish=command), tmp_path) as launcher:
        wait_until((tmp_path / "pid").exists)
        family = psutil.Process(launcher.pid).children()
        assert int((tmp_path / "pid").read_text()) in [process.pid for process in family]
        assert not any("hush" in " ".join(process.cmdline()) for process in family)
        (tmp_path / "go").touch()
        assert launcher.wait(TIMEOUT) == 0
        assert launcher.stderr.read() == "warning: on_finish exited with status 9\n"
    assert "hush" not in str(Config.from_values(MODEL | {"on_failure": command}).resolved())


def test_a_console_that_nobody_reads_holds_up_no_rank_and_no_restart(job, tmp_path):
    code = f"for _ in range(3000): print('x' * 999)\nif not start: {KILL}"
    with launched(job(acting(code), num_gpus=1, **ALERTS), tmp_path) as launcher:
        alerts = tmp_path / "alerts"
        wait_until(lambda: alerts.exists() and "finished" in alerts.read_text())
        assert len(launcher.communicate(timeout=TIMEOUT)[0]) == 2 * 3000 * 1000


@given(st.integers(2, 8), st.integers(1, 4), st.integers(1, 6), st.integers(1, 6), st.data())
def test_fewer_hosts_keep_the_batch(count, slots, micro, accumulation, data):
    hosts, left = [Host(f"n{i}", slots) for i in range(count)], data.draw(st.integers(1, count - 1))
    size = count * slots * micro * accumulation
    placement = RankPlacement(LaunchConfig(), ParallelConfig(), 1)
    placement.assign(hosts, [slots] * count, None)
    with pytest.raises(JobFailed):
        placement.assign(hosts[:left], [slots] * left, None)
    plan = Planned(True, 0, size, size, micro)
    kept, changes = placement.assign(hosts[:left], [slots] * left, plan)
    assert len(kept) == max(n for n in range(1, left + 1) if size % (n * slots) == 0)
    keys = {key: value for key, value in changes.items() if key in TrainingConfig.model_fields}
    batching = TrainingConfig(**keys).batching(len(kept) * slots)
    assert batching.size == size
    assert batching.micro <= micro
    assert LaunchConfig(launcher="rendezvous", num_nodes=changes["num_nodes"]).num_nodes == len(
        kept
    )
