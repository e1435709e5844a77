"""The one validation set: the same weights always get the same score."""

import math
from unittest import mock

import numpy as np
import pytest

from megatron.config import Settings
from megatron.data import write_token_file
from megatron.training.loop import train as train_in_process
from megatron.training.token_set import TokenSet
from tests.support.checkpoints import named, plan
from tests.support.harness import column, read_metrics, run_ranks, train
from tests.support.probes import layout


def test_the_same_weights_score_the_same_whatever_the_step_batch_layout_or_seed(small, tmp_path):
    train(small | {"train_iters": 2})
    frozen = small | {"load": small["save"], "finetune": True, "valid_tokens": 330}
    frozen |= {"optimizer": {"type": "adam", "params": {"lr": 0.0}}, "min_lr": 0, "lr": None}
    frozen |= {"train_iters": 2, "eval_interval": 1}
    others = [
        ({}, 1),
        ({"seed": 7, "train_batch_size": 6, "train_micro_batch_size_per_gpu": 3}, 2),
        ({"sample_order": "neox", "train_iters": 3} | layout(tensor=2), 2),
    ]
    scores = []
    for number, (keys, ranks) in enumerate(others):
        metrics = train(named(frozen, tmp_path, f"run{number}") | keys, ranks)
        scores += column(metrics, "valid_loss") + column(metrics, "final_valid_loss")
    assert len(scores) == 10
    assert scores == pytest.approx([scores[0]] * 10, abs=1e-6)


def _scored_sets(values):
    with mock.patch.object(
        TokenSet, "evaluate", autospec=True, side_effect=TokenSet.evaluate
    ) as spy:
        train_in_process(Settings().updated(values, "the test"))
    return [(call.args[0]._split, call.args[1]) for call in spy.call_args_list]


@pytest.mark.parametrize(("order", "times"), [({}, 1), ({"sample_order": "neox"}, 2)])
def test_a_run_that_ends_on_a_validation_step_scores_a_fixed_set_once(small, order, times):
    [scored] = run_ranks(1, _scored_sets, small | order | {"train_iters": 2, "eval_interval": 2})
    assert scored.count(("valid", 2)) == times
    metrics = read_metrics(small["log_dir"])
    [last], [final] = column(metrics, "valid_loss"), column(metrics, "final_valid_loss")
    assert (last == final) == (times == 1)


def test_the_size_is_that_of_the_first_step_s_batches_and_stays_with_the_run(small):
    values = small | {"eval_iters": 3, "train_batch_ramp": {"start": 2, "tokens": 128}}
    train(values | {"exit_interval": 2})
    assert plan(values | {"eval_iters": 50}).data_plan.valid_samples == 6
    resized = plan(values | {"valid_tokens": 10 * plan(values).config.seq_length - 1})
    assert resized.data_plan.valid_samples == 10
    assert any("not comparable" in line for line in resized.data.describe(resized.data_plan))


def test_gpt_neox_s_order_keeps_its_moving_validation(small):
    assert plan(small | {"sample_order": "neox"}).data_plan.valid_samples is None


def test_named_sets_are_scored_apart_and_in_bits_a_byte(small, tmp_path):
    """Under the byte tokenizer, each token but the end of a document is one byte."""
    rng = np.random.default_rng(0)
    for name, length in (("long", 1000), ("short", 4)):
        documents = [[*rng.integers(97, 123, length - 1), 0] for _ in range(8000 // length)]
        write_token_file(tmp_path / name, documents, 512)
    paths = [str(tmp_path / "long"), str(tmp_path / "short")]
    values = small | {"tokenizer_type": "CharLevelTokenizer", "vocab_file": None}
    values |= {"data_path": None, "train_data_paths": paths, "valid_data_paths": paths}
    values |= {"valid_data_names": ["prose", "words"], "valid_data_weights": [0, 1]}
    metrics = train(values | {"train_iters": 1, "valid_tokens": 512} | layout(tensor=2), 2)
    [line] = [each for each in metrics if "valid_loss" in each]
    assert line["valid_loss"] == pytest.approx(line["valid_loss/words"])
    for name, tokens_per_byte in (("/prose", 1), ("/words", 4 / 3), ("", 4 / 3)):
        bits = line[f"valid_loss{name}"] / math.log(2) * tokens_per_byte
        assert line[f"valid_bits_per_byte{name}"] == pytest.approx(bits, rel=5e-3)
