"""`engine: deepspeed`, on real DeepSpeed."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.config import Config, ModelConfig
from megatron.engines.zero.deepspeed import _as_shards
from megatron.errors import UserError
from megatron.model import count_parameters
from megatron.model.init import initial_values
from megatron.mpu import ALONE, ParamSpec, Piece, Shard
from tests.support.harness import column, run_ranks, train
from tests.support.probes import (
    GPT2,
    LLAMA,
    PYTHIA,
    assert_same_step,
    first_step,
    first_steps,
    layout,
    start,
)

ON_HOST = {"device": "cpu"}
BLOCKS = [
    {"stage": 1},
    {"stage": 2, "overlap_comm": True, "contiguous_gradients": True},
    {"stage": 3},
    {"stage": 1, "cpu_offload": True},
    {"stage": 2, "offload_optimizer": ON_HOST},
    {"stage": 3, "offload_optimizer": ON_HOST, "offload_param": ON_HOST},
]
slow = pytest.mark.slow


def on_deepspeed(block, data=2):
    small = {"reduce_bucket_size": 4000, "stage3_param_persistence_threshold": 100}
    return layout(data=data) | {"engine": "deepspeed", "zero_optimization": block | small}


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        (LLAMA, 1e-5),
        (PYTHIA | {"precision": "bf16"}, 5e-2),
        pytest.param(GPT2 | {"pos_emb": "rpe", "checkpoint_activations": True}, 1e-5, marks=slow),
        pytest.param(PYTHIA | {"train_micro_batch_size_per_gpu": 4}, 1e-5, marks=slow),
        pytest.param(LLAMA | {"moe_num_experts": 4, "moe_router_type": "topk"}, 1e-5, marks=slow),
        pytest.param(LLAMA | {"compile": True}, 1e-5, marks=slow),
    ],
)
def test_gradients_equal_one_process_at_every_stage(tiny, keys, tolerance):
    expected = first_step(tiny | keys | {"precision": "fp32", "compile": False})
    for actual in first_steps([tiny | keys | on_deepspeed(block) for block in BLOCKS]):
        assert_same_step(actual, expected, tolerance)


@pytest.mark.parametrize(
    "blocks", [(BLOCKS[0], BLOCKS[5]), pytest.param((BLOCKS[2], BLOCKS[4]), marks=slow)]
)
def test_a_run_moves_between_the_engines_both_ways(tiny, tmp_path, blocks):
    values = tiny | LLAMA | {"train_iters": 12, "weight_decay": 0.1}
    expected = train(values | {"log_dir": str(tmp_path / "whole")})
    values |= {"save": str(tmp_path / "save"), "exit_interval": 4}
    for keys in (on_deepspeed(blocks[0]), layout(tensor=2), on_deepspeed(blocks[1])):
        metrics = train(values | keys, 2)
    for key in ("loss", "grad_norm", "valid_loss"):
        assert column(metrics, key) == pytest.approx(column(expected, key), abs=1e-4)


@given(st.sampled_from([(12, 5), (12, 2, 3), (12,)]), st.data())
def test_any_flat_range_of_stacked_experts_gets_its_initial_values(shape, data):
    pieces = tuple(Piece(range(start, start + 4)) for start in (0, 4, 8))
    spec = ParamSpec(shape, "input", pieces, matrices=3)
    config = ModelConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1, max_position_embeddings=8
    )
    draw = partial(initial_values, config, 0, "w1", spec)
    expected = (
        Shard("w1", spec, torch.empty(shape), 0, ALONE).fill(torch.empty(shape), draw).flatten()
    )
    first = data.draw(st.integers(0, len(expected) - 1))
    flat = torch.full((data.draw(st.integers(1, len(expected) - first)),), torch.nan)
    for _, shard in _as_shards("w1", spec, first, flat):
        shard.fill(shard.values, draw)
    assert torch.equal(flat, expected[first : first + len(flat)])


def _held(configs):
    answers = []
    for values in configs:
        engine, batches = start(values, steps=2)
        for batch in batches:
            engine.accumulate(batch)
            engine.update()
        masters = sum(shard.values.numel() for shard in engine.model.shards)
        weights = sum(weight.numel() for weight in engine.model.module.parameters())
        answers.append((type(engine.model.zero._engine.optimizer).__name__, masters, weights))
    return answers


@slow
def test_deepspeed_itself_splits_the_model(tiny):
    count = count_parameters(Config.from_values(tiny), 301)
    for answers in run_ranks(
        3, _held, [tiny | {"train_batch_size": 6} | on_deepspeed(block, 3) for block in BLOCKS[1:3]]
    ):
        names, masters, weights = zip(*answers, strict=True)
        assert names == ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")
        assert masters == pytest.approx([count / 3] * 2, rel=0.02)
        assert weights[0] == count and weights[1] < count / 20


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.data())
def test_shards_cover_any_run_of_a_flattened_tensor(shape, data):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    first = data.draw(st.integers(0, whole.numel()))
    flat = whole.flatten()[first : data.draw(st.integers(first, whole.numel()))]
    spec = ParamSpec.replicated(tuple(shape), "input", ALONE)
    shards = [shard for _, shard in _as_shards("weight", spec, first, flat)]
    seen = [whole[region.box] for shard in shards for region in shard.regions]
    assert [part.tolist() for part in seen] == [shard.values.tolist() for shard in shards]
    assert sum(part.numel() for part in seen) == len(flat)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_parallel_size": 2}, "model_parallel_size"),
        ({"zero_optimization": {"stage": 0}}, "stage 0"),
        ({"precision": "fp16"}, "fp16"),
        ({"optimizer": {"type": "Muon", "params": {"lr": 0.01}}}, "muon"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tiny, keys, named):
    with pytest.raises(UserError, match=f"engine: deepspeed does not work with .*{named}"):
        Config.from_values(tiny | on_deepspeed(BLOCKS[0]) | keys)


@slow
def test_an_entry_that_deepspeed_does_not_know_is_named(tiny):
    with pytest.raises(UserError, match="DeepSpeed refuses buckets"):
        first_step(tiny | on_deepspeed({"stage": 1, "buckets": 3}, data=1))
