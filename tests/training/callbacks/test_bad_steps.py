"""Steps that are not finite, loss spikes, and running out of memory."""

import json
import resource
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.native.format import step_folders
from megatron.config import Settings
from megatron.data import write_token_file
from megatron.engines import TorchEngine
from megatron.errors import UserError
from megatron.training import loop, starting
from tests.support.checkpoints import assert_bit_equal, named, plan, repeatable, stored
from tests.support.harness import column, read_metrics, run_ranks, train
from tests.support.probes import layout


def events(values):
    lines = Path(values["log_dir"], "events.jsonl").read_text().splitlines()
    return [(event["event"], event["step"]) for event in map(json.loads, lines)]


def _train_with_fault(values, fault, steps):
    """The last rank meets the fault between the backward pass and the update."""
    update, count = TorchEngine.update, iter(range(1, 1000))

    def faulty(engine):
        if next(count) in steps and dist.get_rank() == dist.get_world_size() - 1:
            for shard in engine.model.shards:
                fault(shard.values)
        return update(engine)

    TorchEngine.update = faulty
    loop.train(Settings().updated(values, "the test"))


def _spoil_gradient(weight):
    weight.grad.fill_(torch.nan)


def _ruin_weight(weight):
    weight.fill_(1e30)


@pytest.mark.parametrize("keys", [layout(2, zero=1), layout(1, 1, 2)])
def test_one_ranks_bad_gradient_skips_the_step_on_all(tiny, tmp_path, keys):
    values = named(tiny, tmp_path, "save") | keys | {"extra_save_iters": [1, 3], "log_interval": 5}
    run_ranks(2, _train_with_fault, values | {"exit_interval": 4}, _spoil_gradient, {2, 3})
    assert_bit_equal(stored(values["save"], 3), stored(values["save"], 1))
    assert column(train(values, 2), "skipped_steps") == [2, 0]
    assert events(values) == [("skipped", 2), ("skipped", 3), ("resumed", 4)]


def test_ruined_weights_never_replace_the_last_sound_checkpoint(tiny, tmp_path):
    """Step 6's own loss is finite, so its checkpoint looks sound until step 7 has run."""
    keys = {"checkpoint_factor": 2, "keep_last_n_checkpoints": 1, "train_iters": 30}
    values = named(tiny, tmp_path, "save") | keys | {"max_skipped_steps": 10}
    with pytest.raises(UserError, match=r"in 10 steps in a row, up to step 16.* from step 4"):
        run_ranks(1, _train_with_fault, values, _ruin_weight, {6})
    assert list(step_folders(Path(values["save"]))) == [4]
    assert repeatable(train(values)) == repeatable(train(named(values, tmp_path, "unbroken")))


