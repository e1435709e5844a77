"""Signals and clocks, on one machine."""

import json
import random
import re
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from megatron.config import Settings
from megatron.errors import Preempted, UserError
from megatron.runtime import launch_arguments
from megatron.training import loop
from megatron.training.callbacks.stop_consensus import Decision, StopConsensus
from tests.launch.cluster import wait_until
from tests.launch.processes import acting, family_of, is_gone, launched
from tests.support.harness import ROOT, TIMEOUT, column, read_metrics, run_ranks, train

HOLD = "open('held', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.05)"


def newest_step(folder):
    return int((folder / "save/latest").read_text().removeprefix("global_step"))


def listening(processes):
    connections = [c for process in processes for c in process.net_connections()]
    return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_a_run_stopped_by_signals_is_the_unbroken_run(faulty, unbroken, monkeypatch, tmp_path):
    to_one_rank = "os.kill(os.getpid(), signal.SIGUSR1)"
    arguments = faulty((1, 2, to_one_rank), (0, 6, HOLD), on_finish="echo $DEEPY_EVENT >> alerts")
    with launched(arguments, tmp_path) as launcher:
        errors = launcher.communicate(timeout=TIMEOUT)[1]
    step = newest_step(tmp_path)
    assert step in (2, 3)
    assert errors == f"stopped by SIGUSR1 after step {step}, which is saved\n"
    assert launcher.returncode == 75

    with launched(arguments, tmp_path) as launcher:
        wait_until((tmp_path / "held").exists, TIMEOUT)
        family = family_of(launcher)
        assert {address.ip for address in listening(family)} == {"127.0.0.1"}
        assert len(listening(family)) > 2
        forked = [p.name() for p in family if "fork_server" in p.cmdline()]
        assert {"deepy-rank0", "deepy-rank1", "deepy-store"} < set(forked)
        for process in family:  # as Slurm and systemd do
            process.terminate()
        (tmp_path / "go").touch()
        assert launcher.wait(TIMEOUT) == 75
    assert newest_step(tmp_path) in (6, 7)
    assert all(map(is_gone, family))
    assert (tmp_path / "alerts").read_text() == "stopped\n" * 2

    monkeypatch.chdir(tmp_path)
    actual = train(json.loads(Path(arguments[1]).read_text()), 2)
    assert column(actual, "loss") == unbroken()
    assert [line["step"] for line in actual if "valid_loss" in line][:2] == [5, 10]


SAVES_SLOWLY = """
def save(*_):
    print("saving")
    while not os.path.exists("go"):
        time.sleep(0.05)
    launcher_events.tell(launcher_events.Halted(75, "saved"))
    sys.exit()
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, save)
print("up")
stay()
"""


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [("SIGINT", "SIGINT", 130), ("SIGHUP", "SIGQUIT", 131), ("SIGHUP", "SIGTERM", 75)],
)
def test_a_second_ctrl_c_exits_at_once(job, tmp_path, first, second, status):
    with launched(job(acting(SAVES_SLOWLY), num_gpus=1), tmp_path) as launcher:
        assert launcher.stdout.readline() == "up\n"
        family = family_of(launcher)
        launcher.send_signal(signal.Signals[first])
        assert launcher.stdout.readline() == "saving\n"
        time.sleep(0.2)  # or the two count as one keypress
        launcher.send_signal(signal.Signals[second])
        if status == 75:
            (tmp_path / "go").touch()
        assert launcher.wait(TIMEOUT) == status
    assert all(map(is_gone, family))


def test_a_save_that_fails_after_a_signal_is_named(job, tmp_path):
    code = "def save(*_): raise UserError('disk full')\nsignal.signal(15, save); print(); stay()"
    with launched(job(acting(code), num_gpus=1), tmp_path) as launcher:
        launcher.stdout.readline()
        launcher.terminate()
        assert launcher.wait(TIMEOUT) == 2
        assert launcher.stderr.read().endswith("stopped by SIGTERM, but not saved: disk full\n")


def _by_the_clock(values):
    """Rank 1's clock is far ahead, and has no say."""
    settings = Settings().updated(values, "the test")
    with pytest.raises(UserError, match="checkpoint_interval_in_mins needs save"):
        loop.train(settings.updated({"save": None}, "the test"))
    launch_arguments.IMPORTED_AT = time.time() - 1e6 * dist.get_rank()
    update = loop.TorchEngine.update

    def spend_the_budget_after_two_saves(engine):
        if len(list(Path(values["save"]).glob("global_step*"))) >= 2:
            launch_arguments.IMPORTED_AT = 0
        return update(engine)

    with (
        mock.patch.object(loop.TorchEngine, "update", spend_the_budget_after_two_saves),
        pytest.raises(Preempted) as stopped,
    ):
        loop.train(settings.updated({"exit_duration_in_mins": 1000}, "the test"))
    return stopped.value.code


