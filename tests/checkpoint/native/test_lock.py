"""One job to a folder, on file systems with locks, without them, and with locks for each host."""

import errno
import fcntl
import multiprocessing
import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from megatron.checkpoint.native import lock
from megatron.checkpoint.native.lock import OWNER, FolderLock, LockLostError
from megatron.errors import UserError
from megatron.training.saver import Saver
from megatron.training.starting import start_run
from tests.support.checkpoints import attempt, named, settings_of, steps_in
from tests.support.harness import run_ranks
from tests.support.train_command import give


def _unsupported(*_):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


FLOCKS = {"real": fcntl.flock, "missing": _unsupported, "local to each host": lambda *_: None}
NEVER = 10_000


def _hurry(patch, flock):
    patch.setattr(fcntl, "flock", FLOCKS[flock])
    patch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    patch.setattr(lock, "SECONDS_UNTIL_DEAD", NEVER)
    patch.setattr(lock, "_RACE_SECONDS", 0.01)


def _hold(root, flock, host, beat, pipe):
    patch = pytest.MonkeyPatch()
    _hurry(patch, flock)
    patch.setattr(lock, "HEARTBEAT_SECONDS", beat)
    if host:
        patch.setattr(lock.socket, "gethostname", lambda: host)
    held = FolderLock(root)
    pipe.send("held")
    pipe.recv()
    with pytest.raises(LockLostError):
        held.confirm()
    held.release()


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """Starts a process that takes the lock."""
    context, processes = multiprocessing.get_context("forkserver"), []

    def start(flock, host=None, beat=0.05):
        _hurry(monkeypatch, flock)
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_hold, args=(tmp_path, flock, host, beat, theirs)))
        processes[-1].start()
        theirs.close()
        assert ours.recv() == "held"
        return processes[-1], ours

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize(
    ("flock", "host"),
    [("real", None), ("missing", None), ("missing", "other"), ("local to each host", "other")],
)
def test_a_live_job_keeps_others_out_and_a_dead_one_does_not(
    tmp_path, monkeypatch, holder, flock, host
):
    process, _pipe = holder(flock, host)
    with pytest.raises(UserError, match="another job"):
        FolderLock(tmp_path)
    process.kill()
    process.join()
    if host:  # on its own host, there is no wait at all
        monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", 0.1)
    FolderLock(tmp_path).release()
    assert not (tmp_path / OWNER).exists()


def test_a_silent_job_that_was_replaced_writes_no_more(tmp_path, monkeypatch, holder):
    process, pipe = holder("missing", "other", beat=NEVER)
    monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", 0.1)
    successor = FolderLock(tmp_path)
    pipe.send("go on")
    process.join()
    assert process.exitcode == 0
    successor.confirm()
    successor.release()


def test_a_second_job_touches_neither_the_folder_nor_the_logs(small, tmp_path, monkeypatch):
    _hurry(monkeypatch, "real")
    values = named(small, tmp_path, "save")
    first = FolderLock(Path(values["save"]))
    [said] = run_ranks(1, attempt, values)
    first.release()
    assert said.startswith("error: save: another job")
    assert not Path(values["log_dir"]).exists()


def _start_slowly(values):
    started = start_run(settings_of(values))
    attempt(values)
    with pytest.raises(UserError, match=r"another job saved .*global_step6 while"):
        Saver(*started)
    with closing(Saver(*start_run(settings_of(values)))):
        pass


def test_a_job_that_started_before_another_ended_does_not_undo_it(small, tmp_path):
    values = named(small, tmp_path, "save")
    run_ranks(1, _start_slowly, values)
    assert steps_in(values["save"]) == {"2", "4", "6"}


def test_a_dead_nfs_clients_flock_does_not_block_for_ever(tmp_path, monkeypatch, holder):
    """A silent process under another host's name stands in for the client."""
    process, _pipe = holder("real", "other", beat=NEVER)
    monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", 0.1)
    FolderLock(tmp_path).release()
    monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", NEVER)
    FolderLock(tmp_path).release()  # at once: the stale lock is gone
    assert process.is_alive()


def test_a_frozen_job_on_this_machine_keeps_its_lock(tmp_path, monkeypatch, holder):
    _process, _pipe = holder("real", beat=NEVER)
    monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", 0.1)
    with pytest.raises(UserError, match="another job"):
        FolderLock(tmp_path)


@pytest.mark.slow
def test_the_command_takes_over_the_folders_of_a_lost_host(small, tmp_path):
    values = named(small, tmp_path, "save") | {"s3_path": str(tmp_path / "upload")}
    with ExitStack() as files:
        for key in ("save", "log_dir", "s3_path"):
            Path(values[key]).mkdir()
            Path(values[key], OWNER).write_text("token lost-host 1 1")
            fcntl.flock(files.enter_context(Path(values[key], ".lock").open("a")), fcntl.LOCK_EX)
        assert give(values, "deepy.py")[0] == 0
    assert steps_in(values["s3_path"]) == {"2", "4", "6"}
