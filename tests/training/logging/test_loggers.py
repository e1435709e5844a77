"""A logger that fails or stalls never stops training."""

import io
import json
import os
import resource
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest

from megatron.checkpoint import open_checkpoint
from megatron.config import Settings
from megatron.training import loop
from megatron.training.logging import async_logger, reporting
from megatron.training.logging.async_logger import AsyncLogger
from megatron.training.logging.metrics_file import append
from tests.launch.cluster import wait_until
from tests.launch.processes import is_gone
from tests.support.checkpoints import named
from tests.support.harness import column, read_metrics, run_ranks, run_script, train, write_config


def _train_impatiently(values):
    async_logger._CLOSING_SECONDS = reporting._TIMEOUT_SECONDS = 1
    loop.train(Settings().updated(values, "the test"))


def last_step(values):
    return open_checkpoint(values["save"]).progress.counters.step


def test_a_log_folder_that_hangs(tiny, tmp_path):
    """A pipe that nobody opens blocks as a dead network disk does."""
    values = named(tiny, tmp_path, "save") | {"checkpoint_factor": 2}
    Path(values["log_dir"]).mkdir()
    os.mkfifo(Path(values["log_dir"], "metrics.jsonl"))
    run_ranks(1, _train_impatiently, values)
    assert last_step(values) == 10
    [copy] = Path(values["log_dir"]).glob("*_stdout.txt")
    assert copy.read_text().count("the logger for metrics.jsonl has stalled") == 1


def _train_with_an_unread_console(values):
    _unread, end = os.pipe()
    os.set_blocking(end, False)
    os.write(end, bytes(2**20))
    os.set_blocking(end, True)
    sys.stdout = io.TextIOWrapper(io.FileIO(end, "w"), write_through=True)  # as under `-u`
    _train_impatiently(values)
    sys.stdout = sys.__stdout__


def test_a_console_that_nobody_reads(tiny):
    run_ranks(1, _train_with_an_unread_console, tiny)
    assert len(column(read_metrics(tiny["log_dir"]), "loss")) == 10


def test_loggers_that_cannot_start(tiny, tmp_path):
    values = named(tiny, tmp_path, "save")
    train(values | {"exit_interval": 5})
    (tmp_path / "file").touch()
    broken = {"log_dir": str(tmp_path / "file/logs"), "tensorboard_dir": str(tmp_path / "file/tb")}
    run_ranks(1, _train_impatiently, values | broken)
    assert last_step(values) == 10


def _train_with_wandb_frozen(values):
    """Its service is a process of its own, which we stop once it has the first step."""
    from megatron.training.logging import trackers

    log, frozen = trackers._Wandb.log, threading.Event()
    services = []

    def log_and_freeze(tracker, step, metrics):
        log(tracker, step, metrics)
        if not frozen.is_set():
            services.extend(psutil.Process().children())
            for service in services:
                service.suspend()
            async_logger._CLOSING_SECONDS = 1
            frozen.set()

    conclude = loop.Evaluator.on_end
    loop.Evaluator.on_end = lambda *args: frozen.wait(120) and conclude(*args)
    trackers._Wandb.log = log_and_freeze
    loop.train(Settings().updated(values, "the test"))
    for service in services:
        service.kill()
    return len(services)


@pytest.mark.slow
def test_a_frozen_wandb(tiny, tmp_path):
    values = named(tiny, tmp_path, "save") | {"use_wandb": True}
    assert run_ranks(1, _train_with_wandb_frozen, values) == [1]
    assert last_step(values) == 10


FREEZE_WANDB = """
import psutil, pathlib
from megatron.training.logging import async_logger
while not list(pathlib.Path("logs").glob("wandb/*/run-*.wandb")): time.sleep(0.1)
time.sleep(3)
[service] = psutil.Process().children()
service.suspend()
pathlib.Path("service").write_text(str(service.pid))
async_logger._CLOSING_SECONDS = 1
for _ in range(3000): print("x" * 999)
"""


@pytest.mark.slow
def test_the_command_ends_though_wandb_is_frozen(tiny, tmp_path):
    (tmp_path / "faults.json").write_text(json.dumps([(0, 3, FREEZE_WANDB)]))
    optimizer = tiny["optimizer"] | {"type": "tests.launch.faults.Faulty"}
    keys = {"use_wandb": True, "optimizer": optimizer, "hang_timeout": 20, "max_restarts": 0}
    config = write_config(tmp_path / "a.yml", tiny | keys)
    result = run_script("deepy.py", "train.py", config, cwd=tmp_path)
    service = psutil.Process(int((tmp_path / "service").read_text()))
    service.resume()  # it leads a session of its own, and ends once it sees that its rank has
    assert result.returncode == 0, result.stderr
    assert "iteration       10/" in result.stdout
    wait_until(lambda: is_gone(service))


class Lines:
    def __init__(self, path):
        self.path = path

    def write(self, number):
        append(self.path, json.dumps({"step": number}) + "\n")

    def close(self):
        pass


def _write_through_a_full_disk(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    warned, warnings = threading.Event(), []
    resource.setrlimit(resource.RLIMIT_FSIZE, (30, resource.RLIM_INFINITY))
    box = AsyncLogger(
        "lines", lambda: Lines(path), lambda text: (warnings.append(text), warned.set())
    )
    for number in range(6):
        box.send(lambda lines, number=number: lines.write(number))
    assert warned.wait(60)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert box.close()
    return warnings


def test_no_line_is_lost_or_torn_once_a_full_disk_has_room_again(tmp_path):
    [[warning]] = run_ranks(1, _write_through_a_full_disk, tmp_path / "metrics.jsonl")
    assert "File too large" in warning
    assert column(read_metrics(tmp_path), "step") == list(range(6))


def test_a_stalled_logger_holds_a_bounded_backlog(tmp_path):
    gate, seen, warnings = threading.Event(), [], []
    box = AsyncLogger("lines", lambda: gate.wait() and Lines(tmp_path), warnings.append)
    for number in range(2 * async_logger.BACKLOG):
        box.send(lambda _, number=number: seen.append(number))
    gate.set()
    assert box.close()
    assert seen == list(range(async_logger.BACKLOG - 1))
    assert len(warnings) == 1