@pytest.fixture
def spiky(tiny, tmp_path):
    """Counting, which is soon learnt, but for the noise that steps 21 to 24 are dealt."""
    prefix = str(tmp_path / "counting")
    values = tiny | {
        "data_path": prefix,
        "split": "1,0,0",
        "pack_impl": "unpacked",
        "eval_iters": 0,
        "train_iters": 26,
        "num_layers": 1,
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "Adam", "params": {"lr": 2e-2}},
    }
    count = 8 * 40
    write_token_file(prefix, [[n // 256 + 1, n % 256 + 1, *[1] * 15] for n in range(count)], 301)
    heads = plan(values).samples("train").read(np.arange(8 * 20, 8 * 24)).tokens[:, :2] - 1
    documents = [list(range(1, 18))] * count
    for number in heads @ [256, 1]:
        documents[number] = np.random.RandomState(number).randint(20, 300, 17).tolist()
    write_token_file(prefix, documents, 301)
    return values


ROLLBACK = {"spike_threshold": 1.0, "spike_steps": 3, "spike_margin": 4}


def _train_and_count_old_optimizers(values):
    optimizers, counts, build = weakref.WeakSet(), [], starting.build_engine

    def counting(*arguments):
        counts.append(len(optimizers))
        engine = build(*arguments)
        optimizers.add(engine.optimizer)
        return engine

    starting.build_engine = counting
    loop.train(Settings().updated(values, "the test"))
    return counts


@pytest.mark.parametrize(
    "keys",
    [
        layout(2, zero=1, precision="bf16"),
        pytest.param(layout(2, zero=3, precision="bf16"), marks=pytest.mark.slow),
        pytest.param(layout(2, zero=2, engine="deepspeed"), marks=pytest.mark.slow),
    ],
)
def test_a_spike_is_undone_and_a_resume_replays_that_history(spiky, tmp_path, keys):
    skip = {"data_phases": [{"step": 17, "skip_steps": 11}]}
    by_hand = named(spiky, tmp_path, "by-hand") | keys | skip
    expected = repeatable(train(by_hand, 2))

    saving = {"checkpoint_factor": 6, "keep_last_n_checkpoints": 1}
    values = named(spiky, tmp_path, "save") | keys | ROLLBACK | saving
    held = run_ranks(2, _train_and_count_old_optimizers, values | {"exit_interval": 24})
    assert held == [[0, 0]] * 2
    assert events(values) == [("rolled_back", 17), ("resumed", 12)]
    assert repeatable(train(values | {"spike_threshold": None}, 2)) == expected
    assert_bit_equal(stored(values["save"]), stored(by_hand["save"]))


def test_the_history_depends_on_neither_the_checkpoints_nor_the_log_interval(spiky, tmp_path):
    rarely = named(spiky, tmp_path, "rarely") | ROLLBACK | {"log_interval": 26}
    often = named(spiky, tmp_path, "often") | ROLLBACK | {"checkpoint_factor": 3}
    train(rarely)
    train(often | {"exit_interval": 22})  # in the middle of the spike
    train(often)
    assert [step for _, step in events(rarely)] == [17, 0]
    assert [step for _, step in events(often)] == [22, 17, 15]
    assert_bit_equal(stored(often["save"]), stored(rarely["save"]))


def test_spikes_without_end_stop_the_run_at_a_sound_checkpoint(spiky, tmp_path):
    keys = {"spike_steps": 1, "spike_margin": 1, "max_rollbacks": 1, "checkpoint_factor": 5}
    values = named(spiky, tmp_path, "save") | ROLLBACK | keys
    with pytest.raises(UserError, match=r"rolled back 1 times \(max_rollbacks\).* from step 15"):
        train(values)
    assert open_checkpoint(values["save"]).progress.counters.step == 15


def _at_rate(values, lr):
    return values | {"optimizer": {"type": "Adam", "params": {"lr": lr}}}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rate_that_is_too_high_costs_neither_checkpoints_nor_batches(spiky, tmp_path, ranks):
    spiky |= {"train_iters": 18, "checkpoint_factor": 4, "keep_last_n_checkpoints": 3}
    values = named(spiky, tmp_path, "save")
    train(values | {"exit_interval": 12}, ranks)
    keys = {"spike_threshold": 1.0, "spike_margin": 8, "override_lr_scheduler": True}
    with pytest.raises(UserError, match=r"at step 13 has failed.* Resume from step 12,"):
        train(_at_rate(values, 30) | keys, ranks)
    assert [step for event, step in events(values) if event == "rolled_back"] == [13, 13]
    assert list(step_folders(Path(values["save"]))) == [4, 8, 12]
    [console] = Path(values["log_dir"]).glob("*_stdout.txt")
    assert "\noptimizer.params.lr changed from 0.02 to 30\n" in console.read_text()
    unbroken = train(named(spiky, tmp_path, "unbroken"), ranks)
    assert repeatable(train(values, ranks)) == repeatable(unbroken)


def test_a_rollback_keeps_the_steps_before_a_change_that_an_earlier_job_made(spiky, tmp_path):
    values = named(spiky, tmp_path, "save") | ROLLBACK | {"checkpoint_factor": 6}
    train(values | {"exit_interval": 18})
    values = _at_rate(values, 1e-2)
    train(values | {"exit_interval": 20, "override_lr_scheduler": True})
    train(values)
    assert events(values)[-2:] == [("rolled_back", 19), ("resumed", 18)]


def test_a_failure_names_a_checkpoint_that_is_within_the_margin(spiky, tmp_path):
    values = named(spiky, tmp_path, "save") | {"keep_last_n_checkpoints": 1}
    train(values | {"exit_interval": 19})
    keys = {"spike_steps": 1, "spike_margin": 1, "max_rollbacks": 1}
    with pytest.raises(UserError, match=r"\(max_rollbacks\)\. Resume from step 19,"):
        train(values | ROLLBACK | keys)


def test_rolling_back_needs_checkpoints(tiny):
    with pytest.raises(UserError, match="spike_threshold rolls back to a checkpoint"):
        plan(tiny | ROLLBACK)


def _train_in_little_memory(values):
    limit = psutil.Process().memory_info().vms + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    loop.train(Settings().updated(values, "the test"))


def test_out_of_memory_says_what_to_change(tiny):
    keys = {"mlp_width": 2**17, "train_batch_size": 512, "train_micro_batch_size_per_gpu": 512}
    with pytest.raises(UserError, match="out of memory") as raised:
        run_ranks(1, _train_in_little_memory, tiny | keys | {"num_layers": 1})
    assert "train_micro_batch_size_per_gpu below 512" in str(raised.value)
    assert "checkpoint_activations: true" in str(raised.value)
    assert "zero_optimization" not in str(raised.value)  # one rank has nothing to split over
    assert read_metrics(tiny["log_dir"]) == []
