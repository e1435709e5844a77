"""Phases of the data plan, in real runs."""

import json
from pathlib import Path

import pytest

from megatron.commands.text import print_step
from megatron.config import Batching, Settings
from megatron.data import TokenFile, write_token_file
from megatron.errors import UserError
from tests.support.checkpoints import named, plan
from tests.support.harness import column, run_ranks, run_script, train, write_config
from tests.support.probes import layout


@pytest.fixture
def base(tiny, tmp_path):
    text = TokenFile(tiny["data_path"])
    write_token_file(tmp_path / "backwards", [text[i][::-1] for i in range(40)], 301)
    return tiny | {"seq_length": 8, "hidden_dropout": 0.1, "lr_decay_iters": 10}


@pytest.fixture
def phases(base, tmp_path):
    return [
        {"step": 4, "train_data_paths": [base["data_path"], str(tmp_path / "backwards")]},
        {"step": 5, "train_batch_size": 16, "skip_steps": 2},
        {"step": 8, "seq_length": 16, "train_data_weights": [1, 3]},
    ]


def test_a_run_steered_live_is_the_one_planned_so_from_the_start(base, phases, tmp_path):
    expected = train(named(base, tmp_path, "planned") | {"data_phases": phases})
    assert column(expected, "seq_length") == [8] * 7 + [16] * 3
    assert column(expected, "tokens")[-1] == 4 * 8 * 8 + 3 * 16 * 8 + 3 * 16 * 16

    live = named(base, tmp_path, "live")
    train(live | {"train_iters": 3})
    train(live | {"data_phases": phases, "exit_interval": 6} | layout(pipe=2))
    # The first batch of 8 no longer fits 2 ranks x 8 samples, and no config names the phases.
    actual = train(live | layout(data=2, zero=1, train_micro_batch_size_per_gpu=8), 2)
    for key in ("loss", "valid_loss", "grad_norm", "lr", "tokens"):
        assert column(actual, key) == pytest.approx(column(expected, key), abs=1e-4)


def test_a_branch_anneals_on_other_data_and_leaves_its_trunk(base, phases, tmp_path):
    stable = {"lr_decay_style": "constant", "warmup": 0, "lr_decay_iters": None}
    trunk = named(base, tmp_path, "trunk") | stable | {"train_iters": 6, "checkpoint_factor": 3}
    trunk_losses = column(train(trunk), "loss")
    files = {path: path.read_bytes() for path in Path(trunk["save"]).rglob("*") if path.is_file()}

    decay = {"lr_decay_style": "wsd", "wsd_decay_fraction": 0.5, "override_lr_scheduler": True}
    branch = named(trunk, tmp_path, "branch") | decay | {"load": trunk["save"], "iteration": 3}
    metrics = train(branch | {"data_phases": [phases[0] | {"step": 5}]})
    assert column(metrics, "lr") == pytest.approx([2e-3, 1e-3, 0])
    assert column(metrics, "loss")[0] == trunk_losses[3]
    assert column(metrics, "loss")[1] != trunk_losses[4]  # the same weights, on another blend
    assert all(path.read_bytes() == content for path, content in files.items())

    with pytest.raises(UserError, match="the phase at step 4 would rewrite the past"):
        plan(trunk | {"data_phases": phases})


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_grows_past_the_longest_length_that_it_began_with(base, tmp_path, compiled):
    values = base | {"pos_emb": "rotary", "num_layers": 2, "train_iters": 4, "eval_iters": 0}
    values |= {"attention_config": [[["local", "global"], 1]], "sparsity_config": {"block": 4}}
    longer = {"max_position_embeddings": 32}
    longer["data_phases"] = [{"step": 4, "seq_length": 32, "train_batch_size": 4}]
    expected = train(named(values, tmp_path, "planned") | longer)
    live = named(values, tmp_path, "live")
    train(live | {"exit_interval": 2})
    actual = train(live | longer | {"compile": compiled})
    assert column(actual, "seq_length") == [8, 8, 8, 32]
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)


def test_a_phase_that_cannot_run_is_refused_at_the_start(base):
    for change, keys, message in [
        ({"seq_length": 32}, {}, r"seq_length \(32\) exceeds max_position_embeddings"),
        ({"seq_length": 9}, layout(tensor=2, sequence=True), "with sequence_parallel"),
        ({"train_batch_size": 9}, {}, r"train_batch_size \(9\) must be a multiple of the 2 data"),
        ({"train_data_paths": ["missing"]}, {}, r"cannot read missing\.idx"),
    ]:
        with pytest.raises(UserError, match=f"data_phases, step 7: {message}"):
            plan(base | keys | {"data_phases": [{"step": 7, **change}]}, world_size=2)


@pytest.mark.parametrize(
    ("size", "growth", "micro", "accumulation"),
    [(32, 1, 4, 4), (64, 1, 4, 8), (12, 1, 3, 2), (32, 2, 2, 8), (32, 16, 1, 16), (32, 0.5, 8, 2)],
)
def test_a_phases_micro_batch_holds_no_more_tokens(size, growth, micro, accumulation):
    assert Batching(32, 4, 4).resized(size, growth) == Batching(size, micro, accumulation)


def _trained_on(values):
    from megatron.training.starting import build_engine

    run = plan(values)
    batches = run.training_batches(build_engine(run).model)
    fields = ("tokens", "labels", "positions")
    return [{key: getattr(b, key).flatten(0, 1).tolist() for key in fields} for b in batches]


def test_the_text_of_a_step_is_what_the_loop_trains_on(base, phases):
    schedule = {"difficulty": [4, 16], "max_step": [2]}
    curriculum = {"enabled": True, "schedule_type": "fixed_discrete", "schedule_config": schedule}
    values = base | {"data_phases": phases, "curriculum_learning": curriculum}
    values |= {"document_masking": True, "eod_mask_loss": True}
    [batches], run = run_ranks(1, _trained_on, values), plan(values)
    assert [len(batch["tokens"][0]) for batch in batches] == [4] * 2 + [8] * 5 + [16] * 3
    for step, batch in enumerate(batches, 1):
        samples = list(run.show_step(step))
        assert {key: [sample[key] for sample in samples] for key in batch} == batch
    with pytest.raises(UserError, match="--step is 11, and the run has the steps 1 to 10"):
        list(run.show_step(11))


def test_the_text_command(tiny, tmp_path):
    write_token_file(tmp_path / "words", [list("naïve\ntext".encode()), list(b"more")], 512)
    values = tiny | {"tokenizer_type": "CharLevelTokenizer", "vocab_file": None}
    values |= {"data_path": str(tmp_path / "words"), "split": "1", "pack_impl": "unpacked"}
    config = write_config(tmp_path / "a.yml", values | {"train_batch_size": 20, "train_iters": 1})
    lines = run_script("deepy.py", "text", config, "--step", 1, "--json").stdout.splitlines()
    assert (
        sorted(json.loads(line)["text"] for line in lines) == ["more"] * 10 + ["naïve\ntext"] * 10
    )
    with pytest.raises(UserError, match="Add --world-size"):
        print_step(Settings().updated(values | {"train_batch_size": None}, "a.yml"), 1, None, False)
