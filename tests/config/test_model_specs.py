"""Choosing layers by name, the fingerprint, and stated costs."""

from typing import Annotated

import pytest
import torch

from megatron.config import Config, ModelConfig
from megatron.config.model import (
    NOT_IN_FINGERPRINT,
    BlockSpec,
    Cost,
    FeedForwardSpec,
    MixerSpec,
    Workload,
)
from megatron.config.registry import ALL_FEATURES
from megatron.errors import UserError
from megatron.model import flops_per_token, parameter_shapes
from megatron.model.partition import stage_blocks

SIZES = {
    "num_layers": 4,
    "hidden_size": 24,
    "num_attention_heads": 3,
    "max_position_embeddings": 64,
}
EXPERTS = {"moe_num_experts": 4, "moe_top_k": 2, "moe_expert_width": 16}


class Stated:
    supports = ALL_FEATURES

    def cost(self, model, workload):
        return Cost(self.flops)

    def build(self, args):
        raise AssertionError("a config builds nothing")


class Pool(Stated, MixerSpec):
    flops: int = 100
    widths: list[int] = [2]
    chunk: Annotated[int, NOT_IN_FINGERPRINT] = 8


class Table(Stated, FeedForwardSpec):
    flops: int = 10


class MixerOnly(BlockSpec):
    supports = ALL_FEATURES
    build = Stated.build

    @property
    def branches(self):
        return (self.mixer,)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for name, spec in {"pool": Pool, "table": Table, "mixer_only": MixerOnly}.items():
        monkeypatch.setitem(spec.registry, name, spec)


def config_of(**keys):
    return Config.from_values(SIZES | keys)


def differences(one, other):
    one, other = (config_of(**keys).model.fingerprint() for keys in (one, other))
    return {key for key in one | other if one.get(key) != other.get(key)}


def test_lists_repeat_over_the_layers():
    model = config_of(
        mixer=[{"type": "pool", "widths": [3]}, "attention", "Pool"],
        feed_forward=["table", "moe"],
        moe_dense_layers=[3],
        **EXPERTS,
    ).model
    assert [(block.mixer.type, block.feed_forward.type) for block in model.block_specs] == [
        ("pool", "table"),
        ("attention", "moe"),
        ("pool", "table"),
        ("pool", "mlp"),
    ]
    assert [model.block_spec(index).mixer.widths for index in (0, 2, 3)] == [[3], [2], [3]]
    assert len(set(model.block_specs)) == 4
    assert model.dense_layers == [0, 2, 3]


def test_a_branch_that_a_block_leaves_out_sets_no_limits():
    model = config_of(block="mixer_only", **EXPERTS).model
    assert [spec.type for spec in model.components()] == ["mixer_only", "attention"]
    assert model.supports("xla")
    assert not model.is_moe
    assert not config_of(**EXPERTS).model.supports("xla")


def test_heads_limit_the_layout_only_where_attention_is_used():
    assert not config_of(mixer="pool", model_parallel_size=2).model.has_attention
    with pytest.raises(UserError, match=r"must divide num_attention_heads \(3\)"):
        config_of(mixer=["pool", "attention"], model_parallel_size=2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mixer": "poll"}, "unknown mixer poll. Choose from attention, .*pool"),
        ({"mixer": {"type": "pool", "width": 2}}, "unknown key mixer.width"),
        ({"mixer": []}, "mixer.*at least 1 item"),
        ({"mixer": ["pool"] * 5}, "mixer lists 5 layers, but num_layers is 4"),
        ({"feed_forward": "moe"}, "feed_forward: moe needs moe_num_experts above 1"),
        ({"feed_forward": "table"} | EXPERTS, "feed_forward names no layer with experts"),
        ({"block": {"type": "pre_norm", "mixer": "pool"}}, "move them out of block"),
        ({"mixer": {"type": "pool", "flops": -1}}, "the cost of the mixer pool must be a Cost"),
    ],
    ids=str,
)
def test_a_wrong_choice_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        config_of(**keys)


