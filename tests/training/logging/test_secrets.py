"""No secret of a config or of the environment is repeated."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.checkpoint import NativeCheckpoint
from megatron.config import Config
from megatron.config.parsing.secrets import without_secrets
from megatron.errors import UserError
from megatron.training.rerun import changes_since
from tests.support.checkpoints import named
from tests.support.harness import run_script, write_config

SECRET = "s3cr3tv4lu3"


@given(st.text("abc123/+:%-_=", max_size=20))
def test_a_password_of_any_shape_is_hidden(rest):
    assert without_secrets(f"s3://id:{SECRET}{rest}@bucket/run") == "s3://***@bucket/run"


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (f"https://{SECRET}@host/a", "https://***@host/a"),
        (f"https://host/a?b=1&X-Amz-Signature={SECRET}", "https://host/a?b=1&X-Amz-Signature=***"),
        ({"a": [{"HF_TOKEN": SECRET}]}, {"a": [{"HF_TOKEN": "***"}]}),
        ({"aws_secret_access_key": SECRET}, {"aws_secret_access_key": "***"}),
        ({"tokenizer": "gpt2", "author": "me"}, {"tokenizer": "gpt2", "author": "me"}),
        ("s3://bucket/run@2", "s3://bucket/run@2"),
        ("EleutherAI/pythia-14m@step1000", "EleutherAI/pythia-14m@step1000"),
    ],
)
def test_only_secrets_are_hidden(value, shown):
    assert without_secrets(value) == shown


FREE_FORM = {
    "optimizer": lambda entries: {"type": "my.Optimizer", "params": {"lr": 0.01} | entries},
    "fp16": lambda entries: entries,
    "curriculum_learning": lambda entries: entries,
    "sparsity_config": lambda entries: entries,
    "zero_optimization": lambda entries: {"offload_param": entries} | entries,
}


@pytest.mark.parametrize("key", FREE_FORM)
def test_free_form_entries_are_compared_but_not_stored(tiny, key):
    def config(number):
        entries = {"a": SECRET, "b": [{"c": SECRET}], "pin": number, "api_key": SECRET}
        return Config.from_values(tiny | {key: FREE_FORM[key](entries)})

    stored = config(918273645).resolved()
    assert SECRET not in json.dumps(stored) and "918273645" not in json.dumps(stored)
    assert stored["optimizer"]["params"]["lr"] == stored["lr"]
    with mock.patch("megatron.config.root.as_stored", lambda *given: without_secrets(given[-1])):
        in_clear = config(918273645).resolved()  # as up to checkpoint format 3
    assert "918273645" in json.dumps(in_clear)
    for settings in (stored, in_clear):
        checkpoint = mock.Mock(NativeCheckpoint, settings=settings)
        assert changes_since(checkpoint, config(918273645.0), [key]) == []
        changes = changes_since(checkpoint, config(7), [key])
        assert changes and all(".pin " in change for change in changes)
        assert SECRET not in str(changes) and "918273645" not in str(changes)


def test_optimizer_params_of_the_wrong_shape_are_not_echoed(tiny):
    with pytest.raises(UserError, match="optimizer: params takes a block") as raised:
        Config.from_values(tiny | {"optimizer": {"params": [SECRET]}})
    assert SECRET not in str(raised.value)


def test_a_refusal_does_not_repeat_a_secret(tiny):
    with pytest.raises(UserError, match="log_dir") as raised:
        Config.from_values(tiny | {"log_dir": f"s3://id:{SECRET}@bucket/logs"})
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    "words",
    [
        ["on_finish=curl", SECRET],
        [f"on_failure curl {SECRET}"],
        [f"comet_others={SECRET}"],
        [f"comet_others=[{SECRET}]"],
        [],
    ],
)
def test_a_free_form_value_of_the_wrong_shape_is_not_echoed(tiny, tmp_path, words):
    config = write_config(tmp_path / "a.yml", tiny | {"on_failure": ["curl", SECRET]})
    done = run_script("deepy.py", "train.py", config, "--set", "seed=1", *words)
    assert (done.returncode, SECRET in done.stdout + done.stderr) == (2, False)


def test_nothing_that_a_run_writes_holds_one(tiny, tmp_path, tmp_path_factory, monkeypatch):
    for name in ("WANDB_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, SECRET * 4)
    values = named(tiny, tmp_path, "save") | {
        "wandb_host": f"https://me:{SECRET}@localhost",
        "comet_others": {"api_key": SECRET, "any name": [SECRET], "password": 918273645},
        "use_wandb": True,
        "tensorboard_dir": str(tmp_path / "board"),
        "on_finish": f"true {SECRET}",
    }
    config = write_config(tmp_path_factory.mktemp("config") / "run.yml", values)
    done = run_script("deepy.py", "train.py", config, "--set", f"on_failure=true {SECRET}")
    assert done.returncode == 0, done.stderr
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b"comet_others" in content for content in written)
    assert any(b"on_failure=***" in content for content in written)  # W&B's command line
    assert not any(SECRET.encode() in content or b"918273645" in content for content in written)
    assert SECRET not in done.stdout + done.stderr
