import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.huggingface import Family
from megatron.checkpoint.huggingface.export import ExportOptions, export
from megatron.commands.export import main, parse_arguments
from megatron.config import ModelConfig, read_files
from megatron.errors import UserError
from tests.checkpoint.huggingface.helpers import (
    MODELS,
    assert_same_bits,
    edit_json,
    our_logits,
    relative_error,
    stored_tensors,
    their_logits,
)
from tests.support.harness import run_script, train, write_config

SCRIPT = "tools/ckpts/convert_neox_to_hf.py"
SIZES = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
}
LLAMA = {
    "pos_emb": "rotary",
    "norm": "rmsnorm",
    "activation": "swiglu",
    "use_bias_in_attn_linear": False,
    "use_bias_in_mlp": False,
}
MIXTRAL = LLAMA | {
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "moe_gated_experts": True,
    "moe_normalize_top_k": True,
}


def exported(source, output, **options):
    export(open_checkpoint(str(source)), output, ExportOptions(**options))
    return output


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_a_model_comes_back_bit_for_bit(saved, tmp_path, name):
    output = exported(saved(name), tmp_path / "out", max_shard_bytes=20_000)
    assert len(list(output.glob("*.safetensors"))) > 2
    assert_same_bits(stored_tensors(output), stored_tensors(saved(name)))
    assert relative_error(their_logits(output), their_logits(saved(name))) < 1e-6


@pytest.mark.parametrize("values", [1, 2000])
def test_experts_are_read_a_few_at_a_time(saved, tmp_path, monkeypatch, values):
    monkeypatch.setattr(
        "megatron.checkpoint.huggingface.weight_export._VALUES_READ_AT_ONCE", values
    )
    output = exported(saved("qwen3-moe"), tmp_path / "out")
    assert_same_bits(stored_tensors(output), stored_tensors(saved("qwen3-moe")))


def test_stored_dtypes_are_kept_unless_a_precision_is_given(copied, tmp_path):
    folder = copied("llama")
    mixed = {k: v if "norm" in k else v.bfloat16() for k, v in stored_tensors(folder).items()}
    save_file(mixed, folder / "model.safetensors")
    output = exported(folder, tmp_path / "out")
    assert_same_bits(stored_tensors(output), mixed)
    assert config_of(output)["torch_dtype"] == "bfloat16"
    exported(folder, output, precision="fp16", overwrite=True)
    assert_same_bits(stored_tensors(output), {k: v.half() for k, v in mixed.items()})


def test_the_command_exports_a_model_trained_here(tiny, tmp_path):
    """No `intermediate_size` is given, so the width must be written out and not left to default."""
    keys = {"pos_emb": "rotary", "rotary_pct": 0.5, "rotary_emb_base": 500, "hidden_size": 64}
    keys |= {"no_weight_tying": True, "bias_gelu_fusion": True, "make_vocab_size_divisible_by": 128}
    values = tiny | keys | {"save": str(tmp_path / "run"), "checkpoint_factor": 5}
    train(values | {"model_parallel_size": 2})
    step, output = tmp_path / "run/global_step5", tmp_path / "out"
    result = run_script(
        SCRIPT,
        *("--in", step, "--out", output, "--config", write_config(tmp_path / "a.yml", values)),
        *("--arch", "neox", "--prec", "fp32", "--pad-token-id", 7, "--vocab-is-hf-tokenizer"),
    )
    assert result.returncode == 0, result.stderr
    expected = {"intermediate_size": 256, "rotary_pct": 0.5, "rotary_emb_base": 500}
    expected |= {"hidden_act": "gelu_new", "vocab_size": 384, "eos_token_id": 0, "pad_token_id": 7}
    assert expected.items() <= config_of(output).items()
    assert relative_error(their_logits(output), our_logits(step)) < 1e-5

    main([f"--input_dir={tmp_path}/run", f"--output_dir={tmp_path}/all", "--step=all"])
    assert {path.name for path in (tmp_path / "all").iterdir()} == {"global_step5", "global_step10"}
    assert_same_bits(stored_tensors(tmp_path / "all/global_step5"), stored_tensors(output))
    last = their_logits(tmp_path / "all/global_step10")
    assert relative_error(last, our_logits(tmp_path / "run")) < 1e-5


