"""Lengths in tokens, batch-size ramps and cool-downs, in real runs."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config import Config
from megatron.config.data import DataPhase
from megatron.config.parsing.command_line import parse_settings
from megatron.config.training import BatchRamp, Curriculum
from megatron.data.budget import steps_for_tokens, with_ramp
from megatron.errors import UserError
from megatron.model import count_parameters
from tests.checkpoint.huggingface.helpers import train_each
from tests.support.checkpoints import named, plan, repeatable
from tests.support.harness import column, read_metrics, run_ranks, run_script, train, write_config
from tests.support.probes import layout


@pytest.fixture
def base(small):
    return small | {"seq_length": 8, "train_iters": None, "warmup": None}


def tokens_by_step(batch, length, phases, curriculum):
    """An endless count of the tokens so far, one step at a time."""
    step = total = 0
    while True:
        step += 1
        for phase in phases:
            if phase.step == step:
                batch, length = phase.train_batch_size or batch, phase.seq_length or length
        total += batch * curriculum.length(step, length)
        yield step, batch, total


sizes = st.none() | st.integers(1, 9)


@given(st.integers(1, 5000), st.dictionaries(st.integers(1, 40), st.tuples(sizes, sizes)), sizes)
def test_the_last_step_is_the_first_to_reach_the_budget(tokens, changes, growing):
    phases = [
        DataPhase(step=step, train_batch_size=batch, seq_length=length, skip_steps=1)
        for step, (batch, length) in sorted(changes.items())
    ]
    schedule = {"total_curriculum_step": growing}
    curriculum = Curriculum(enabled=bool(growing), max_difficulty=9, schedule_config=schedule)
    counts = tokens_by_step(4, 8, phases, curriculum)
    expected = next(step for step, _, total in counts if total >= tokens)
    assert steps_for_tokens(tokens, 4, 8, phases, curriculum) == expected


@given(st.integers(1, 15), st.integers(1, 20000), sizes)
def test_a_ramp_rises_and_ends_within_a_step_of_its_tokens(start, tokens, increment):
    phases = with_ramp([], BatchRamp(start=start, tokens=tokens, increment=increment), 16, 8)
    batches = [phase.train_batch_size for phase in phases]
    assert phases[0].step == 1
    assert batches == sorted(set(batches))
    counts = tokens_by_step(16, 8, phases, Curriculum())
    on_the_ramp = next(total for _, batch, total in counts if batch == 16) - 16 * 8
    assert tokens <= on_the_ramp < tokens + 16 * 8


@pytest.mark.parametrize(("text", "tokens"), [("1e3", 1000), ("1.5K", 1500), ("2_000", 2000)])
def test_a_budget_on_the_command_line_replaces_the_file_s(small, tmp_path, text, tokens):
    path = write_config(tmp_path / "a.yml", small | {"warmup": 0.5})
    words = [str(path), "--set", f"train_tokens={text}", "warmup_steps=3"]
    run = plan(parse_settings(words).values)
    assert run.train_iters == -(-tokens // (8 * run.config.seq_length))
    assert run.start.schedule.warmup_iters == 3
    assert Config.from_values(run.config.resolved()).optim.warmup_steps == 3
    with pytest.raises(UserError, match="train_iters and train_tokens exclude each other"):
        plan(parse_settings([*words, "train_iters=4"]).values)


def test_tokens_per_parameter_counts_the_built_model(base):
    run = plan(base | {"tokens_per_parameter": 0.5})
    assert run.train_iters == -(-count_parameters(run.config, run.vocab_size) // 2 // 64)


def test_a_ramp_with_a_token_budget_resumes_on_another_layout(base, tmp_path):
    values = base | {"train_tokens": 500, "train_batch_ramp": {"start": 2, "tokens": 128}}
    values |= {"train_batch_size": 8, "warmup_steps": 4}
    expected = train(named(values, tmp_path, "whole"))
    assert column(expected, "tokens") == [16, 32, 48, 64, 96, 128, *range(192, 513, 64)]
    peak = plan(values).config.optim.lr
    assert column(expected, "lr")[:4] == pytest.approx([peak / 4, peak / 2, 3 * peak / 4, peak])

    train(values | {"exit_interval": 3})
    with pytest.raises(UserError, match="train_batch_ramp"):
        plan(values | {"train_batch_ramp": {"start": 4, "tokens": 128}})
    actual = train(values | layout(data=2, train_micro_batch_size_per_gpu=4), 2)
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), abs=1e-5)


def test_an_epoch_with_a_ramp_reads_as_many_samples(base):
    plain = plan(base | {"train_epochs": 1})
    ramped = plan(base | {"train_epochs": 1, "train_batch_ramp": {"start": 2, "tokens": 128}})
    assert ramped.stages[-1].stop_position == plain.stages[-1].stop_position
    assert ramped.train_iters == plain.train_iters + 4


def test_a_cool_down_is_the_run_that_was_planned_to_end_there(base, tmp_path):
    trunk = base | {"lr_decay_style": "constant", "warmup_steps": 3, "train_tokens": 6 * 64}
    train(trunk)
    outputs = [Path(trunk["save"]), Path(trunk["log_dir"])]
    files = {p: p.read_bytes() for folder in outputs for p in folder.rglob("*") if p.is_file()}
    decay = {"lr_decay_style": "wsd", "wsd_decay_fraction": 0.5, "train_tokens": 8 * 64}
    expected = repeatable(train(named(trunk, tmp_path, "planned") | decay))

    command = ["deepy.py", "train.py", write_config(tmp_path / "a.yml", trunk), "--set"]
    for stop in ("exit_interval=6", "exit_interval=null"):
        result = run_script(*command, "cooldown_from=4", "cooldown_steps=4", stop)
        assert result.returncode == 0, result.stderr
    log = Path(f"{trunk['log_dir']}-cooldown-4-8/metrics.jsonl").read_text()
    lines = list(map(json.loads, log.splitlines()))
    for key in ("loss", "lr"):
        assert column(lines, key) == column(expected, key)[4:]
    assert column(lines, "valid_loss") == column(expected, "valid_loss")
    assert all(path.read_bytes() == content for path, content in files.items())

    early = parse_settings([str(tmp_path / "a.yml"), "--set", "cooldown_from=2"])
    with pytest.raises(UserError, match="a cool-down falls from the config's peak"):
        plan(early.values)
    late = run_script(*command, "cooldown_from=20")
    assert late.returncode == 2 and "iteration" not in late.stderr
    assert f"error: cooldown_from: {trunk['save']} has no checkpoint of step 20" in late.stderr


def test_a_cool_down_falls_in_a_run_whose_schedule_began_late(base, tmp_path):
    first = base | {"lr_decay_style": "constant", "warmup_steps": 0, "train_iters": 4}
    trunk = named(first, tmp_path, "trunk") | {"load": first["save"], "no_load_optim": True}
    trunk |= {"train_iters": 6}
    branch = trunk | {"cooldown_from": 6, "cooldown_steps": 4}
    run_ranks(1, train_each, [first, trunk, branch | {"exit_interval": 8}, branch])
    rates = column(read_metrics(f"{trunk['log_dir']}-cooldown-6-10"), "lr")
    assert rates == pytest.approx([plan(first).config.optim.lr * n / 4 for n in (3, 2, 1, 0)])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train_tokens": "many"}, "train_tokens is 'many'"),
        ({"warmup": 0.1, "warmup_steps": 2}, "warmup and warmup_steps exclude each other"),
        ({"cooldown_steps": 2}, "cooldown_steps needs cooldown_from"),
        ({"train_batch_ramp": {"start": 8, "tokens": 1}}, r"start \(8\) must be below"),
        (
            {
                "train_batch_ramp": {"start": 2, "tokens": 128},
                "data_phases": [{"step": 3, "train_batch_size": 16}],
            },
            "train_batch_ramp lasts until step 7",
        ),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused(base, keys, message):
    with pytest.raises(UserError, match=message):
        plan(base | {"train_tokens": 500} | keys)
