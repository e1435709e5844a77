"""Norm placements, one-branch layers and the 1+w gain. `test_variants.py` has their formulas."""

import pytest
import torch

from megatron.config import Config
from megatron.errors import UserError
from megatron.model import Norm, count_parameters
from megatron.model.size import parameter_shardings
from megatron.mpu import ALONE
from tests.support.checkpoints import assert_bit_equal, named, stored
from tests.support.harness import train
from tests.support.probes import LLAMA, assert_same_step, first_steps, layout

SIZES = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 16}
BLOCKS = {
    "block": ["sandwich_norm", "reordered_norm", "pre_norm"],
    "zero_centered_norm_gain": True,
    "use_qk_head_norm": True,
    "residual_multiplier": 0.4,
}
ONE_BRANCH = {"layer_pattern": ["attention", "moe", "mlp"], "moe_num_experts": 4, "moe_top_k": 2}
ONE_BRANCH |= {"moe_router_type": "topk", "moe_expert_width": 16, "hidden_dropout": 0.1}
MODELS = [BLOCKS | {"gpt_j_residual": True}, LLAMA | BLOCKS | ONE_BRANCH]


def test_every_axis_gives_one_processs_gradients(tiny):
    layouts = [
        layout(tensor=2, sequence=True, checkpoint_activations=True),
        layout(tensor=2),
        layout(pipe=2, pipeline_schedule="zero_bubble"),
        layout(2, zero=3),
        layout(2, context_parallel_size=2),
    ]
    expected = first_steps([tiny | keys for keys in MODELS])
    actual = first_steps([tiny | keys | split for keys in MODELS for split in layouts])
    for index, step in enumerate(actual):
        assert_same_step(step, expected[index // len(layouts)])


def test_a_pattern_resumes_exactly_under_its_other_spelling(tiny, tmp_path):
    values = tiny | MODELS[1] | {"train_iters": 4}
    unbroken, broken = named(values, tmp_path, "unbroken"), named(values, tmp_path, "broken")
    train(unbroken)
    train(broken | {"exit_interval": 2})
    lists = {"mixer": ["attention", "none", "none"], "feed_forward": ["none", "moe", "mlp"]}
    train(broken | lists | {"layer_pattern": None})
    assert_bit_equal(stored(broken["save"]), stored(unbroken["save"]))


def test_a_layer_of_one_branch_has_only_that_branchs_weights():
    pattern = {"layer_pattern": [{"type": "Attention", "window": 3}, "mlp"], "num_layers": 8}
    config = Config.from_values(SIZES | pattern)
    assert count_parameters(config, 64) == count_parameters(Config.from_values(SIZES), 64)
    assert Config.from_values(config.resolved()).model == config.model


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mixer": "none", "feed_forward": ["mlp", "none"]}, "both none"),
        ({"layer_pattern": ["attention", "mpl"]}, "mpl is not one of attention"),
        ({"layer_pattern": "mlp", "mixer": "attention"}, "cannot be combined with mixer"),
        ({"layer_pattern": ["mlp"] * 5}, "lists 5 layers"),
        ({"layer_pattern": ["attention", "mlp"], "moe_num_experts": 2}, "no layer with experts"),
    ],
)
def test_bad_layers_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        Config.from_values(SIZES | keys)


@pytest.mark.parametrize("kind", ["rmsnorm", "layernorm"])
def test_a_small_weight_of_the_zero_centered_gain_counts_in_bf16(kind):
    config = Config.from_values(SIZES | BLOCKS | {"norm": kind})
    norms = [spec for spec in parameter_shardings(config, 64).values() if spec.role == "norm"]
    assert all(spec.init == "zeros" and not spec.has_decay for spec in norms)
    x = torch.randn(512, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    norm, sizes = Norm(config.model, 32, ALONE).bfloat16().requires_grad_(False), []
    for weight in (0, 0.002):  # In bf16, 1.002 is 1.
        torch._foreach_zero_(list(norm.parameters()))
        norm.weight.fill_(weight)
        sizes.append(norm(x).double().abs().mean())
    assert norm(x).dtype == torch.bfloat16
    assert sizes[1] / sizes[0] == pytest.approx(1.002, abs=2e-4)
