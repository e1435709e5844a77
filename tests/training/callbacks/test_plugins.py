"""A plugin's callback: its hooks, its requests and its saved state."""

import json
import math
import re
from pathlib import Path

import pytest

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.native.tensor_file import TensorFile
from megatron.config import Config
from megatron.errors import UserError
from megatron.training.callbacks import Callback
from tests.support.checkpoints import (
    assert_bit_equal,
    attempts,
    named,
    repeatable,
    steps_in,
    stored,
)
from tests.support.harness import column, read_metrics, run_ranks
from tests.support.probes import layout
from tests.training.callbacks.test_bad_steps import ROLLBACK, events, spiky  # noqa: F401

PLUGINS = {"plugins": ["tests.training.callbacks.plugin"]}


def recording(values, **keys):
    return values | PLUGINS | {"callbacks": [{"type": "recorder", **keys}]}


def run(*runs, ranks=1):
    return run_ranks(ranks, attempts, *runs)[0]


def state_in(values, step=None):
    return json.loads(open_checkpoint(values["save"], step).progress.callbacks["recorder"])


def assert_same_run(actual, expected):
    assert_bit_equal(stored(actual["save"]), stored(expected["save"]))
    assert state_in(actual) == state_in(expected)
    logs = [read_metrics(values["log_dir"]) for values in (actual, expected)]
    assert repeatable(logs[0]) == repeatable(logs[1])
    for key in ("count", "validations"):
        assert column(logs[0], key) == column(logs[1], key)


def test_the_order_of_the_hooks(small):
    values = small | {"train_iters": 3, "eval_interval": 2, "log_interval": 3}
    [printed] = run(recording(values, prints=True))
    steps = [
        [f"{h} {n}" for h in ("before_step", "before_update", "after_step")] for n in (1, 2, 3)
    ]
    assert re.findall(r"hook: (.+\d)", printed) == [
        *("on_start 0", *steps[0], *steps[1]),
        *("on_loss 1", "on_loss 2", "on_save 2", "on_evaluation valid 2"),
        *(*steps[2], "on_loss 3", "on_end 3", "on_save 3"),
        *("on_evaluation valid 3", "on_evaluation test 3", "on_exit 3"),
    ]
    lines = [line for line in read_metrics(values["log_dir"]) if "count" in line]
    assert [(line["count"], "loss" in line) for line in lines] == [(1, 0), (2, 0), (3, 1)]


def test_a_stop_saves_before_on_exit(small):
    values = small | {"exit_interval": 1, "checkpoint_factor": None}
    [printed] = run(recording(values, prints=True))
    assert re.findall(r"hook: (.+\d)", printed)[-2:] == ["on_save 1", "on_exit 1"]


def test_requests_to_save_evaluate_and_stop(small):
    requests = {"before_step 1": "save", "after_step 2": "evaluation"}
    requests |= {"on_evaluation valid 2": "save", "on_loss 4": "stop"}
    values = recording(small | {"checkpoint_factor": None} | layout(2), requests=requests)
    values["train_micro_batch_size_per_gpu"] = 4
    [printed] = run(values, ranks=2)
    assert "stopping after step 4 (enough)" in printed
    assert steps_in(values["save"]) == {"1", "2", "4"}
    metrics = read_metrics(values["log_dir"])
    assert [line["step"] for line in metrics if "valid_loss" in line] == [2]
    assert state_in(values, 2)["valid"] == column(metrics, "valid_loss")
    assert state_in(values)["losses"] == column(metrics, "loss")
    assert state_in(values)["best"] == math.inf
    assert [int(stored(values["save"], n)["callback:recorder:count"]) for n in (1, 2)] == [1, 2]


