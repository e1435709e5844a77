"""Shipped configs, generation and export, as a user reaches them."""

import shutil

import pytest
import torch

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.huggingface.export import ExportOptions, export
from megatron.config import Config, read_files
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.inference.loading import StoredModel
from megatron.model import count_parameters
from megatron.model.size import count_active_parameters
from tests.checkpoint.huggingface.helpers import (
    our_logits,
    random_model,
    relative_error,
    their_logits,
)
from tests.inference.helpers import settings
from tests.support.harness import ROOT, column, run_ranks, train

PROMPTS = [Prompt([5, 9, 200], 12), Prompt([77], 3), Prompt([8, 1, 8, 40, 3], 7)]


def scaled_down(path, tiny):
    """A shipped config at the size of `tiny`."""
    sizes = {"seq_length": None, "lr_decay_iters": None, "checkpoint_factor": 10}
    return read_files([path]).values | tiny | sizes


def test_gpt_neoxs_config_learns(neox_dir, tiny):
    metrics = train(scaled_down(neox_dir / "configs/125M-dmoe.yml", tiny) | {"train_iters": 30})
    losses = column(metrics, "loss")
    assert losses[-1] < losses[0] - 0.5
    assert len(column(metrics, "expert_load_max")) == 30
    assert column(metrics, "moe_aux_loss") == []


def test_our_config_has_mixtrals_size():
    config = Config.from_settings(read_files([ROOT / "configs/mixtral-8x7B.yml"]))
    assert count_parameters(config, 32000) == 46_702_792_704
    assert count_active_parameters(config, 32000) == 12_879_925_248
    assert config.keys_without_effect() == []


def test_our_config_trains_and_exports_as_mixtral(tiny, tmp_path):
    values = scaled_down(ROOT / "configs/mixtral-8x7B.yml", tiny) | {"save": str(tmp_path / "run")}
    values["pipe_parallel_size"] = 1
    train(values | {"num_kv_heads": 2, "moe_expert_width": 24, "expert_parallel_size": 2}, 2)
    checkpoint = open_checkpoint(values["save"])
    report = export(checkpoint, tmp_path / "out", ExportOptions(precision="fp32"))
    assert "MixtralForCausalLM" in report
    assert relative_error(their_logits(tmp_path / "out"), our_logits(values["save"])) < 1e-5


def _greedy(values):
    model = StoredModel.find(settings(values)).load()
    return [result.tokens for result in continue_prompts(model, PROMPTS, Sampling())]


@pytest.mark.parametrize(
    ("ranks", "keys"), [(1, {}), (4, {"expert_parallel_size": 2, "model_parallel_size": 2})]
)
@torch.no_grad()
def test_generation_is_that_of_transformers(corpus, tmp_path, ranks, keys):
    model, expected = random_model("mixtral"), []
    model.lm_head.weight[[0, *range(301, 307)]] = 0  # the end of a document, and padding
    model.save_pretrained(tmp_path)
    shutil.copy(corpus["vocab_file"], tmp_path)
    for prompt in PROMPTS:
        tokens = list(prompt.tokens)
        for _ in range(prompt.max_new_tokens):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        expected.append(tokens[-prompt.max_new_tokens :])
    values = {"load": str(tmp_path), "device": "cpu"} | keys
    assert run_ranks(ranks, _greedy, values) == [expected] * ranks
