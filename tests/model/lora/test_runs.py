"""A LoRA run's checkpoints: carrying on, starting from them, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.lora import MergedTensors
from megatron.config import Config, Settings
from megatron.errors import UserError
from megatron.model.lora import sites
from megatron.mpu.sharding import whole
from megatron.training.run import plan_run
from tests.checkpoint.huggingface.helpers import (
    logits_of,
    our_logits,
    our_model,
    relative_error,
    their_logits,
    their_model,
    train_each,
)
from tests.checkpoint.huggingface.test_export import SIZES, exported
from tests.checkpoint.neox.test_recorded_runs import enter, expected  # noqa: F401
from tests.model.lora.test_peft import with_adapter
from tests.support.harness import column, read_metrics, run_ranks, run_script, train, write_config
from tests.support.probes import layout

LORA = {"lora_rank": 4}


@pytest.fixture
def tuning(tiny, saved, tmp_path):
    """The config of a run of that name, by default from a Hugging Face Llama."""
    plain = {key: tiny[key] for key in tiny if key not in SIZES} | {"seq_length": 16}
    plain |= {"train_iters": 4, "eval_interval": 4, "load": str(saved("llama"))}
    return lambda name, **keys: (
        plain | {"save": str(tmp_path / name), "log_dir": str(tmp_path / name / "logs")} | keys
    )


def stored(folder, step=None):
    """Every tensor as it is in the files, the optimizer's too."""
    checkpoint = open_checkpoint(folder, step)
    tensors = checkpoint.tensors(Config.from_values(checkpoint.settings).model)
    tensors = tensors.stored if isinstance(tensors, MergedTensors) else tensors
    return {name: tensors.read(name, whole(shape)) for name, shape in tensors.shapes.items()}