@pytest.mark.parametrize("factor", [2, 3])
def test_state_sees_each_validation_once_whether_that_comes_before_or_after_the_save(
    small, tmp_path, factor
):
    values = recording(small | {"eval_interval": 2, "checkpoint_factor": factor})
    unbroken, stopping = named(values, tmp_path, "unbroken"), values | {"exit_interval": 2}
    assert "error" not in "".join(run(unbroken, stopping, stopping, stopping))
    assert len(state_in(values)["valid"]) == 2
    assert_same_run(values, unbroken)


def test_a_rollback_restores_the_state(spiky, tmp_path):  # noqa: F811
    values = recording(named(spiky, tmp_path, "save")) | {"checkpoint_factor": 4}
    skipping = named(values, tmp_path, "skip") | {"data_phases": [{"step": 17, "skip_steps": 11}]}
    run(skipping, values | ROLLBACK)
    assert ("rolled_back", 17) in events(values)
    assert_same_run(values, skipping)


def test_corrupt_state_falls_back_to_the_checkpoint_before(small, tmp_path):
    values, unbroken = recording(small), recording(named(small, tmp_path, "unbroken"))
    run(unbroken, values | {"exit_interval": 4})
    path = Path(values["save"], "global_step4/rank00000.safetensors")
    content = bytearray(path.read_bytes())
    content[TensorFile(path)._starts["callback:recorder:count@"]] ^= 1
    path.write_bytes(content)
    [printed] = run(values)
    assert "callback:recorder:count@ does not match" in printed and "at step 2" in printed
    assert_same_run(values, unbroken)


def test_adding_and_removing_a_callback_is_never_silent(small, tmp_path):
    values = small | {"exit_interval": 2, "milestone_factor": 4}
    branch = named(values, tmp_path, "branch") | {"load": values["save"]}
    discarding = values | {"discard_callback_state": ["recorder"]}
    _, added, refused, branched, dropped = run(
        values, recording(values), values, branch, discarding
    )
    assert "callback recorder starts with no saved state" in added
    assert len(state_in(values, 4)["losses"]) == 2
    assert "error: " in refused and "discard_callback_state: [recorder]" in refused
    for printed in (branched, dropped):
        assert "callback recorder was removed; its state is dropped" in printed
    for location in (values["save"], branch["save"], values["save"] + "/milestones"):
        assert open_checkpoint(location).progress.callbacks == {}
        assert not any(name.startswith("callback:") for name in stored(location))


def test_a_callbacks_mistakes_are_named_by_the_first_step(small, tmp_path):
    expected = {
        "build": "build() of faulty must return a Callback",
        "log": "a metric is called valid_loss",
        "object": "callback faulty: cannot save 'a' of its state: it must be JSON",
        "tuple": "it must be JSON",
        "nested": "it must be JSON",
        "key": "the key must be an identifier",
        "dtype": "torch.complex64",
        "shape": "shaped like that shard's values",
    }
    runs = [
        named(small, tmp_path, each)
        | PLUGINS
        | {"callbacks": [{"type": "faulty", "mistake": each}]}
        for each in expected
    ]
    for values, printed, message in zip(runs, run(*runs), expected.values(), strict=True):
        assert message in printed.partition("error: ")[2]
        assert len(read_metrics(values["log_dir"])) <= 1


def test_a_misspelt_hook_is_refused():
    with pytest.raises(UserError, match=r"Mine\.on_step_end is not a hook.* after_step"):
        type("Mine", (Callback,), {"on_step_end": print})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"callbacks": ["recorder", "recorder"]}, "recorder twice"),
        ({"callbacks": [{"type": "recorder", "name": "a:b"}]}, "only letters"),
        ({"callbacks": ["recorder"], "discard_callback_state": ["recorder"]}, "in both"),
    ],
)
def test_state_names_are_checked(small, keys, message):
    Config.from_values(
        small | PLUGINS | {"callbacks": ["recorder", {"type": "recorder", "name": "b"}]}
    )
    with pytest.raises(UserError, match=message):
        Config.from_values(small | PLUGINS | keys)
