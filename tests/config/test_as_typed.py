"""Repeated keys, variables, commas in numbers, names that look like numbers, and hints."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config import Config, read_files
from megatron.config.parsing.command_line import parse_settings
from megatron.config.parsing.neox_keys import RENAMED
from megatron.config.root import SECTION_OF_KEY, advice_for
from megatron.errors import UserError
from tests.config.test_reading import MODEL
from tests.support.harness import run_script


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    Path("model.yml").write_text(json.dumps(MODEL))


def load(text, *words):
    Path("a.yml").write_text(text)
    return Config.from_settings(parse_settings(["model.yml", "a.yml", *words]))


MISTAKES = {
    "seed: 1\nlr: 0.1\nseed: 2": r"seed is set twice, in a\.yml:1 and in a\.yml:3",
    "train_iters: 1\nTrain-Iters: 2": "train_iters is set twice",
    "optimizer: {type: Adam, params: {lr: 1, lr: 2}}": r"optimizer\.params\.lr is set twice",
    "data_phases: [{step: 2, step: 3}]": r"data_phases\.step is set twice",
    "overrides: {train-iters: 1, train_iters: 2}": "train_iters is set twice",
    "\nsave: $UNSET/run": r"a\.yml:2: save uses the variable UNSET, which is unset",
    "log_dir: runs/exp_$unset": "log_dir uses the variable unset",
    "train_data_paths: ['${EMPTY}/a']": "train_data_paths uses the variable EMPTY",
    "save: ${UNSET:-runs}/a": r"only \$NAME and \$\{NAME\}",
    "save: runs/$(date)": r"only \$NAME and \$\{NAME\}",
    "extra_save_iters: [1,000, 25,000]": "extra_save_iters has 1,000, but a number cannot",
    "extra_save_iters: [1,000]": "has 1,000",
    "extra_save_iters: [500, 2,500]": "has 2,500",
    "extra_save_iters:\n- 2,500": "has 2,500",
    "train_iters: 25,000": "train_iters has 25,000",
    '{"train_iters": 25,000, "seed": 1,000}': "train_iters has 25,000",
    "fp16: {enabled: true, loss_scale_window: 1,000}": r"fp16\.loss_scale_window has 1,000",
    "optimizer: {type: Adam, params: {lr: 0,0003}}": r"optimizer\.params\.lr has 0,0003",
    "sparse_attention: true": "sparse_attention: the model never reads it",
    "gas: 4": "gas has no effect.*Set gradient_accumulation_steps",
    "zero_stage: 3": r"Set zero_optimization\.stage",
    "clip_grad: 0.5": "Set gradient_clipping",
    "reset_attention_mask: true": r"Did you mean document_masking\?",
    "wandb_name: a": r"Did you mean wandb_run_name\?",
    "decay_lr_to: 0.1": "this share times the peak",
    "warmup_iters: 100": "Set warmup_steps",
    "mlp_type: llama": "activation: swiglu",
    "eval_batch_size: 2": r"eval_batch_size\. docs/reference/config-keys",
    "eval_micro_batch_size_per_gpu: 2": r"per_gpu\. docs/reference/config-keys",
    "max_lr: 2": r"max_lr\. docs/reference/config-keys",
    "hiden_sise: 2": r"Did you mean hidden_size\?",
    "seqlength: 2": r"Did you mean seq_length\?",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_in_a_file_is_named(text):
    with pytest.raises(UserError, match=MISTAKES[text]):
        load(text)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed=1", "Seed=2"], "seed is set twice in one --set"),
        (["optimizer={type: Adam, type: Lion}"], r"optimizer\.type is set twice"),
        (["save=$UNSET/run"], "--set: save uses the variable UNSET"),
        (["extra_save_iters=[1,000,25,000]"], "has 1,000"),
        (["train_iters=25,000"], "has 25,000"),
    ],
)
def test_a_mistake_in_an_assignment_is_named(words, message):
    with pytest.raises(UserError, match=message):
        load("", "--set", *words)


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("save", "$SCRATCH/run", "/scratch/me/run"),
        ("load", '"${SCRATCH}_2/a$$b$"', "/scratch/me_2/a$b$"),
        ("bench_output", "$SCRATCH/b", "/scratch/me/b"),
        ("eval_results_prefix", "$SCRATCH/e", "/scratch/me/e"),
        ("train_data_paths", "[$SCRATCH/a, 007]", ["/scratch/me/a", "007"]),
        ("tensorboard_dir", "2024_01_05", "2024_01_05"),
        ("wandb_run_name", "1.10", "1.10"),
        ("wandb_group", "1e-4", "1e-4"),
        ("wandb_project", "12:30", "12:30"),
        ("wandb_team", "$SCRATCH", "$SCRATCH"),
        ("comet_tags", "[1.10,000, 0x10]", ["1.10", "000", "0x10"]),
        ("split", "969,300,100", "969,300,100"),
        ("extra_save_iters", "[0,64,128,256, 512]", [0, 64, 128, 256, 512]),
        ("extra_save_iters", "[100,200,300]", [100, 200, 300]),
    ],
)
def test_a_value_is_read_as_meant(key, typed, value, in_file):
    config = load(f"{key}: {typed}") if in_file else load("", "--set", f"{key}={typed}")
    assert config.resolved()[key] == value


def test_blocks_aliases_and_later_assignments():
    text = """
        seed: &n 010
        wandb_run_name: *n
        fp16: {<<: {enabled: false, hysteresis: 3}, enabled: true}
        overrides: {log_dir: $SCRATCH/logs}
        data_phases: [{step: 2, train_data_paths: [$SCRATCH/b]}]
    """
    values = load(text, "--set", "lr=1", "--set", "lr=2").settings.values
    assert (values["seed"], values["wandb_run_name"], values["lr"]) == (10, "010", 2)
    assert values["fp16"] == {"enabled": True, "hysteresis": 3}
    assert values["log_dir"] == "/scratch/me/logs"
    assert values["data_phases"][0]["train_data_paths"] == ["/scratch/me/b"]


def test_a_command_keeps_its_variables_and_is_not_stored():
    config = load("on_failure: curl $UNSET $SCRATCH", "--set", "on_finish=echo ${SCRATCH}")
    assert config.launch.on_failure == "curl $UNSET $SCRATCH"
    assert config.launch.on_finish == "echo ${SCRATCH}"
    assert "scratch" not in json.dumps(config.resolved()).lower()


def test_a_run_that_an_earlier_release_saved_elsewhere_is_not_started_afresh():
    Path("$SCRATCH/run").mkdir(parents=True)
    Path("20240105").mkdir()
    assert load("save: $SCRATCH/run").checkpoint.save == "$SCRATCH/run"
    assert load("save: $SCRATCH/new").checkpoint.save == "/scratch/me/new"
    Path("US$SCRATCH").mkdir()
    assert load("save: US$SCRATCH/new").checkpoint.save == "US$SCRATCH/new"
    with pytest.raises(UserError, match="earlier releases read as 20240105"):
        load("save: 2024_01_05")


def test_the_configs_inside_a_neox_checkpoint_are_read_as_it_read_them():
    Path("a.yml").write_text("train_iters: 1\ntrain_iters: 2\nsave: $UNSET")
    assert read_files(["a.yml"], as_neox=True).values == {"train_iters": 2, "save": "$UNSET"}


@pytest.mark.parametrize("text", ["gas: 1", "gas: 4\ngradient_accumulation_steps: 4"])
def test_gas_as_pythias_configs_have_it(text):
    assert load(text).keys_without_effect() == ["gas"]


@given(st.sampled_from(sorted(SECTION_OF_KEY)), st.data())
def test_a_dropped_letter_gets_its_key_or_no_hint(key, data):
    at = data.draw(st.integers(0, len(key) - 1))
    advice = advice_for(key[:at] + key[at + 1 :], SECTION_OF_KEY)
    is_in_a_long_word = len(key.split("_")[key[:at].count("_")]) > 3
    assert advice == f"Did you mean {key}?" or not is_in_a_long_word
    assert set(RENAMED.values()) <= SECTION_OF_KEY.keys()


@pytest.mark.parametrize("text", ["seed: 1\nseed: 2", "save: $UNSET/run", "seed: 25,000"])
def test_the_command_stops_with_one_line(text):
    Path("a.yml").write_text(text)
    done = run_script("deepy.py", "train", "model.yml", "a.yml")
    assert done.returncode and "a.yml:1" in done.stderr and len(done.stderr.splitlines()) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["a.yml", "model.yml"]
