"""Attention's own keys for each layer, and latent attention, in whole models."""

import pytest
import torch

from megatron.config import Config
from megatron.config.model import Workload
from megatron.diagnostics import assembly
from megatron.errors import UserError
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.model import Context, parameter_shapes
from tests.engines.test_context_parallel import (  # noqa: F401
    DOCUMENTS,
    RECOMPUTE,
    assert_equal_one_process,
    packed,
    with_context,
)
from tests.inference.test_decoding import random_model
from tests.model.lora import test_layouts as lora
from tests.model.mixers.attention_models import (
    GATED,
    HYBRID,
    LATENT,
    LONGROPE,
    MLA,
    ROTARY,
    SINKS,
    WIDE_LAYERNORM,
    WINDOWS,
    YARN,
    attention,
)
from tests.support.harness import run_ranks
from tests.support.probes import assert_same_step, layout, start

LAYOUTS = {
    2: [
        (WINDOWS, layout(tensor=2)),
        (WIDE_LAYERNORM, layout(tensor=2, sequence=True)),
        (SINKS | DOCUMENTS, layout(tensor=2, sequence=True, selective_recompute=True)),
        (SINKS, with_context(2, zero=3)),
        (GATED, layout(tensor=2)),
        (GATED | DOCUMENTS, with_context(2)),
        (MLA, layout(tensor=2, sequence=True)),
        (MLA | {"optimizer": {"type": "Muon", "params": {"lr": 0.01}}}, layout(tensor=2)),
        (MLA | DOCUMENTS, with_context(2, zero=2, **RECOMPUTE)),
        (HYBRID, layout(tensor=2, sequence=True)),
        (HYBRID, layout(pipe=2)),
    ],
    4: [
        (WINDOWS | {"num_kv_heads": 2}, layout(tensor=4, sequence=True)),
        (SINKS | DOCUMENTS, with_context(4, zero=1)),
        (HYBRID | DOCUMENTS, with_context(2, tensor=2, sequence=True, zero=3)),
        (MLA | {"hidden_size": 24, "num_attention_heads": 6}, with_context(4)),
    ],
}


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_gradients_equal_one_process(packed, ranks):  # noqa: F811
    assert_equal_one_process(packed, LAYOUTS[ranks])


def test_adapters_equal_one_process(tiny):
    cases = [(GATED, False), (MLA, False), (MLA, True), (HYBRID, True)]
    alone = [tiny | lora.LORA | keys for keys, _ in cases]
    split = [tiny | lora.LORA | keys | layout(tensor=2, sequence=on) for keys, on in cases]
    for actual, expected in zip(lora.first_steps(split), lora.first_steps(alone), strict=True):
        assert_same_step(actual, expected)


def _decoded_and_whole(values):
    engine, _ = start(values)
    assembly.perturb(engine.model.shards)
    module, tokens = engine.model.module, torch.arange(9)[None]
    with torch.no_grad():
        module.eval().inference_mode()
        whole = engine.model.forward(Context(tokens))
        engine.model.forward(Context(tokens[:, :-1]))
        return engine.model.forward(Context(tokens[:, -1:], positions=tokens[:, -1:])), whole[
            :, -1:
        ]


def test_decoding_absorbs_the_adapters_too(tiny):
    torch.testing.assert_close(*run_ranks(1, _decoded_and_whole, tiny | MLA | lora.LORA)[0])


@pytest.mark.parametrize("keys", [WINDOWS, SINKS, GATED, MLA, HYBRID])
def test_decoding_equals_full_passes(keys):
    """Under longrope, the rows outgrow the original context at different steps."""
    model = random_model(**keys)
    model.tokenizer._eod = -1  # so that no row ends early
    prompts = [Prompt(list(range(1, 1 + length)), 5) for length in (1, 20, 9, 12)]
    results = continue_prompts(model, prompts, Sampling(temperature=1), keep_logits=True)
    for prompt, result in zip(prompts, results, strict=True):
        texts = (torch.tensor([[*prompt.tokens, *result.tokens[:n]]]) for n in range(5))
        expected = torch.stack([model.model.forward(Context(text))[0, -1] for text in texts])
        torch.testing.assert_close(torch.tensor(result.logits), expected, atol=1e-4, rtol=1e-4)


