"""A run that diverges keeps a sound checkpoint and fails. A healthy one is left alone."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megatron import api
from megatron.checkpoint import Counters, Manifest, open_checkpoint
from megatron.checkpoint.huggingface.export import ExportOptions, export
from megatron.checkpoint.native.retention import steps_to_keep
from megatron.errors import UserError
from megatron.training.callbacks import guards
from megatron.training.callbacks.health import Rules
from tests.support.checkpoints import plan, steps_in
from tests.support.harness import run_ranks
from tests.support.train_command import both_ways, give
from tests.training.callbacks.test_bad_steps import _ruin_weight, _train_with_fault, events

RULES = Rules(threshold=0.5, chance_loss=math.log(50_000))


def at_rate(rate):
    return {"optimizer": {"type": "Adam", "params": {"lr": rate}}, "override_lr_scheduler": True}


def latest(values):
    return Path(values["save"], "latest").read_text()


@both_ways
def test_a_run_that_diverges_after_a_resume_keeps_the_step_from_before(small, way):
    values = small | {"train_iters": 100, "checkpoint_factor": 10, "keep_last_n_checkpoints": 2}
    values |= {"lr_decay_style": "constant", "log_interval": 10}
    assert "diverged" not in give(values | {"exit_interval": 50})[1]
    assert steps_in(values["save"]) == {"40", "50"}
    status, said = give(values | at_rate(10) | {"exit_interval": 80})
    assert status == 0 and "warning: the run has diverged by step" in said
    assert steps_in(values["save"]) == {"50", "70", "80"}
    status, said = give(values | at_rate(10), way)
    assert status == 2 and "the run has diverged" in said and "Resume from step 50" in said
    assert latest(values) == "global_step50"
    assert steps_in(values["save"]) == {"50", "90.superseded", "100.superseded"}
    assert [event for event, _ in events(values)].count("diverged") == 1


@both_ways
def test_a_run_whose_last_steps_are_not_finite_fails(small, tmp_path, way):
    values = small | {"train_iters": 20, "lr_decay_style": "constant", "checkpoint_factor": 5}
    give(values | {"exit_interval": 5})
    alerts = {"on_finish": f"touch {tmp_path}/finished", "on_failure": f"touch {tmp_path}/failed"}
    status, said = give(values | at_rate(1e30) | alerts, way)
    assert status == 2 and "not finite from step 7 to its end" in said
    assert (latest(values), steps_in(values["save"])) == ("global_step5", {"5"})
    if way == "deepy.py":
        assert (tmp_path / "failed").exists() and not (tmp_path / "finished").exists()


def test_a_resume_that_changes_the_loss_itself_starts_a_new_baseline(small):
    values = small | {"train_iters": 20}
    give(values | {"exit_interval": 2})

    def diverges(run):
        counters = Counters(step=2, health=[*judged([1.0] * 40)][-1])
        for step in range(3, 20):
            counters = Counters(step=step, **guards.judge(run, counters, 3.0, skipped=False))
        return RULES.has_diverged(counters.health)

    assert diverges(plan(values | {"weight_decay": 0.5}))
    assert not diverges(plan(values | {"hidden_dropout": 0.5}))


def test_a_last_update_that_ruins_the_weights_costs_no_earlier_checkpoint(small):
    values = small | {"keep_last_n_checkpoints": 1}
    with pytest.raises(UserError, match=r"validation loss is not finite.*from step 4"):
        run_ranks(1, _train_with_fault, values, _ruin_weight, {6})
    assert (latest(values), steps_in(values["save"])) == ("global_step4", {"4", "6.superseded"})


def test_broken_weights_are_neither_served_nor_exported(small, tmp_path):
    values = small | {"pos_emb": "rotary", "no_weight_tying": True, "exit_interval": 6}
    # Not at step 3, when step 2's save may still be copying the weights.
    run_ranks(1, _train_with_fault, values | {"train_iters": 8}, _ruin_weight, {4})
    assert Manifest.read(Path(values["save"], "global_step6")).progress.counters.skips_in_a_row > 1
    with pytest.raises(UserError, match=r"loss was not finite in the last \d steps"):
        api.load(values["save"])
    with pytest.raises(UserError, match=r"loss was not finite in the last \d steps"):
        export(open_checkpoint(values["save"]), tmp_path / "broken", ExportOptions())

    export(open_checkpoint(values["save"], 2), tmp_path / "model", ExportOptions())
    [path] = (tmp_path / "model").glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for value, precision, remedy in [(torch.nan, "fp32", "earlier step"), (1e6, "fp16", "wider")]:
        weights["embed_out.weight"][7, 3] = value
        save_file(weights, path)
        with pytest.raises(UserError, match=rf"head\.weight is not finite.*{remedy}"):
            api.load(tmp_path / "model", precision=precision)


def judged(losses, rules=RULES, batch_size=1, new_data_at=None):
    """The health after each step."""
    health = None
    for step, loss in enumerate(losses):
        before = Counters(step=step, health=health)
        yield (health := rules.after_step(before, float(loss), batch_size, step == new_data_at))


def test_gpt_neoxs_recorded_curves_are_healthy(neox_dir):
    paths = sorted(neox_dir.glob("runs/*/expected.json"))
    assert paths
    for path in paths:
        losses = [step["loss"] for step in json.loads(path.read_text())["steps"]]
        *_, last = records = [*judged(losses, batch_size=32)]
        assert not any(map(RULES.has_diverged, records)) and last.before_rise == len(losses) - 1


@pytest.mark.parametrize(
    ("draw", "rules"),
    [
        (lambda random, n: random.normal(3, 0.6, n), RULES),
        (lambda random, n: random.choice([1.0, 3.5], n), RULES),
        (lambda random, n: random.choice([0.01, 6.0], n, p=[0.8, 0.2]), RULES),
        (lambda random, n: 1e4 * random.chisquare(1, n), Rules(0.5, None)),
    ],
    ids=["one short sample", "code and prose", "a confident classifier", "a regression"],
)
def test_noise_alone_is_no_divergence(draw, rules):
    losses = draw(np.random.default_rng(0), 10_000)
    assert not any(map(rules.has_diverged, judged(losses, rules)))


def test_a_slow_rise_is_dated_from_where_it_began():
    noise = np.random.default_rng(0).normal(0, 0.02, 3000)
    losses = np.interp(range(3000), [0, 1000, 3000], [4, 2.5, 3.5]) + noise
    *_, last = judged(losses)
    assert RULES.has_diverged(last)
    assert losses[last.before_rise] < 2.7 and 1000 <= last.before_rise < last.before_limit


def test_harder_data_is_no_divergence_and_hides_none():
    assert RULES.has_diverged([*judged([1.0] * 50 + [3.0] * 50)][-1])
    assert not any(map(RULES.has_diverged, judged([1.0] * 50 + [3.0] * 50, new_data_at=50)))
    *_, last = judged([1.0] * 50 + [6.0] * 100, new_data_at=100)
    assert RULES.has_diverged(last) and last.before_limit == 49


def test_a_run_may_diverge_from_its_first_steps_or_recover():
    assert RULES.has_diverged([*judged([2.0, 7.0, *[5.0] * 60], batch_size=32)][-1])
    assert RULES.has_diverged([*judged([10.9, 80, 300, 200])][-1])
    *_, last = judged([2.0] * 50 + [7.0] * 50 + [2.0] * 20)
    assert not RULES.has_diverged(last) and last.before_rise == 119
    off = RULES._replace(threshold=0)
    assert not any(map(off.has_diverged, judged([2.0] * 50 + [300.0] * 50, off)))


@given(st.sets(st.integers(0, 30), min_size=1), st.integers(1, 5), st.integers(0, 30))
def test_rotation_spares_one_checkpoint_from_before_the_rise(steps, count, healthy):
    kept = steps_to_keep(sorted(steps), count, None, [healthy])
    assert max((step for step in steps if step <= healthy), default=min(steps)) in kept
    assert len(kept) <= count + 1
