"""Against the real `peft`: exported adapters, merged models, losses and gradients."""

import json
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch.nn.functional as F

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.huggingface.export import ExportOptions, export
from megatron.config import Settings
from megatron.errors import UserError
from megatron.training.loop import train
from tests.checkpoint.huggingface.helpers import (
    TOKENS,
    assert_same_bits,
    our_logits,
    relative_error,
    stored_tensors,
    their_logits,
    their_model,
)
from tests.checkpoint.huggingface.test_export import exported
from tests.support.harness import run_ranks
from tests.support.probes import start

TARGETS = {
    "llama3": ["q_proj", "v_proj", "gate_proj"],
    "neox-serial": ["dense"],
}
NAMES = ["pythia", "gpt2", "llama", "qwen2", "qwen3", "mixtral", "qwen3-moe", *TARGETS]


def _train_then_differentiate(configs):
    """For each trained run: a further batch, its loss, and its gradients by name."""
    results = []
    for values in configs:
        train(Settings().updated(values, "the test"))
        engine, [batch] = start(values)
        engine.model.module.eval()  # GPT-2 comes with dropout
        engine.accumulate(batch)
        gradients = {s.name: s.values.grad.clone() for s in engine.model.trained_shards}
        tokens, labels = batch.tokens.flatten(0, 1), batch.labels.flatten(0, 1)
        results.append((tokens, labels, float(engine.update().loss), gradients))
    return results


@pytest.fixture(scope="module")
def runs(saved, corpus, tmp_path_factory):
    """By model: the folder of a short LoRA run, and what `_train_then_differentiate` gives."""
    folders = {name: tmp_path_factory.mktemp(f"lora-{name}") for name in NAMES}
    shared = corpus | {"lora_rank": 4, "lora_alpha": 6, "device": "cpu", "compile": False}
    shared |= {"optimizer": {"type": "Adam", "params": {"lr": 0.03}}, "train_iters": 3}
    shared |= {"seq_length": 16, "train_micro_batch_size_per_gpu": 2, "eval_iters": 0}
    configs = [
        shared
        | {"load": str(saved(name)), "save": str(folder), "log_dir": str(folder / "logs")}
        | {"lora_targets": TARGETS.get(name)}
        for name, folder in folders.items()
    ]
    [results] = run_ranks(1, _train_then_differentiate, configs)
    return {name: (folders[name], *result) for name, result in zip(NAMES, results, strict=True)}


def with_adapter(base, folder, **options):
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # it only warns of missing tensors
        return PeftModel.from_pretrained(base, folder, **options).eval()


@pytest.mark.parametrize("name", NAMES)
def test_the_adapter_and_the_merged_model_give_our_logits(saved, runs, tmp_path, name):
    from peft import AutoPeftModelForCausalLM

    run = runs[name][0]
    ours = our_logits(run)
    assert relative_error(their_logits(saved(name)), ours) > 1e-2
    assert relative_error(their_logits(exported(run, tmp_path / "merged")), ours) < 1e-5
    model = AutoPeftModelForCausalLM.from_pretrained(exported(run, tmp_path / "a", lora="adapter"))
    assert relative_error(model(TOKENS).logits.detach(), ours) < 1e-5
    base = exported(run, tmp_path / "base", lora="base")
    assert_same_bits(stored_tensors(base), stored_tensors(saved(name)))


@pytest.mark.parametrize("name", NAMES)
def test_loss_and_gradients_equal_peft(saved, runs, tmp_path, name):
    run, tokens, labels, loss, gradients = runs[name]
    adapter = exported(run, tmp_path / "adapter", lora="adapter")
    model = with_adapter(their_model(saved(name)), adapter, is_trainable=True)
    their_loss = F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
    their_loss.backward()
    assert loss == pytest.approx(their_loss.item(), rel=1e-5)
    assert_same_gradients(gradients, model, run, tmp_path)


def assert_same_gradients(gradients, model, run, scratch):
    """Ours get their names and row order by being exported in place of the adapters."""
    reading = "megatron.checkpoint.native.reader.ShardedTensors.read"
    with mock.patch(reading, lambda _, name, box: gradients[name][box]):
        ours = stored_tensors(exported(run, scratch / "gradients", lora="adapter"))
    theirs = {
        key.replace(".default", "").replace(".modules_to_save", ""): weight.grad
        for key, weight in model.named_parameters()
        if weight.requires_grad
    }
    assert ours.keys() == theirs.keys()
    for key, gradient in theirs.items():
        assert relative_error(ours[key], gradient) < 1e-4, key


@pytest.mark.parametrize("name", ["pythia", "gpt2", "llama"])
def test_the_default_targets_are_pefts_all_linear(saved, runs, tmp_path, name):
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

    settings = LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=name == "gpt2")
    theirs = get_peft_model_state_dict(get_peft_model(their_model(saved(name)), settings))
    ours = stored_tensors(exported(runs[name][0], tmp_path / "adapter", lora="adapter"))
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}


def test_an_adapter_names_no_base_that_it_was_not_trained_on(saved, runs, tmp_path):
    checkpoint, options = open_checkpoint(str(runs["llama"][0])), ExportOptions(lora="adapter")
    checkpoint.settings["rotary_emb_base"] *= 2
    assert "--lora base" in export(checkpoint, tmp_path / "adapter", options)
    written = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert "base_model_name_or_path" not in written
    with pytest.raises(UserError, match=r"--lora base: .* was not trained with lora_rank"):
        export(open_checkpoint(str(saved("llama"))), tmp_path / "b", replace(options, lora="base"))
    assert not (tmp_path / "b").exists()
