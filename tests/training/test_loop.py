"""What the loop computes and reports."""

import math
from pathlib import Path

import pytest
import torch

from megatron.checkpoint import open_checkpoint
from megatron.config import Settings
from megatron.errors import UserError
from megatron.training.starting import start_run
from tests.support.checkpoints import assert_bit_equal, named, stored
from tests.support.harness import column, run_ranks, train
from tests.support.probes import PYTHIA, layout, start


def test_a_logged_loss_is_the_mean_of_its_steps(tiny, tmp_path):
    each = column(train(tiny), "loss")
    means = column(train(named(tiny, tmp_path, "means") | {"log_interval": 5}), "loss")
    assert means == pytest.approx([sum(each[:5]) / 5, sum(each[5:]) / 5], abs=1e-12)


def test_a_curriculum_cuts_the_samples_on_any_layout(tiny, tmp_path):
    schedule = {"total_curriculum_step": 6, "difficulty_step": 4}
    block = {
        "enabled": True,
        "min_difficulty": 4,
        "max_difficulty": 16,
        "schedule_config": schedule,
    }
    values = tiny | PYTHIA | {"curriculum_learning": block, "train_iters": 7}
    expected = train(values)
    assert column(expected, "seq_length") == [4, 8, 8, 12, 12, 16, 16]
    assert column(expected, "tokens")[-1] == 8 * 76
    actual = train(named(values, tmp_path, "split") | layout(1, 2, 2, sequence=True))
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)


def test_masked_tokens_weigh_the_same_in_every_micro_batch(tiny, tmp_path):
    from megatron.data import write_token_file

    documents = [list(range(1, 4 if index % 2 else 18)) for index in range(64)]
    write_token_file(tmp_path / "uneven", documents, 301)
    values = tiny | {
        "data_path": str(tmp_path / "uneven"),
        "pack_impl": "unpacked",
        "eval_iters": 0,
    }
    whole = column(train(values | {"train_micro_batch_size_per_gpu": 8}), "loss")
    for keys in (layout(train_micro_batch_size_per_gpu=1), layout(data=2, zero=2)):
        assert column(train(values | keys, keys["num_gpus"]), "loss") == pytest.approx(
            whole, abs=1e-5
        )


def _norms_at_rate_zero(values):
    engine, [batch] = start(values)
    norms = []
    for _ in range(3):
        engine.accumulate(batch)
        norms.append(float(engine.update().grad_norm))
    return norms


def test_gradients_do_not_linger_and_do_not_depend_on_the_zero_stage(tiny):
    values = tiny | {"precision": "bf16", "optimizer": {"type": "Adam", "params": {"lr": 0}}}
    norms = [
        run_ranks(2, _norms_at_rate_zero, values | layout(2, zero=zero))[0] for zero in range(3)
    ]
    assert all(len(set(repeats)) == 1 for repeats in norms)
    assert norms[1] == pytest.approx(norms[0], rel=1e-6)
    # Stage 2 rounds each micro-batch's gradient to bf16 before it adds it.
    assert norms[2] == pytest.approx(norms[0], rel=1e-3)


def _step_length(values):
    engine, [batch] = start(values)
    before = [shard.values.clone() for shard in engine.model.shards]
    engine.accumulate(batch)
    norm = float(engine.update().grad_norm)
    moves = [
        (shard.values - old).flatten()
        for shard, old in zip(engine.model.shards, before, strict=True)
    ]
    return norm, float(torch.cat(moves).norm())


@pytest.mark.parametrize(("limit", "precision"), [(1.0, "fp32"), (0.25, "fp16"), (0, "fp32")])
def test_clipping(tiny, limit, precision):
    values = tiny | {
        "optimizer": {"type": "SGD", "params": {"lr": 1}},
        "weight_decay": 0,
        "warmup": 0,
    }
    [(norm, moved)] = run_ranks(
        1, _step_length, values | {"gradient_clipping": limit, "precision": precision}
    )
    assert norm > 1
    assert moved == pytest.approx(limit or norm, rel=1e-4)


