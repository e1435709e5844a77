"""No secret of a config or of the environment is repeated."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config import Config
from megatron.config.secrets import without_secrets
from megatron.errors import UserError
from tests.checkpoint.helpers import named
from tests.harness import run_script, write_config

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
