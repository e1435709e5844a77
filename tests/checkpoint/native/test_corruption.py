"""A damaged checkpoint is named and passed over, on all ranks alike."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from benchmarks.checkpoint_damage import NAMED, PASSED_OVER, outcomes
from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.native.format import json_checksum
from megatron.errors import UserError
from megatron.storage import paths
from tests.support.checkpoints import (
    assert_bit_equal,
    attempt,
    attempts,
    flip_last_bit,
    named,
    plan,
    steps_in,
    stored,
)
from tests.support.harness import run_ranks


def test_no_harm_to_any_file_is_loaded_silently(tmp_path):
    by_file = outcomes(tmp_path, flips=2)
    assert by_file.pop("latest").keys() <= {NAMED, PASSED_OVER}
    assert len(by_file) == 6  # manifest, index, two shards, and the tokenizer's two
    assert all(counts == {PASSED_OVER: 6} for counts in by_file.values()), by_file


def test_the_run_goes_on_from_the_newest_whole_step(finished, unbroken):
    values, root = finished
    flip_last_bit(root / "global_step6/rank00001.safetensors")  # only loading shows it, on rank 1
    for path in (root / "global_step4").glob("*.*"):
        path.unlink()
    said, _ = run_ranks(2, attempt, values)
    assert f"warning: {root}/global_step6/rank00001.safetensors is corrupt" in said
    assert f"warning: {root}/global_step4/manifest.json is corrupt: it is missing" in said
    assert f"resuming from {root}/global_step2" in said
    assert steps_in(root) == {"2", "4", "6", "4.damaged", "6.damaged"}
    assert_bit_equal(stored(root), stored(unbroken["save"]))


def _attempt_with_one_bad_view(values):
    """As where one host's cache holds a torn copy."""
    read_bytes = Path.read_bytes
    if os.environ["RANK"] == "1":
        Path.read_bytes = lambda path: read_bytes(path)[: 9 if "step6" in str(path) else None]
    return attempt(values)


def test_what_one_rank_sees_damaged_all_pass_over(finished, unbroken):
    values, root = finished
    said, _ = run_ranks(2, _attempt_with_one_bad_view, values)
    assert "global_step6/manifest.json is corrupt" in said
    assert f"resuming from {root}/global_step4" in said
    assert_bit_equal(stored(root), stored(unbroken["save"]))


def test_with_none_whole_the_run_stops_and_nothing_moves(finished, tmp_path):
    values, root = finished
    for step in (2, 4, 6):
        flip_last_bit(root / f"global_step{step}/rank00000.safetensors")
    asked = named(values, tmp_path, "branch") | {"load": str(root), "iteration": 4}
    values |= {"load": str(root)}
    (none_whole, one_step), _ = run_ranks(2, attempts, values, asked)
    assert f"error: no checkpoint in {root} is intact" in none_whole
    assert none_whole.count("rank00000.safetensors is corrupt") == 3
    assert one_step.startswith(f"error: {root}/global_step4/rank00000.safetensors is corrupt")
    assert steps_in(root) == {"2", "4", "6"}
    for step in (2, 4):
        shutil.rmtree(root / f"global_step{step}")
    for path in (root / "global_step6").glob("*.*"):
        path.unlink()
    with pytest.raises(UserError, match="is intact"):
        plan(values, 2)
    shutil.rmtree(root / "global_step6")
    with pytest.raises(UserError, match="latest names 'global_step6', which is not there"):
        plan(values, 2)


def test_a_damaged_one_is_not_among_those_kept(finished):
    values, root = finished
    flip_last_bit(root / "global_step4/rank00001.safetensors")
    longer = {"train_iters": 8, "lr_decay_iters": 6, "keep_last_n_checkpoints": 3}
    said, _ = run_ranks(2, attempt, values | longer)
    assert f"warning: {root}/global_step4/rank00001.safetensors is corrupt" in said
    assert steps_in(root) == {"2", "4.damaged", "6", "8"}


def test_only_training_takes_another_step_than_it_was_asked_for(finished):
    values, root = finished
    (root / "global_step6/manifest.json").write_text("[" * 100_000)
    assert plan(values | {"save": None, "load": str(root)}, 2).start.counters.step == 4
    with pytest.raises(UserError, match=r"global_step6/manifest\.json is corrupt"):
        open_checkpoint(str(root))


def test_a_file_out_of_reach_or_too_new_is_not_taken_for_damage(finished):
    values, root = finished
    path = root / "global_step6/manifest.json"
    content = json.loads(path.read_text()) | {"format_version": 99}
    del content["checksum"]
    path.write_text(json.dumps(content | {"checksum": json_checksum(content)}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade deepy"):
        plan(values, 2)
    path.unlink()
    path.symlink_to(path)  # root may read any file, but not this
    with pytest.raises(UserError, match=r"cannot read .*manifest\.json"):
        plan(values, 2)


def _failing(action, number, is_struck, times):
    """Stands in for a disk or a file server that gives that error so many times."""
    left = iter(range(times))

    def failing(path, *args, **options):
        if is_struck(str(path)) and next(left, None) is not None:
            raise OSError(number, os.strerror(number))
        return action(path, *args, **options)

    return failing


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("method", ["iterdir", "stat", "open"])
def test_a_passing_read_error_costs_no_checkpoint(finished, monkeypatch, method, number):
    values, root = finished
    monkeypatch.setattr(paths, "_SECONDS_BETWEEN_TRIES", [0] * 3)
    expected = stored(root)
    for name in ("latest", "global_step6", "manifest.json", "rank00001.safetensors"):
        with monkeypatch.context() as patch:
            action = getattr(Path, method)
            patch.setattr(
                Path, method, _failing(action, number, lambda p, n=name: p.endswith(n), 3)
            )
            run = plan(values, 2)
            assert (run.start.counters.step, run.faults) == (6, {})
            assert_bit_equal(stored(root), expected)


def test_a_lasting_read_error_is_damage_only_while_the_server_answers(finished, monkeypatch):
    values, _ = finished
    monkeypatch.setattr(paths, "_SECONDS_BETWEEN_TRIES", [0])
    monkeypatch.setattr(Path, "open", _failing(Path.open, errno.EIO, lambda p: "step6" in p, 99))
    assert plan(values, 2).start.counters.step == 4
    monkeypatch.setattr(os, "statvfs", _failing(os.statvfs, errno.EIO, bool, 99))
    with pytest.raises(UserError, match=r"cannot read .*global_step6/manifest\.json"):
        plan(values, 2)