@pytest.mark.slow
def test_the_command_refuses_in_one_message(saved, tmp_path):
    arguments = ("--input_dir", saved("gpt2"), "--output_dir", tmp_path / "out")
    result = run_script(SCRIPT, *arguments, "--architecture", "llama")
    assert result.returncode == 2
    assert re.fullmatch(r"error: .*pos_emb is learned.*--architecture gpt2\.\n", result.stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    [name if name == "llama" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS],
)
def test_a_model_comes_back_through_a_checkpoint_of_ours(saved, tiny, tmp_path, name):
    values = {key: value for key, value in tiny.items() if key not in ModelConfig.model_fields}
    values |= {"load": str(saved(name)), "save": str(tmp_path / "run"), "extra_save_iters": [0]}
    train(values | {"model_parallel_size": 2, "train_iters": 1, "precision": "bf16"})
    step = tmp_path / "run/global_step0"
    output = exported(step, tmp_path / "out", precision="fp32")
    assert_same_bits(stored_tensors(output), stored_tensors(saved(name)))
    assert config_of(output)["model_type"] == MODELS[name][0]
    assert relative_error(their_logits(output), their_logits(saved(name))) < 1e-6
    automatic = stored_tensors(exported(step, output, overwrite=True))
    assert {tensor.dtype for tensor in automatic.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("run", "step", "model_type"),
    [
        ("pythia", 10, "gpt_neox"),
        ("pythia-tp2", 0, "gpt_neox"),
        ("tp2-pp2", 10, "gpt_neox"),
        ("llama", 0, "llama"),
    ],
)
def test_a_gpt_neox_run_keeps_its_logits(neox_dir, tmp_path, monkeypatch, run, step, model_type):
    folder = neox_dir / "runs" / run
    monkeypatch.chdir(folder)
    tokens = torch.tensor(json.loads((folder / "expected.json").read_text())["logits_input"])
    expected = torch.from_numpy(np.load(f"logits_step{step}.npy"))
    for settings in (read_files(["config.yml"]), read_files([])):
        output = exported(f"step{step}", tmp_path / "out", settings=settings, overwrite=True)
        assert config_of(output)["model_type"] == model_type
        logits = their_logits(output, tokens.view(-1, tokens.shape[-1]))
        assert relative_error(logits.view_as(expected), expected) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "keys", "named"),
    [
        ("neox", {"pos_emb": "alibi"}, ["pos_emb"]),
        ("neox", {"pos_emb": "rotary", "gpt_j_residual": True, "gpt_j_tied": True}, ["gpt_j_tied"]),
        ("neox", {"pos_emb": "rotary", "num_kv_heads": 2}, ["num_kv_heads"]),
        ("neox", {"pos_emb": "rotary", "activation": "swiglu", "mlp_width": 8}, ["activation"]),
        ("gpt2", {"attention_config": [[["local"], 2]]}, ["attention_config"]),
        ("gpt2", {"opt_pos_emb_offset": 2}, ["opt_pos_emb_offset"]),
        (
            "gpt2",
            {"activation": "softsign", "use_qk_layernorm": True},
            ["activation", "use_qk_layernorm"],
        ),
        ("llama", LLAMA | {"rotary_pct": 0.5}, ["rotary_pct"]),
        ("llama", LLAMA | {"sliding_window_width": 4}, ["sliding_window_width"]),
        ("llama", LLAMA | {"num_attention_heads": 3, "head_dim": 8}, ["head_dim"]),
        ("mistral", LLAMA | {"num_attention_heads": 3, "head_dim": 8}, []),
        ("mistral", LLAMA | {"use_bias_in_mlp": True}, ["use_bias_in_mlp"]),
        ("qwen2", LLAMA, ["use_bias_in_qkv"]),
        ("qwen3", LLAMA, ["use_qk_head_norm"]),
        ("mistral", MIXTRAL, ["moe_num_experts"]),
        ("mixtral", LLAMA, ["moe_num_experts"]),
        ("mixtral", MIXTRAL, []),
        ("mixtral", MIXTRAL | {"moe_top_k": 1}, ["moe_router_type"]),
        ("mixtral", MIXTRAL | {"moe_gated_experts": False}, ["moe_gated_experts"]),
        ("mixtral", MIXTRAL | {"moe_expert_interval": 2}, ["moe_dense_layers"]),
        ("qwen3_moe", MIXTRAL | {"moe_expert_interval": 2, "use_qk_head_norm": True}, []),
    ],
)
def test_what_an_architecture_cannot_express_is_named(architecture, keys, named):
    family = Family.registered()[architecture]
    unsupported_keys = family.unsupported_keys(ModelConfig(**SIZES | keys))
    assert [obstacle.split()[0] for obstacle in unsupported_keys] == named


def test_the_wrong_architecture_is_refused_with_the_right_one(saved, tmp_path):
    with pytest.raises(UserError, match=r"sliding_window_width is 4.*--architecture mistral"):
        exported(saved("mistral"), tmp_path / "out", architecture="llama")
    with pytest.raises(UserError, match=r"--architecture is lama\. Use one of neox, gpt2, llama"):
        exported(saved("mistral"), tmp_path / "out", architecture="lama")


def test_a_url_is_not_taken_for_the_name_of_a_folder(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["--input_dir", "run", "--output_dir", "s3://bucket/model"])
    assert "not a URL" in capsys.readouterr().err


def test_a_failed_export_leaves_the_earlier_one(copied, tmp_path):
    folder = copied("llama")
    tensors = stored_tensors(folder)
    tensors["lm_head.weight"][0, 0] = 1e6
    save_file(tensors, folder / "model.safetensors")
    output = exported(folder, tmp_path / "out")
    with pytest.raises(UserError, match=r"not finite in torch\.float16"):
        exported(folder, output, precision="fp16", overwrite=True)
    assert_same_bits(stored_tensors(output), tensors)
    assert {path.name for path in tmp_path.iterdir()} == {"llama", "out"}


def test_only_an_untouched_export_is_replaced(saved, tmp_path):
    source, output = saved("llama"), tmp_path / "out"
    output.mkdir()
    exported(source, output, max_shard_bytes=20_000)
    exported(source, output)
    assert [path.name for path in output.glob("model*")] == ["model.safetensors"]
    with pytest.raises(UserError, match="is the input"):
        exported(output, output)
    (output / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="is a file"):
        exported(source, output / "notes.txt")
    edit_json(output / "config.json", use_cache=False)
    with pytest.raises(UserError, match=r"holds config\.json"):
        exported(source, output)
    with pytest.raises(UserError, match="which no export wrote"):
        exported(source, shutil.copytree(source, tmp_path / "another"))
