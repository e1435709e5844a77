"""Hung, stopped and slow ranks."""

import math
import os
import re
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.config import Settings
from megatron.launch.fault_tolerance.watchdog import describe_hang
from megatron.launch.ipc.messages import CollectiveRecord
from megatron.model.block import Block
from megatron.training import loop
from megatron.training.callbacks import stragglers
from tests.launch.cluster import wait_until
from tests.launch.processes import acting, family_of, is_gone, launched
from tests.support.harness import run_ranks, run_script, write_config

# Each lasts twice the timeout, while rank 1 waits.
LONG_WORK = """
import hashlib, re, threading
from megatron.runtime import heartbeat
def for_a_while(work):
    end = time.monotonic() + 4
    while time.monotonic() < end:
        work()
def finish(*_):
    raise StopIteration
def evaluate():
    for_a_while(lambda: time.sleep(0.01))
def index():
    launcher_events.tell(launcher_events.Stepping(False))
    signal.signal(signal.SIGALRM, finish)
    signal.alarm(4)
    try:
        re.match("(a*)*b", "a" * 99)  # holds the interpreter
    except StopIteration:
        pass
    launcher_events.tell(launcher_events.Stepping(True))
def save():
    def write():
        with open("file", "wb") as file:
            file.write(bytes(2**17))
        time.sleep(0.2)
    writer = threading.Thread(target=for_a_while, args=(write,))
    writer.start()
    writer.join()
def upload():
    def send():
        time.sleep(0.2)
        heartbeat.add_remote_bytes(2**17)
    sender = threading.Thread(target=for_a_while, args=(send,))
    sender.start()
    sender.join()
def compile_elsewhere():
    heartbeat.expect_every(0)
    subprocess.run(["timeout", "4", "sh", "-c", "while :; do :; done"])
def retry_save():
    def write():
        with heartbeat.phase("storage"):
            time.sleep(0.01)
            heartbeat.add_remote_bytes(2**17)
    for_a_while(write)
def prepare():
    with heartbeat.phase("preparing"):
        evaluate()
def run_harness():
    with heartbeat.phase("evaluating"):
        evaluate()
def compile_here():
    exec("evaluate()", {"__name__": "torch._dynamo.convert_frame", "evaluate": evaluate})
def leave_training():
    launcher_events.activity.is_watched = False
    time.sleep(4)
if rank == 0:
    for work in (evaluate, index, save, upload, compile_elsewhere):
        work()
    for work_while_overdue in (retry_save, prepare, run_harness, compile_here):
        work_while_overdue()
    leave_training()
    open("pipe", "w").close()
else:
    open("pipe").read()
"""


def test_long_work_is_no_hang(job, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    result = run_script("deepy.py", *job(acting(LONG_WORK), hang_timeout=2), cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_compiling_and_evaluating_are_no_hang(tiny, tmp_path):
    keys = {"compile": True, "compile_cache": "cache", "num_layers": 1, "eval_iters": 300}
    config = write_config(tmp_path / "a.yml", tiny | keys | {"hang_timeout": 2})
    result = run_script("deepy.py", "train.py", config, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "cpu, compiled" in result.stdout


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("time.sleep(1000)", "rank 1 seems to hang: no rank has done any work"),
        (
            "from megatron.runtime import heartbeat; heartbeat.expect_every(0)\n    while 1: pass",
            "rank 1 seems to hang",
        ),
        ("os.kill(os.getpid(), signal.SIGSTOP); time.sleep(1000)", "rank 1 has been stopped"),
    ],
)
def test_a_hang_is_named_with_every_ranks_stack(job, tmp_path, code, cause):
    script = acting(f"def culprit():\n    {code}\nif not start: culprit() if rank == 1 else stay()")
    result = run_script("deepy.py", *job(script, num_gpus=3, hang_timeout=2), cwd=tmp_path)
    assert result.returncode == 0
    stacks = r"\nrank 1, innermost.*\n.* in culprit\n(.*\n)*ranks 0, 2, innermost.*\n.* in <lambda>"
    assert re.match(f"warning: {cause}.*{stacks}", result.stderr), result.stderr
    assert "in culprit" in (tmp_path / "logs/rank1.log").read_text()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_stopped_rank_outlives_neither_launcher_nor_agent(job, tmp_path, victim):
    script = "import os, signal; print(); os.kill(os.getpid(), signal.SIGSTOP)"
    with launched(job(script, num_gpus=1), tmp_path) as launcher:
        launcher.stdout.readline()
        family = family_of(launcher)
        wait_until(lambda: family[-1].status() == "stopped")
        family[victim].kill()
        wait_until(lambda: all(map(is_gone, family)), seconds=60)


def test_ranks_that_stand_alike_are_shown_once():
    def dump(file):
        return f'Thread 0x1:\n  File "other.py"\n\nThread 0x2:\n  File "{file}", line 1 in f\n'

    dumps = {rank: (f"rank {rank}", dump("torch/distributed/c10d.py")) for rank in range(4096)}
    text, suspects = describe_hang(600, [], dumps | {7: ("rank 7 on b", dump("loader.py"))}, {})
    assert suspects == [7]
    assert text.splitlines() == [
        "rank 7 on b seems to hang: no rank has done any work for hang_timeout (600 s)",
        "rank 7, innermost call first:",
        '  File "loader.py", line 1 in f',
        "ranks 0-6, 8-4095, innermost call first:",
        '  File "torch/distributed/c10d.py", line 1 in f',
    ]


def test_a_rank_in_a_collective_is_not_blamed_whatever_its_stack():
    dumps = {n: (f"rank {n}", f'Thread:\n  File "{name}"') for n, name in enumerate("xyy")}
    idle = CollectiveRecord({}, {})
    waiting = CollectiveRecord({"a": 5}, {"a": (5, "nccl:all_reduce")})
    assert describe_hang(600, [], dumps, {0: idle, 1: idle, 2: idle})[1] == [0]
    assert describe_hang(600, [], dumps, {0: waiting, 1: idle, 2: idle})[1] == [1, 2]


def _train_with_a_slow_rank(values):
    forward = Block.forward

    def slowly(*arguments):
        time.sleep(0.03 * (dist.get_rank() == 1))
        return forward(*arguments)

    quickly = {"STEPS_BETWEEN_SAMPLES": 1, "SECONDS_BETWEEN_COMPARISONS": 0}
    with mock.patch.object(Block, "forward", slowly), mock.patch.multiple(stragglers, **quickly):
        loop.train(Settings().updated(values, "the test"))


def test_a_slow_rank_is_named_once(tiny):
    keys = {"train_iters": 25, "eval_iters": 0, "zero_optimization": {"stage": 1}}
    run_ranks(2, _train_with_a_slow_rank, tiny | keys)
    [console] = Path(tiny["log_dir"]).glob("*_stdout.txt")
    assert re.findall(r"warning: slower .*: (rank \d) on ", console.read_text()) == ["rank 1"]


def test_a_rank_is_compared_with_its_own_stage():
    seconds = torch.tensor([1, 1, 2, 4, 4, math.nan])
    ratios = stragglers.over_peers(seconds, torch.tensor([0, 0, 0, 1, 1, 1]))
    assert ratios.nan_to_num(-1).tolist() == [1, 1, 2, 1, 1, -1]