def test_a_new_key_is_in_the_fingerprint_unless_it_is_marked():
    class Extended(ModelConfig):
        soft_cap: float = 0
        noise: Annotated[float, NOT_IN_FINGERPRINT] = 0

    plain = Extended(**SIZES).fingerprint()
    assert Extended(**SIZES, soft_cap=30).fingerprint() == plain | {"soft_cap": 30} != plain
    assert Extended(**SIZES, noise=1).fingerprint() == plain


@pytest.mark.parametrize(
    ("one", "other", "keys"),
    [
        ({}, {"mixer": "pool"}, {"mixer"}),
        ({"mixer": "pool"}, {"mixer": {"type": "pool", "widths": [3]}}, {"mixer"}),
        ({"mixer": ["pool", "attention"]}, {"mixer": ["attention", "pool"]}, {"mixer"}),
        ({}, {"feed_forward": ["mlp", "table"]}, {"feed_forward"}),
        ({}, {"block": "mixer_only"}, {"block"}),
        (
            EXPERTS | {"feed_forward": ["moe", "mlp"]},
            EXPERTS | {"moe_dense_layers": [0, 2]},
            {"moe_dense_layers"},
        ),
        # Two spellings of one model:
        (
            {"mixer": "pool"},
            {"mixer": [{"type": "pool", "widths": [2], "chunk": 4}, "pool"]},
            set(),
        ),
        ({}, {"mixer": "attention", "feed_forward": ["mlp", "mlp"], "block": "pre_norm"}, set()),
        (EXPERTS | {"feed_forward": ["moe", "mlp"]}, EXPERTS | {"moe_expert_interval": 2}, set()),
        (
            {"activation": "swish", "expansion_factor": 2},
            {"activation": "silu", "mlp_width": 48},
            set(),
        ),
        ({}, {"num_kv_heads": 3, "head_dim": 8, "norm": "te_layernorm"}, set()),
        ({}, {"rotary_pct": 0.5, "rms_norm_epsilon": 1, "moe_top_k": 2, "gpt_j_tied": True}, set()),
        ({}, {"hidden_dropout": 0.1, "init_method": "small_init"}, set()),
    ],
)
def test_fingerprints_differ_by_the_keys_that_change_the_function(one, other, keys):
    assert differences(one, other) == keys


def test_the_stored_config_gives_the_same_layers():
    config = config_of(mixer=[{"type": "pool", "widths": [3]}, "attention"], block="mixer_only")
    assert Config.from_values(config.resolved()).model.block_specs == config.model.block_specs


@pytest.mark.parametrize(
    "keys", [{}, {"activation": "swiglu", "num_kv_heads": 1, "head_dim": 4}, EXPERTS], ids=str
)
def test_a_built_in_block_states_the_size_of_its_matrices(keys):
    config = config_of(**keys)
    shapes = parameter_shapes(config, 128)
    matrices = [shape for name, shape in shapes.items() if "block0" in name and len(shape) == 2]
    assert config.model.block_weights(0) == sum(rows * columns for rows, columns in matrices)


@pytest.mark.parametrize("window", [None, 100, 512, 5000])
def test_attention_costs_the_keys_that_queries_see(window):
    length = 1024
    distance = torch.arange(length)[:, None] - torch.arange(length)
    seen = ((distance >= 0) & (distance <= (window or length))).sum().item() / length
    config = config_of(sliding_window_width=window, max_position_embeddings=length)
    cost = config.model.block_spec(0).cost(config.model, Workload(length))
    assert cost.weightless_flops == pytest.approx(2 * 2 * 24 * seen, rel=0.011)
    assert flops_per_token(config, 0, length) == round(3 * 4 * cost.flops)


def test_mfu_and_the_partition_read_a_stated_cost():
    heavy, light = ({"type": "pool", "flops": flops} for flops in (3000, 1000))
    keys = {"mixer": [heavy, light, light, light], "feed_forward": "table"}
    config = config_of(**keys, pipe_parallel_size=2)
    assert flops_per_token(config, 2, 64) == 3 * (6000 + 4 * 10 + 2 * 2 * 24)
    assert stage_blocks(config, 2) == (range(1), range(1, 4))