def test_overflowing_steps_are_skipped_until_there_are_too_many(tiny, tmp_path):
    values = named(tiny, tmp_path, "save") | {"train_iters": 60, "extra_save_iters": [0, 3]}
    with pytest.raises(UserError, match="not finite in 50 steps in a row"):
        train(values | {"fp16": {"enabled": True, "loss_scale": 2.0**60}, "eval_iters": 0})
    assert_bit_equal(stored(values["save"], 3), stored(values["save"], 0))
    counters = open_checkpoint(values["save"]).progress.counters
    assert (counters.step, counters.samples, counters.updates) == (3, 24, 0)


def test_z_loss_changes_the_gradients_but_not_the_logged_loss(tiny):
    plain, penalised = (train(tiny | {"logit_z_loss": z, "train_iters": 1})[0] for z in (0, 0.1))
    assert plain["loss"] == penalised["loss"]
    assert abs(plain["grad_norm"] - penalised["grad_norm"]) > 0.01


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_tensorboard_gets_neox_names_and_whole_tensors(tiny, tmp_path):
    switches = ["log_param_norm", "log_grad_norm", "log_grad_pct_zeros", "log_optimizer_states"]
    values = named(tiny, tmp_path, "save") | dict.fromkeys([*switches, "char_level_ppl"], True)
    values |= {
        "tensorboard_dir": str(tmp_path / "board"),
        "extra_save_iters": [4],
        "log_interval": 5,
    }
    values |= {"profile": True, "profile_step_start": 2, "profile_step_stop": 2}
    metrics = train(values | layout(2, 2, zero=1), 4)
    board = scalars(tmp_path / "board")
    assert list(board["train/lm_loss"]) == list(board["train/learning_rate"]) == list(range(1, 11))
    assert board["validation/lm_loss"][5] == pytest.approx(column(metrics, "valid_loss")[0])
    assert 1 < board["test/lm_loss_char_lvl_ppl"][10] < board["test/lm_loss_ppl"][10]
    assert list(board["runtime/tokens_per_sec"]) == [5, 10]
    norms = [steps[5] for tag, steps in board.items() if tag.startswith("gradient_norms/")]
    assert math.hypot(*norms) == pytest.approx(metrics[0]["grad_norm"])
    name, saved = "block1.mlp.linear2.weight", stored(values["save"], 4)
    assert board[f"parameter_norms/{name}"][5] == pytest.approx(saved[name].norm().item())
    moment = board[f"optimizer_state_norms/{name}_exp_avg"][5]
    assert moment == pytest.approx(saved[f"{name}:exp_avg"].norm().item())
    assert board[f"pct_grad_zeros/{name}"][5] == 0
    assert len(list((tmp_path / "board").glob("rank*.pt.trace.json"))) == 4


def test_wandb_runs_only_when_asked_and_keeps_its_key_to_itself(tiny, tmp_path, monkeypatch):
    secret = "k" * 40
    monkeypatch.setenv("WANDB_API_KEY", secret)
    values = named(tiny, tmp_path, "save") | {"exit_interval": 5}
    train(values)
    assert not Path(values["log_dir"], "wandb").exists()
    train(values | {"use_wandb": True})
    [history] = Path(values["log_dir"]).glob("wandb/offline-run-*/*.wandb")
    assert b"train/lm_loss" in history.read_bytes()
    assert open_checkpoint(values["save"]).manifest.lineage.run_id in history.name
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if secret.encode() in path.read_bytes()]


def test_an_uploaded_checkpoint_opens(tiny, tmp_path):
    """A `file://` store stands in for S3."""
    values = named(tiny, tmp_path, "save") | {"s3_path": f"file://{tmp_path}/bucket/run/"}
    train(values | layout(tensor=2))
    assert_bit_equal(stored(str(tmp_path / "bucket/run")), stored(values["save"]))


def _is_compiled(values):
    return start_run(Settings().updated(values, "the test"))[1].model.compiled


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"compile": None}, False),
        ({"compile": True}, True),
        ({"compile": None, "train_iters": 10**6}, True),
    ],
)
def test_a_short_run_on_a_cpu_is_not_compiled_by_default(tiny, keys, expected):
    assert run_ranks(1, _is_compiled, tiny | keys) == [expected]