def test_the_cache_holds_only_the_latent_and_the_shared_key():
    module = random_model(**MLA).model.module
    module.inference_mode()
    module(tokens := torch.ones(2, 9, dtype=torch.long), context=Context(tokens))
    assert module.blocks[0].attention.layer_past.slots.numel() == 2 * 9 * (10 + 4)


def config_of(**keys):
    sizes = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4}
    return Config.from_values(sizes | {"max_position_embeddings": 64} | ROTARY | keys)


@pytest.mark.parametrize(
    ("one", "other", "differing"),
    [
        ({"sliding_window_width": 5}, {"mixer": attention(window=5)}, set()),
        (
            {"sliding_window_width": 5, "mixer": ["attention", attention(window="full")]},
            {"mixer": [attention(window=5), "attention"] * 2},
            set(),
        ),
        ({"pos_emb": "none"}, {"mixer": attention(rotary="None"), "rope_scaling": YARN}, set()),
        (
            {"rotary_emb_base": 50, "rotary_pct": 0.5, "rope_scaling": YARN},
            {"mixer": attention(rotary={"base": 50, "share": 0.55, "scaling": YARN})},
            set(),
        ),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"mscale": 2, "beta_fast": 32}}, set()),
        ({}, {"attention_scale": 1 / 8**0.5}, set()),
        ({"mixer": LATENT}, {"mixer": LATENT, "head_dim": 4, "num_kv_heads": 4}, set()),
        ({}, {"mixer": [attention(window=5), "attention"]}, {"sliding_window_width"}),
        ({}, {"mixer": ["attention", attention(rotary={"base": 9})]}, {"rotary_emb_base"}),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"truncate": False}}, {"rope_scaling"}),
    ],
)
def test_fingerprints_follow_the_function_and_not_the_spelling(one, other, differing):
    ours, theirs = (config_of(**keys).model.fingerprint() for keys in (one, other))
    assert {key for key in ours if ours[key] != theirs[key]} == differing


@pytest.mark.parametrize("keys", [WINDOWS, SINKS, GATED, MLA, HYBRID])
def test_the_stored_config_and_the_stated_weights(keys):
    config = config_of(**keys)
    assert Config.from_values(config.resolved()).model == config.model
    shapes = parameter_shapes(config, 128)
    matrices = [shape for name, shape in shapes.items() if "block0" in name and len(shape) == 2]
    assert config.model.block_weights(0) == sum(rows * columns for rows, columns in matrices)


def test_each_layer_costs_its_own_window():
    model = config_of(mixer=[attention(window=4), "attention"]).model
    short, full = (
        spec.cost(model, Workload(64)).weightless_flops for spec in model.block_specs[:2]
    )
    assert (short, full) == (4 * 32 * (4 - 4 * 4 / 128), 4 * 32 * 32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mixer": attention(window=0)}, "window"),
        ({"mixer": attention(rotary={"share": 0.4})}, "rotate 3 of a head's channels"),
        ({"mixer": attention(rotary={"base": 5}), "pos_emb": "alibi"}, "need pos_emb: rotary"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "needs original_max_position_embeddings"),
        ({"rope_scaling": YARN | {"low_freq_factor": 1}}, "yarn does not take low_freq_factor"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope_type"),
        ({"rope_scaling": LONGROPE}, "each need 4 numbers"),
        ({"use_qk_projection_norm": True, "use_qk_head_norm": True}, "cannot be combined"),
        ({"mixer": LATENT, "num_kv_heads": 2}, "num_kv_heads does not apply"),
        ({"mixer": LATENT, "use_qk_head_norm": True}, "use_qk_head_norm does not apply"),
        ({"mixer": LATENT | {"rotary": {"share": 0.5}}}, "set its qk_rope_head_dim"),
        ({"qk_clip": 100, "use_qk_head_norm": True}, "qk_clip does not work with a QK norm"),
        ({"qk_clip": 100, "lora_rank": 2}, "qk_clip does not work with lora_rank"),
    ],
)
def test_what_cannot_work_is_refused_by_name(keys, message):
    with pytest.raises(UserError, match=message):
        config_of(**keys)