def test_saving_and_stopping_by_the_clock(tiny, tmp_path):
    keys = {"save": str(tmp_path / "save"), "train_iters": 2000, "pipe_parallel_size": 2}
    keys["checkpoint_interval_in_mins"] = 0.005
    assert run_ranks(2, _by_the_clock, tiny | keys) == [75, 75]
    assert len(list(tmp_path.glob("save/global_step*"))) >= 3
    assert newest_step(tmp_path) == read_metrics(tiny["log_dir"])[-1]["step"] < 2000


def _orders_of_drifting_ranks(seed):
    """No collective keeps them in step, and each wishes at moments of its own."""
    chance, wishes, orders = random.Random(10 * seed + dist.get_rank()), [], []
    consensus = StopConsensus(lambda: wishes.pop(0) if wishes else Decision())
    consensus.start(lambda: False, print)
    while not (orders and orders[-1].stop):
        time.sleep(chance.uniform(0, 0.004))
        if chance.random() < 0.003:
            wishes.append(Decision(save=True))
        if stops := len(orders) == 400 and dist.get_rank() == seed:
            wishes.insert(0, Decision(15))
        orders.append(consensus.after_step(stops))
    consensus.close(None)
    return [(step, *order) for step, order in enumerate(orders) if any(order)]


def _orders_for_each_seed():
    return [_orders_of_drifting_ranks(seed) for seed in range(3)]


def test_all_ranks_get_each_order_after_the_same_step():
    first, *others = run_ranks(3, _orders_for_each_seed)
    assert others == [first, first]
    assert all(orders[-1][:2] >= (400, 15) for orders in first)
    assert any(save for orders in first for *_, save in orders)


def test_four_ranks_leave_nothing_behind_and_free_their_port(faulty, tmp_path):
    """DeepSpeed's issues 618, 1016 and 1995. Each launch needs the port of the one before."""
    port = free_port()
    endings = [
        ("1 / 0", 1, "rank 2 failed:.*ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", 1, "rank 2 was killed by SIGKILL"),
        (None, 143, "stopped by SIGTERM after step [34], which is lost"),
    ]
    for code, status, message in endings:
        arguments = faulty((2, 3, f"{HOLD}\n{code}"), num_gpus=4, save=None, master_port=port)
        with launched(arguments, tmp_path) as launcher:
            wait_until((tmp_path / "held").exists, TIMEOUT)
            family = family_of(launcher)
            assert ("127.0.0.1", port) in listening(family)
            if not code:
                launcher.terminate()
                launcher.stderr.readline()
                time.sleep(0.5)  # for the word to reach the ranks
            (tmp_path / "go").touch()
            assert launcher.wait(60) == status
            assert re.search(message, launcher.stderr.read(), re.DOTALL)
        assert all(map(is_gone, family))
        for name in ("held", "go", "struck0"):
            (tmp_path / name).unlink()
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.slow
def test_under_torchrun_sigterm_saves_and_sigkill_leaves_nothing(faulty, tmp_path):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = ["-m", "torch.distributed.run", *options, ROOT / "train.py"]
    config = faulty((0, 3, HOLD), (0, 6, HOLD))[1:]
    with launched(config, tmp_path, program) as torchrun:
        wait_until((tmp_path / "held").exists, TIMEOUT)
        assert {address.ip for address in listening(family_of(torchrun)[1:])} == {"127.0.0.1"}
        torchrun.terminate()
        while "closing signal SIGTERM" not in (line := torchrun.stderr.readline()):
            assert line
        (tmp_path / "go").touch()
        output = torchrun.communicate(timeout=TIMEOUT)[0]
    assert f"stopped by SIGTERM after step {newest_step(tmp_path)}, which is saved" in output
    assert newest_step(tmp_path) in (3, 4)

    for name in ("held", "go"):
        (tmp_path / name).unlink()
    with launched(config, tmp_path, program) as torchrun:
        wait_until((tmp_path / "held").exists, TIMEOUT)
        family = family_of(torchrun)
    wait_until(lambda: all(map(is_gone, family)), seconds=30)
