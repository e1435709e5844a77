"""Mixers, feed-forward layers and blocks that a plugin defines."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from megatron.errors import UserError
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.model import Context
from tests.inference.helpers import random_model
from tests.support.probes import assert_same_step, first_steps, layout

PLUGIN = {"plugins": ["tests.model.plugin_layers"]}
TOKENS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))
EXPERTS = {"moe_num_experts": 2, "moe_router_type": "topk", "moe_expert_width": 16}


def build(**values):
    return random_model(**PLUGIN | values).model.module.train()


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    ("mixer", "widths"), [("cached_running_mean", [9, 1, 1]), ("running_mean", [9, 10, 11])]
)
def test_unequal_prompts_decode_as_a_full_pass_does_with_a_cache_or_without(mixer, widths):
    model, seen = random_model(**PLUGIN, mixer=[mixer, "attention"]), []
    model.tokenizer._eod = -1  # so that no row ends early
    model.model.module.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[1]))
    prompts = [Prompt(list(range(1, 1 + length)), 3) for length in (1, 9, 4)]
    results = continue_prompts(model, prompts, Sampling(temperature=1), keep_logits=True)
    assert seen == widths
    for prompt, result in zip(prompts, results, strict=True):
        whole = model.model.forward(Context(torch.tensor([[*prompt.tokens, *result.tokens]])))
        expected = whole[0, len(prompt.tokens) - 1 : -1]
        torch.testing.assert_close(torch.tensor(result.logits), expected, atol=1e-4, rtol=1e-4)


def test_an_auxiliary_loss_trains_as_if_it_were_added_to_the_loss():
    model, scale = build(feed_forward="penalised"), torch.tensor(0.25)
    logits, penalties = model(TOKENS, return_moe_losses=True)
    assert len(penalties) == 2
    expected = gradients(model, logits.mean() + scale * sum(penalties))
    logits = model(TOKENS, context=Context(TOKENS, gradient_scale=scale))
    torch.testing.assert_close(gradients(model, logits.mean()), expected)


@pytest.mark.parametrize(("feed_forward", "shares"), [("mlp", True), ("penalised", False)])
def test_parallel_branches_share_an_all_reduce_if_both_expose_their_output_layer(
    feed_forward, shares
):
    model = build(mixer="running_mean", feed_forward=feed_forward, gpt_j_residual=True)
    block, x, context = model.blocks[0], torch.randn(24, 32), Context(TOKENS)
    mixed = block.attention(block.input_layernorm(x), context)
    expected = x + mixed + block.mlp(block.post_attention_layernorm(x), context)
    torch.testing.assert_close(block(x, context), expected)
    assert block.shares_all_reduce == shares


@pytest.mark.parametrize(
    ("values", "graphs"),
    [
        ({"mixer": ["running_mean", "attention"], "feed_forward": "penalised"}, 2),
        ({"block": ["post_norm", "mixer_only"]}, 2),
        ({"block": "post_norm"} | EXPERTS, 3),  # before, between and after the experts' matmuls
    ],
)
def test_blocks_of_one_kind_share_their_compiled_graphs(values, graphs):
    def step(model):
        context = Context(TOKENS, gradient_scale=torch.tensor(0.25))
        return gradients(model, model(TOKENS, context=context).square().mean())

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    model = build(num_layers=4, hidden_dropout=0.1, **values)
    expected = step(model)
    for block in model.blocks:
        block.wrap_parts(partial(torch.compile, fullgraph=True, backend=counter))
    torch.testing.assert_close(step(model), expected, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == graphs


def test_gradients_equal_one_process(tiny):
    models = [
        {"mixer": "running_mean", "feed_forward": ["mlp", "penalised"], "gpt_j_residual": True},
        {"block": ["post_norm", "mixer_only"], "hidden_dropout": 0.1} | EXPERTS,
    ]
    configs = [tiny | PLUGIN | model for model in models]
    layouts = [layout(tensor=2, sequence=True), layout(pipe=2, checkpoint_activations=True)]
    found = first_steps([values | keys for keys in layouts for values in configs])
    for actual, expected in zip(found, first_steps(configs) * 2, strict=True):
        assert_same_step(actual, expected)


@pytest.mark.parametrize(("name", "built"), [("not_a_mixer", "Identity"), ("no_forward", "Mixer")])
def test_a_module_that_is_no_working_mixer_is_refused(name, built):
    message = f"the mixer {name} of block 1 built {built}. .*model.Mixer that defines forward"
    with pytest.raises(UserError, match=message):
        build(mixer=["attention", name])
