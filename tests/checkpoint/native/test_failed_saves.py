"""Kills, full disks and lost mounts during a save."""

import os
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from megatron.checkpoint import Counters, NotFiniteError
from megatron.checkpoint.native import save_folder
from megatron.checkpoint.native.snapshot import Snapshot
from megatron.engines import TorchEngine
from megatron.storage import paths
from megatron.training.saver import Saver
from megatron.training.starting import start_run
from tests.support.checkpoints import (
    assert_bit_equal,
    attempt,
    attempts,
    named,
    settings_of,
    steps_in,
    stored,
)
from tests.support.harness import column, read_metrics, run_ranks

PHASES = {
    "writing a shard": (paths, "sync", 1, "global_step2"),
    "before the rename": (Path, "rename", 0, "global_step2"),
    "before latest": (save_folder, "replace_content", 0, "global_step2"),
    "while deleting": (save_folder.shutil, "rmtree", 0, "global_step4"),
}


def _train_until_killed(values, phase):
    """The kill strikes one rank in one phase of the save of step 4."""
    owner, name, rank, _ = PHASES[phase]
    original = getattr(owner, name)

    def fatal(first, *args, **kwargs):
        is_idle = name == "rmtree" and not os.path.exists(first)  # noqa: PTH110
        has_begun = any(Path(values["save"]).glob("*global_step4*"))
        if os.environ["RANK"] == str(rank) and has_begun and not is_idle:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(first, *args, **kwargs)

    setattr(owner, name, fatal)
    attempt(values)


def test_a_kill_in_any_phase_of_a_save_loses_nothing(unbroken, tmp_path):
    runs = [named(unbroken, tmp_path, phase) | {"keep_last_n_checkpoints": 1} for phase in PHASES]
    for values, (phase, (*_, latest)) in zip(runs, PHASES.items(), strict=True):
        with pytest.raises((ChildProcessError, AssertionError)):
            run_ranks(2, _train_until_killed, values, phase)
        assert Path(values["save"], "latest").read_text() == latest, phase
    run_ranks(2, attempts, *runs)
    for values in runs:
        losses = [column(read_metrics(run["log_dir"]), "loss") for run in (values, unbroken)]
        assert losses[0] == losses[1]
        assert_bit_equal(stored(values["save"]), stored(unbroken["save"]))
        assert steps_in(values["save"]) - {"4.superseded"} == {"6"}


def _train_while_the_thread_stalls(values):
    """The copy of step 2 starts after step 3's backward pass, and its write after that step."""
    take, sync, accumulate = Snapshot.take, paths.sync, TorchEngine.accumulate
    passes = []

    def stalled(action, is_ready):
        def late(*args):
            while not is_ready():
                time.sleep(0.05)
            time.sleep(0.05)  # for an update that did not wait to get ahead
            return action(*args)

        return late

    TorchEngine.accumulate = lambda *args: passes.append(accumulate(*args))
    Snapshot.take = stalled(take, lambda: len(passes) >= 3)
    paths.sync = stalled(sync, lambda: len(passes) >= 4)
    attempt(values)


def test_training_goes_on_during_a_save_and_does_not_leak_into_it(unbroken, tmp_path):
    values = named(unbroken, tmp_path, "stalled")
    run_ranks(2, _train_while_the_thread_stalls, values)
    assert_bit_equal(stored(values["save"], 2), stored(unbroken["save"], 2))


@pytest.fixture
def disk(tmp_path):
    """A file system of 1 MB, which holds a few checkpoints."""
    point = tmp_path / "disk"
    point.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", str(point)]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield point
    subprocess.run(["umount", "--lazy", str(point)], capture_output=True)


def _fill(disk):
    with pytest.raises(OSError, match="No space"), (disk / "ballast").open("wb") as file:
        file.write(bytes(2**20))


def _empty(disk):
    (disk / "ballast").unlink()


def _unmount(disk):
    """It stays within reach under another name, as it would for other hosts."""
    (elsewhere := disk.with_name("elsewhere")).mkdir()
    subprocess.run(["mount", "--bind", str(disk), str(elsewhere)], check=True)
    subprocess.run(["umount", "--lazy", str(disk)], check=True)


def _remount(disk):
    subprocess.run(["mount", "--bind", str(disk.with_name("elsewhere")), str(disk)], check=True)
    subprocess.run(["umount", "--lazy", str(disk.with_name("elsewhere"))], check=True)


def _attempt_with_events(values, disk, events):
    """Each event falls just before the save of its step, once the save before has ended."""
    save = Saver.save

    def eventful(saver, counters, states):
        saver._collect(wait=True)
        if os.environ["RANK"] == "0" and (event := events.pop(counters.step, None)):
            event(disk)
        return save(saver, counters, states)

    Saver.save = eventful
    return attempt(values)


@pytest.mark.parametrize(
    ("fault", "repair", "cause"), [(_fill, _empty, "No space"), (_unmount, _remount, "not mounted")]
)
def test_a_run_outlives_a_failed_save(unbroken, tmp_path, disk, fault, repair, cause):
    values = named(unbroken, tmp_path, "disk") | {"keep_last_n_checkpoints": 2}
    said, _ = run_ranks(2, _attempt_with_events, values, disk, {4: fault, 6: repair})
    [warning] = [line for line in said.splitlines() if line.startswith("warning: saving")]
    assert "global_step4" in warning and cause in warning
    assert steps_in(disk) == {"2", "6"}
    assert_bit_equal(stored(disk), stored(unbroken["save"]))


@pytest.mark.parametrize(("keys", "last"), [({"checkpoint_factor": 1}, 5), ({}, 6)])
def test_saves_that_keep_failing_stop_the_run(unbroken, tmp_path, disk, keys, last):
    """After `max_failed_saves`, or at the last step."""
    values = named(unbroken, tmp_path, "disk") | keys | {"keep_last_n_checkpoints": 1}
    said, _ = run_ranks(2, _attempt_with_events, values, disk, {3 if keys else 4: _fill})
    assert f"error: saving global_step{last} to {disk} failed" in said
    assert "2" in steps_in(disk) and steps_in(disk) <= {"1", "2"}
    assert_bit_equal(stored(disk), stored(unbroken["save"], 2))


def _save_a_nan(values):
    run, engine = start_run(settings_of(values))
    if os.environ["RANK"] == "1":
        owned = next(shard for shard in engine.model.shards if shard.owned_regions)
        owned.values[-1] = float("nan")
    with closing(Saver(run, engine)) as saver, pytest.raises(NotFiniteError, match="step 7"):
        saver.save(Counters(step=7))
        saver.poll(wait=True)


def test_weights_that_are_not_finite_are_not_saved(finished):
    values, root = finished
    run_ranks(2, _save_a_nan, values | {"keep_last_n_checkpoints": 1})
    assert steps_in(root) == {"2", "4", "6"}
