"""Whole runs with a plugin's objective: what they resume, start from, and load as."""

import pytest

from megatron import api
from megatron.checkpoint.new_head import WithNewHead
from megatron.config import Settings
from megatron.errors import UserError
from megatron.training.loop import train
from tests.objectives.test_token_objective import PLUGINS
from tests.support.checkpoints import named
from tests.support.harness import column, read_metrics, run_ranks
from tests.support.probes import layout
from tests.tasks.helpers import data_keys, planned


def _train_each(configs):
    for values in configs:
        train(Settings().updated(values, "the test"))


def test_a_token_loss_trains_a_plain_language_model(tiny, tmp_path):
    tiny |= {"train_iters": 4, "eval_interval": 2, "no_weight_tying": True}
    base = named(tiny, tmp_path, "base")
    tuned = tiny | PLUGINS | {"task": "everything", "load": base["save"], "finetune": True}
    whole, parts = (named(tuned, tmp_path, name) for name in ("whole", "parts"))
    run_ranks(1, _train_each, [base, whole, parts | {"exit_interval": 2}, parts])
    expected, resumed = read_metrics(whole["log_dir"]), read_metrics(parts["log_dir"])
    for key in ("loss", "entropy", "cross_entropy", "valid_loss", "valid_entropy"):
        assert column(resumed, key) == column(expected, key) != []

    changed = parts | {"task": {"type": "everything", "smoothing": 0.5}}
    with pytest.raises(UserError, match=r"task\.smoothing is 0\.5, but 0\.1 there"):
        run_ranks(1, planned, changed)
    # This process has not loaded the plugin.
    run = planned(tiny | {"load": whole["save"], "finetune": True})
    assert not isinstance(run.source, WithNewHead)
    assert api.load(whole["save"], device="cpu").generate(["The"], maximum_tokens=2)


def test_a_plugin_registers_a_sequence_task(tiny, tmp_path):
    tiny |= {"data_path": None, "max_position_embeddings": 48, "train_iters": 2}
    tiny |= {"eval_interval": 2} | PLUGINS
    own = tiny | data_keys("multi", tmp_path) | {"task": {"type": "label_count", "terms": 3}}
    alone, split = named(own, tmp_path, "alone"), named(own, tmp_path, "split")
    smoothed = named(tiny, tmp_path, "smoothed") | data_keys("single", tmp_path)
    run_ranks(1, _train_each, [alone, smoothed | {"task": "smoothed"}])
    run_ranks(4, _train_each, [split | layout(pipe=2, context_parallel_size=2) | {"num_gpus": 4}])
    expected, actual = read_metrics(alone["log_dir"]), read_metrics(split["log_dir"])
    for key in ("loss", "error", "valid_error"):
        assert column(actual, key) == pytest.approx(column(expected, key), rel=1e-3)
        assert column(expected, key)

    # This process has not loaded the plugin, which only a head of its own needs.
    classifier = api.load(smoothed["save"], device="cpu")
    assert classifier.classify(["a class"])[0]["label"] in ("cat", "dog", "eel")
    with pytest.raises(UserError, match="plugins"):
        api.load(alone["save"], device="cpu")
