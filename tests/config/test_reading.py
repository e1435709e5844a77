"""Files as people write them, and what is said about their mistakes."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from megatron.config import Config, TrainingConfig, read_files
from megatron.config.parsing.command_line import parse_settings
from megatron.errors import UserError

MODEL = {
    "num_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
}
CLEAN = """\
num_layers: 4
hidden_size: 64
num_attention_heads: 4
max_position_embeddings: 32
norm: rmsnorm
precision: bfloat16
train_iters: 100000
optimizer: {type: Adam, params: {lr: 0.0001, eps: 1.0e-8}}
"""


def load(tmp_path, content):
    path = tmp_path / "a.yml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Config.from_settings(read_files([path]))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "\n# a comment\n" + CLEAN.replace("\n", "  \n\n").rstrip(),
        CLEAN.replace("0.0001", "1e-4").replace("1.0e-8", "1E-08").replace("100000", "1e5"),
        CLEAN.replace("rmsnorm", "RMSNorm")
        .replace("Adam", "ADAMW")
        .replace("num_layers", "Num_Layers"),
        CLEAN.replace("num_layers", "num-layers").replace("100000", "100_000"),
        CLEAN + "load: None\nseed: null\nwarmup:\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        json.dumps(yaml.safe_load(CLEAN)).replace("}", ",}"),
    ],
)
def test_another_spelling_gives_the_same_config(tmp_path, content):
    assert load(tmp_path, content).resolved() == load(tmp_path, CLEAN).resolved()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = load(tmp_path, CLEAN + "save: ~/run\ntrain_data_paths: [~/a]")
    assert (config.checkpoint.save, config.data.paths("train")) == ("/home/me/run", ["/home/me/a"])


def test_a_leading_zero_does_not_make_a_number_octal(tmp_path):
    assert load(tmp_path, CLEAN + "seed: 0123\n").training.seed == 123


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("num_layer: 3", r"a\.yml:9: unknown key num_layer\. Did you mean num_layers\?"),
        ("save-interval: 5", "Did you mean checkpoint_factor"),
        ("output_layer_parallelism: row", r"a\.yml:9: output_layer_parallelism"),
        ("coord_check: true", "coord_check: remove it, and run `deepy coord-check`"),
        ("pos_emb: rope", r"a\.yml:9: pos_emb is 'rope': input should be 'learned', 'rotary'"),
        ("log_dir: s3://bucket/run", "log_dir is 's3://bucket/run': this key takes a local path"),
        ("seed: true", "seed is True: this key does not take true or false"),
        ("warmup: 2000", "warmup is 2000: input should be less than or equal to 1"),
        ("min_lr: .nan", "min_lr is nan"),
        ("min_lr: 0.1", r"min_lr \(0.1\) exceeds the peak rate"),
        ("lr: 0.5", "lr is 0.5 but optimizer.params.lr is 0.0001"),
        ("fp16: {enabled: true}", "precision asks for bf16, but fp16.enabled asks for fp16"),
        ("fp16: {enable: true}", "fp16: .*enable.*did you mean enabled"),
        ("zero_optimization: {stge: 3}", "did you mean stage"),
        ("zero_optimization: {stage: 4}", "zero_optimization.stage is 4"),
        ("zero_optimization: {offload_optimizer: {device: nvme}}", "offload_optimizer.device"),
        ("model_parallel_size: 3", r"must divide num_attention_heads \(4\).*a\.yml:9"),
        ("pipe_parallel_size: 5", r"pipe_parallel_size \(5\) exceeds num_layers \(4\)"),
        ("seq_length: 64", "exceeds max_position_embeddings"),
        ("attention_config: [[[mamba], all]]", "mamba is not supported"),
        ("activation: swiglu\nintermediate_size: 14336", "write mlp_width: 14336"),
        ("optimizer: {type: OneBitAdam}", "not supported; use Adam"),
        ("optimizer: {type: sm3}", "use Adam8bit or Lion"),
        ("optimizer: {type: madgrad_wd}", "dotted path"),
        ("optimizer: {type: Adam, parms: {}}", "unknown key optimizer.parms"),
        ("split: [1, 2", r"a\.yml:\d+: not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        load(
            tmp_path,
            CLEAN.replace("optimizer:", "#" if "optimizer: {type" in line else "optimizer:")
            + line
            + "\n",
        )


def test_a_key_in_two_files_names_both(tmp_path):
    (tmp_path / "a.yml").write_text("num_layers: 2")
    (tmp_path / "b.yml").write_text("\nnum-layers: 3")
    with pytest.raises(
        UserError, match=r"num_layers is set twice, in .*a\.yml:1 and in .*b\.yml:2"
    ):
        parse_settings(["-d", str(tmp_path), "a", "b.yml"])


def test_flags_and_assignments_override_files(tmp_path):
    (tmp_path / "a.yml").write_text(CLEAN)
    (tmp_path / "b.yaml").write_text("wandb_group: old")
    words = ["a", "-d", str(tmp_path), "--wandb_group", "new", "--set", "optimizer.params.lr=3e-4"]
    config = Config.from_settings(
        parse_settings([*words, "split=9,1", "b.yaml", "--set", "seed=7"])
    )
    assert config.optim.optimizer.params == {"lr": 3e-4, "eps": 1e-8}
    assert (config.reporting.wandb_group, config.data.split, config.training.seed) == (
        "new",
        "9,1",
        7,
    )


def test_text_in_an_assignment_stays_text(tmp_path):
    words = ["save=runs/a #1: $x", "wandb_run_name=007", "log_dir=2026-01-01", "vocab_file=no"]
    settings = parse_settings(["--set", *words]).updated(MODEL, "the test")
    resolved = Config.from_settings(settings).resolved()
    assert [
        f"{word.partition('=')[0]}={resolved[word.partition('=')[0]]}" for word in words
    ] == words


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: " + "[" * 40 + "]" * 40, "nests deeper than 32"),
        ("a: " + "[" * 100_000, "nest"),
        ("# " + "x" * 5 * 2**20, "too big"),
        ("a: &a [*a]", "expands to more than"),
        (
            "k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60)),
            "expands to more than",
        ),
        (
            "k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(1200)),
            "nests deeper than 32",
        ),
        (f"a: &a {'x' * 60_000}\nb: [{'*a,' * 500_000}]", "expands to more than 64 MiB"),
        ("a: 1" + ":1" * 2**20, "a value of over 65,536 characters"),
        ("- 1", "key: value"),
        (b"seed: \xff\xfe\x01", "not valid YAML"),
    ],
    ids=[
        "deep",
        "bottomless",
        "large",
        "cyclic",
        "exploding",
        "chained",
        "repeated",
        "sexagesimal",
        "list",
        "binary",
    ],
)
def test_what_is_no_config_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("keys", "compute"),
    [
        ({}, "fp32"),
        ({"precision": "BF16"}, "bf16"),
        ({"fp16": {"enabled": True, "fp16": True}}, "fp16"),
        ({"fp16": {"enabled": True, "type": "bfloat16"}}, "bf16"),
        ({"bf16": {"enabled": True, "bf16": True, "loss_scale": 0}}, "bf16"),
        ({"deepspeed_extra_args": {"bf16": {"enabled": True}}}, "bf16"),
    ],
)
def test_precision(keys, compute):
    assert Config.from_values(MODEL | keys).precision.compute == compute


@pytest.mark.parametrize(
    ("hidden", "nominal", "multiple", "width"),
    [
        (4096, 32768, 256, 11008),
        (5120, 40960, 256, 13824),
        (8192, 86016, 256, 28672),
        (768, None, 1, 1024),
    ],
)
def test_gated_width(hidden, nominal, multiple, width):
    keys = {"hidden_size": hidden, "intermediate_size": nominal, "mlp_multiple_of": multiple}
    assert Config.from_values(MODEL | keys | {"activation": "swiglu"}).model.ffn_width == width


def test_keys_without_effect_are_listed():
    keys = {"rope_fusion": True, "zero_optimization": {"stage": 1, "overlap_comm": True}, "seed": 3}
    idle = Config.from_values(MODEL | keys).keys_without_effect()
    assert idle == ["rope_fusion", "zero_optimization.overlap_comm"]
    blend = {"train_data_paths": ["a"], "split": "80,20", "mup_attn_temp": 1.0}
    assert Config.from_values(MODEL | blend).keys_without_effect() == ["split"]


@given(*[st.integers(1, 12)] * 3, st.sampled_from([(0, 1), (0, 2), (1, 2), (0, 1, 2)]))
def test_any_two_batch_keys_give_the_third(micro, accumulation, ranks, given_keys):
    keys = [
        ("train_batch_size", micro * accumulation * ranks),
        ("train_micro_batch_size_per_gpu", micro),
        ("gradient_accumulation_steps", accumulation),
    ]
    batching = TrainingConfig(**dict(keys[index] for index in given_keys)).batching(ranks)
    assert (batching.size, batching.micro, batching.accumulation) == tuple(dict(keys).values())


def test_save_steps():
    keys = {"checkpoint_scale": "log", "checkpoint_factor": 1.5, "extra_save_iters": [0, 9]}
    saving = Config.from_values(MODEL | keys).checkpoint
    expected = {0, 9} | {int(1.5**power) for power in range(18)}
    assert {step for step in range(1000) if saving.is_due(step)} == expected
    tens = Config.from_values(MODEL | {"checkpoint_scale": "log", "checkpoint_factor": 10})
    assert [step for step in range(2000) if tens.checkpoint.is_due(step)] == [1, 10, 100, 1000]


@pytest.mark.parametrize(
    ("kind", "numbers", "lengths"),
    [
        ("fixed_linear", {"total_curriculum_step": 1000, "difficulty_step": 8}, [64, 1056, 2048]),
        ("fixed_root", {"total_curriculum_step": 2000, "root_degree": 2}, [108, 1056, 1466]),
        ("fixed_discrete", {"difficulty": [8, 16, 32], "max_step": [1, 500]}, [8, 16, 32]),
    ],
)
def test_curriculum_lengths(kind, numbers, lengths):
    block = {"enabled": True, "min_difficulty": 64, "max_difficulty": 2048}
    block |= {"schedule_type": kind, "schedule_config": numbers}
    curriculum = TrainingConfig(curriculum_learning=block).curriculum_learning
    assert [curriculum.length(step, 2048) for step in (1, 500, 1000)] == lengths


def test_the_overrides_of_several_files_apply_in_their_order(tmp_path):
    texts = ["overrides: {lr: 2, seed: 2}", "{lr: 1, seed: 1}", "overrides: {lr: 3}"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.yml").write_text(text)
    assert read_files(sorted(tmp_path.iterdir())).values == {"lr": 3, "seed": 2}