def losses(values):
    return column(read_metrics(values["log_dir"]), "loss")


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    "keys",
    [
        layout(data=2, zero=3, precision="bf16"),
        pytest.param(layout(data=2, zero=2, precision="fp16"), marks=pytest.mark.slow),
        pytest.param(layout(data=2, zero=3, engine="deepspeed"), marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_exactly_and_stores_only_the_adapters_state(tuning, keys):
    straight, broken = (tuning(name, **LORA | keys) for name in ("straight", "broken"))
    run_ranks(2, train_each, [straight, broken | {"exit_interval": 2}, broken])
    assert losses(broken) == losses(straight)
    tensors = stored(broken["save"])
    assert_equal(tensors, stored(straight["save"]))
    compute = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(keys.get("precision"))
    for name, tensor in tensors.items():
        assert ".lora." in name or ":" not in name
        assert tensor.dtype == (compute if compute and ".lora." not in name else torch.float32)


def test_a_run_resumes_on_other_layouts(tuning):
    straight = tuning("straight", **LORA | layout(data=2), log_grad_norm=True)
    broken = tuning("broken", **LORA, exit_interval=1)
    legs = [layout(data=2, zero=1), layout(tensor=2, sequence=True), layout(pipe=2)]
    legs += [layout(data=2, zero=2)]
    run_ranks(2, train_each, [straight, *(broken | leg for leg in legs)])
    assert losses(broken) == pytest.approx(losses(straight), rel=1e-5)
    assert relative_error(our_logits(broken["save"]), our_logits(straight["save"])) < 1e-4


def test_runs_that_start_from_another(tuning, saved):
    first = tuning("first", **LORA, extra_save_iters=[0])
    again = {"load": first["save"], "finetune": True, "extra_save_iters": [0], "train_iters": 1}
    same, wider = tuning("same", **again | LORA), tuning("wider", **again, lora_rank=8)
    full = tuning("full", **again)
    run_ranks(1, train_each, [first, same, wider, full])

    start = our_logits(f"{first['save']}/global_step0")
    assert relative_error(start, their_logits(saved("llama"))) < 1e-5
    trained = our_logits(first["save"])
    assert relative_error(trained, start) > 1e-3
    for run in (same, wider, full):
        assert relative_error(our_logits(f"{run['save']}/global_step0"), trained) < 1e-6
    weights = {name: value for name, value in stored(first["save"]).items() if ":" not in name}
    assert_equal(stored(same["save"], 0), weights)
    before, after = stored(full["save"], 0), stored(full["save"])
    assert not any(".lora." in name or torch.equal(before[name], after[name]) for name in before)

    for values, change in [
        (first | {"lora_alpha": 8}, "lora_alpha is 8.0, but 4 there"),
        (first | {"lora_targets": ["q_proj"]}, r"lora_targets is \['q_proj'\]"),
        (first | {"lora_rank": 0}, "lora_rank is 0, but 4 there"),
        (full | LORA, "lora_rank is 4, but 0 there"),
    ]:
        with pytest.raises(UserError, match=f"the adapters differ.*{change}"):
            plan_run(Settings().updated(values, "the test"), 1)


def test_a_start_from_gpt_neox_needs_finetune_and_gives_an_adapter_and_a_base(enter):  # noqa: F811
    values = enter("pythia", "step10") | LORA | {"train_iters": 2, "eval_iters": 0}
    with pytest.raises(UserError, match=r"lora_rank is 4, but 0 there.* finetune"):
        plan_run(Settings().updated(values | {"train_iters": 20}, "the test"), 1)
    train(values | {"finetune": True})
    tokens = torch.tensor([expected()["logits_input"]])
    base = their_model(exported("checkpoints", Path("base"), lora="base"))
    before = torch.from_numpy(np.load("logits_step10.npy"))[None]
    assert relative_error(base(tokens).logits.detach(), before) < 1e-5
    after = with_adapter(base, exported("checkpoints", Path("adapter"), lora="adapter"))(tokens)
    assert relative_error(after.logits.detach(), before) > 1e-4
    assert relative_error(after.logits.detach(), logits_of(our_model("checkpoints"), tokens)) < 1e-5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_alpha": 4}, "lora_alpha, .* need lora_rank"),
        (LORA | {"lora_targets": ["q_proj"]}, "'q_proj'.* choices are query_key_value, dense, "),
        (LORA | {"lora_targets": ["dense_4h_to_h"], "moe_num_experts": 2}, "are .*, dense \\["),
        (LORA | {"optimizer": {"type": "Muon", "params": {"lr": 1}}}, "lora_rank .* muon"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(UserError, match=message):
        Config.from_values(SIZES | keys)


class InMemory(dict):
    @property
    def shapes(self):
        return {name: tuple(tensor.shape) for name, tensor in self.items()}

    def read(self, name, box):
        return self[name][box]


def spans(length):
    ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: slice(*sorted(pair)))


@given(st.sets(st.sampled_from("qkv"), min_size=1), spans(64), spans(32))
def test_any_block_of_a_merged_matrix(letters, rows, columns):
    keys = {"activation": "swiglu", "num_kv_heads": 2, "lora_rank": 2, "lora_alpha": 6}
    config = Config.from_values(SIZES | keys | {"lora_targets": [f"{x}_proj" for x in letters]})
    torch.manual_seed(0)
    name = "block0.attention.query_key_value.weight"
    tensors = InMemory({name: torch.randn(64, 32)})
    expected = tensors[name].clone()
    by_letter = dict(zip("qkv", expected.split([32, 16, 16]), strict=True))
    for site in sites(config.lora, config.model):
        if site.weight == name:
            a, b = torch.randn(2, 32), torch.randn(len(site.rows), 2)
            tensors |= zip(site.factors, (a, b), strict=True)
            by_letter[site.target[0]] += 3 * b @ a
    merged = MergedTensors(tensors, config.lora, config.model)
    assert merged.shapes == {name: (64, 32)}
    for _ in range(2):  # a read leaves the stored values alone
        torch.testing.assert_close(merged.read(name, (rows, columns)), expected[rows, columns])


@pytest.mark.slow
def test_the_commands_train_generate_and_export(tuning, saved, tmp_path):
    values = tuning("run", **LORA, compile=True)
    config = write_config(tmp_path / "lora.yml", values)
    result = run_script("deepy.py", "train.py", config)
    assert result.returncode == 0, result.stderr
    assert "LoRA: rank 4, alpha 4, on q_proj, k_proj" in result.stdout

    arguments = ("--input_dir", values["save"], "--output_dir", tmp_path / "adapter")
    result = run_script("deepy.py", "export", *arguments, "--lora", "adapter")
    assert result.returncode == 0, result.stderr
    model = with_adapter(their_model(saved("llama")), tmp_path / "adapter")

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    prompt = tokenizer("The value", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
    (tmp_path / "prompts.txt").write_text("The value\n")
    generating = {"load": values["save"], "text_gen_type": "input-file", "maximum_tokens": 6}
    generating |= {"sample_input_file": str(tmp_path / "prompts.txt"), "temperature": 0}
    generating |= {"sample_output_file": str(tmp_path / "samples.jsonl")}
    write_config(tmp_path / "lora.yml", values | generating)
    result = run_script("deepy.py", "generate.py", config)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "samples.jsonl").read_text())["text"] == tokenizer.decode(
        expected
    )
