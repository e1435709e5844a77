"""Going back, rotation and milestones."""

import shutil
from contextlib import closing
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from megatron.checkpoint import Counters
from megatron.checkpoint.native.retention import steps_to_keep
from megatron.training.saver import Saver
from megatron.training.starting import start_run
from tests.support.checkpoints import (
    assert_bit_equal,
    attempt,
    attempts,
    flip_last_bit,
    named,
    plan,
    settings_of,
    steps_in,
    stored,
)
from tests.support.harness import run_ranks


def test_later_steps_outlast_a_run_that_saves_at_other_steps(finished, unbroken):
    values, root = finished
    (root / "latest").write_text("\ufeffglobal_step2\r\n")
    said, _ = run_ranks(2, attempt, values | {"checkpoint_factor": 5, "keep_last_n_checkpoints": 1})
    assert f"warning: {root}/global_step4 is kept as global_step4.superseded-" in said
    assert steps_in(root) == {"6", "4.superseded", "6.superseded"}
    assert_bit_equal(stored(*root.glob("global_step4.*")), stored(unbroken["save"], 4))


def _count_a_skip(progress):
    counters = progress.counters.model_copy(update={"skips_in_a_row": 1})
    return progress.model_copy(update={"counters": counters})


def _rewind(values):
    with closing(Saver(*start_run(settings_of(values)))) as saver:
        return saver.rewind(1), saver.rewind(5, _count_a_skip), "\n".join(saver.poll(wait=True))


def test_a_rewind_takes_the_newest_whole_step_and_amends_it(finished, tmp_path):
    values, root = finished
    copy = shutil.copytree(root, tmp_path / "copy")
    flip_last_bit(root / "global_step4/rank00001.safetensors")
    first, second = run_ranks(2, _rewind, values | {"s3_path": str(copy)})
    assert first[:2] == second[:2] == (None, 2)
    assert "global_step4/rank00001.safetensors is corrupt" in first[2]
    assert steps_in(root) == {"2", "4.damaged", "6.superseded"}
    assert steps_in(copy) == {"2", "4.superseded", "6.superseded"}
    for folder in (root, copy):
        run = plan(values | {"save": str(folder)}, 2)
        assert (run.start.counters.step, run.start.counters.skips_in_a_row, run.faults) == (
            2,
            1,
            {},
        )


def _save_ahead_of_trust(values):
    held = []
    with closing(Saver(*start_run(settings_of(values)))) as saver:
        for step, trusted in [(1, 0), (2, 0), (3, 1), (4, 2), (4, 3), (4, 4)]:
            saver.poll(trusted_step=trusted)
            saver.save(Counters(step=step))
            saver.poll(wait=True, trusted_step=trusted)
            held.append("".join(sorted(steps_in(values["save"]))))
    return held


def test_rotation_waits_until_a_newer_step_is_trusted(small, tmp_path):
    values = named(small, tmp_path, "save") | {"keep_last_n_checkpoints": 1}
    assert run_ranks(1, _save_ahead_of_trust, values) == [["1", "12", "123", "234", "34", "4"]]


@given(st.sets(st.integers(0, 30), min_size=1), st.integers(1, 5), st.integers(0, 30))
def test_any_return_to_a_trusted_step_finds_what_it_would_without_rotation(steps, count, trusted):
    kept = steps_to_keep(sorted(steps), count, trusted)
    assert len(kept) >= min(count, len(steps))
    for goal in range(trusted, 31):
        newest = [max((s for s in held if s <= goal), default=None) for held in (kept, steps)]
        assert newest[0] == newest[1]
    assert steps_to_keep(sorted(steps), count, None) == sorted(steps)[-count:]


def test_milestones_hold_the_weights_alone_and_are_never_deleted(unbroken, tmp_path):
    values = named(unbroken, tmp_path, "save")
    values |= {"checkpoint_factor": None, "milestone_factor": 2, "keep_last_n_checkpoints": 1}
    milestones = Path(values["save"], "milestones")
    tuned = named(unbroken, tmp_path, "tuned") | {"load": str(milestones), "iteration": 4}
    said, _ = run_ranks(2, attempts, values | {"exit_interval": 3}, values, tuned)
    assert (steps_in(values["save"]), steps_in(milestones)) == ({"6"}, {"2", "4", "6"})
    for step in (2, 4, 6):
        weights = {k: v for k, v in stored(unbroken["save"], step).items() if ":" not in k}
        assert_bit_equal(stored(milestones, step), weights)
    assert "at step 4, with a fresh optimizer" in said[2]


def test_a_step_whose_milestone_failed_is_not_rotated_away(unbroken, tmp_path):
    values = named(unbroken, tmp_path, "save")
    values |= {"milestone_factor": 4, "keep_last_n_checkpoints": 1}
    Path(values["save"]).mkdir()
    Path(values["save"], "milestones").write_text("in the way")
    said, _ = run_ranks(2, attempt, values)
    assert "warning: the milestone global_step4 was not saved" in said
    assert steps_in(values["save"]) == {"4", "6"}


def test_a_run_started_with_iteration_at_its_newest_step_can_restart(finished):
    values, root = finished
    values |= {"load": str(root), "iteration": 6, "train_iters": 10, "lr_decay_iters": 6}
    (_, restarted), _ = run_ranks(2, attempts, values | {"exit_interval": 8}, values)
    assert f"resuming from {root}/global_step8" in restarted
