from itertools import combinations_with_replacement, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config import Config
from megatron.config.pipeline import Stages
from megatron.errors import UserError
from megatron.model.partition import LayerCosts, balance, stage_blocks

# Llama 3's 8B shape. Its head costs 2.1 blocks, and has the weights of 2.4.
LLAMA_8B = {
    "num_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_kv_heads": 8,
    "max_position_embeddings": 8192,
    "activation": "swiglu",
    "mlp_width": 14336,
    "no_weight_tying": True,
    "pipe_parallel_size": 4,
}


def counts(vocab_size=128256, **keys):
    return [len(blocks) for blocks in stage_blocks(Config.from_values(LLAMA_8B | keys), vocab_size)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [8, 9, 9, 6]),
        ({"checkpoint_activations": True}, [8, 8, 9, 7]),
        ({"pipe_partition_method": "Parameters"}, [7, 9, 9, 7]),
        ({"pipe_partition_method": "uniform"}, [7, 9, 9, 7]),
        ({"pipe_partition_method": "type:transformer|mlp"}, [8, 8, 8, 8]),
        ({"pipe_partition_method": "type:Transformer|embedding"}, [7, 8, 9, 8]),
        ({"pipe_partition_method": "type:transformer", "num_layers": 7}, [2, 2, 2, 1]),
        ({"pipeline_schedule": "interleaved"}, [4, 4, 4, 4, 4, 5, 5, 2]),
        ({"pipeline_schedule": "zbv"}, [4, 4, 4, 4, 5, 5, 4, 2]),
        ({"num_layers": 6}, [2, 2, 2, 0]),
        ({"num_layers": 6, "pos_emb": "rpe"}, [1, 2, 2, 1]),
        ({"num_layers": 6, "pipeline_schedule": "dualpipev"}, [0, 1, 1, 1, 1, 1, 1, 0]),
    ],
)
def test_blocks_of_each_stage(keys, expected):
    assert counts(**keys) == expected


def busiest(cuts, costs, stages):
    loads = [0] * stages.ranks
    loads[0] += costs.embedding
    loads[stages.rank_of(stages.count - 1)] += costs.head
    for stage, blocks in enumerate(cuts):
        loads[stages.rank_of(stage)] += sum(costs.blocks[index] for index in blocks)
    return max(loads)


def best_by_brute_force(costs, stages):
    layers = len(costs.blocks)
    options = (
        [range(*ends) for ends in pairwise([0, *inner, layers])]
        for inner in combinations_with_replacement(range(layers + 1), stages.count - 1)
    )
    return min(busiest(cuts, costs, stages) for cuts in options if all(cuts[1:-1]))


@given(
    st.sampled_from(
        [
            Stages("1f1b", 2),
            Stages("1f1b", 4),
            Stages("interleaved", 2, 2),
            Stages("interleaved", 2, 3),
            Stages("zbv", 3, 2),
        ]
    ),
    st.lists(st.sampled_from([3, 10, 25]), min_size=4, max_size=9),
    st.integers(0, 40),
    st.integers(0, 60),
)
def test_the_busiest_rank_against_brute_force(stages, blocks, embedding, head):
    """Only unequal blocks in several chunks may be cut worse than the best, by under a block."""
    unequal_slack = (max(blocks) - 1) * (stages.chunks > 1)
    for sizes, slack in ([blocks[0]] * len(blocks), 0), (blocks, unequal_slack):
        costs = LayerCosts(embedding, tuple(sizes), head)
        cuts = balance(costs, stages)
        assert [index for run in cuts for index in run] == list(range(len(blocks)))
        assert len(cuts) == stages.count and all(cuts[1:-1])
        assert busiest(cuts, costs, stages) <= best_by_brute_force(costs, stages) + slack


def test_experts_count_as_they_are_used_or_as_they_are_stored():
    keys = {"moe_num_experts": 16, "moe_gated_experts": True, "moe_dense_layers": list(range(16))}
    assert counts(**keys) == counts()
    first, *middle, last = counts(pipe_partition_method="parameters", **keys)
    assert (first, sorted(middle), last) == (19, [4, 5], 4)


def test_cheap_early_blocks_go_to_one_stage():
    costs = LayerCosts(0, (1,) * 6 + (3,) * 6, 0)
    assert [len(blocks) for blocks in balance(costs, Stages("1f1b", 4))] == [6, 2, 2, 2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pipe_partition_method": "profile"}, "pipe_partition_method .* use cost, parameters"),
        ({"pipe_partition_method": "type:mamba"}, "pipe_partition_method .* matches none of"),
        ({"pipe_partition_method": "type:(a"}, "pipe_partition_method .* not a valid regular"),
        ({"pipeline_chunks": 2}, "1f1b needs pipeline_chunks: 1"),
        ({"pipeline_schedule": "zbv", "pipeline_chunks": 4}, "zbv needs pipeline_chunks: 2"),
        ({"pipeline_schedule": "interleaved", "pipeline_chunks": 9}, "36 stages.* allows 34"),
        ({"pipeline_schedule": "zbv", "num_layers": 7, "pos_emb": "rpe"}, "8 stages.* allows 7"),
        *(
            (
                {"pipeline_schedule": schedule, "zero_optimization": {"stage": stage}},
                f"pipeline_schedule {schedule} .* zero_optimization",
            )
            for schedule in ("zero_bubble", "zbv", "dualpipev")
            for stage in (2, 3)
        ),
    ],
)
def test_refusals_name_their_keys(keys, message):
    with pytest.raises(UserError, match=message):
        counts(**keys)


def test_one_rank_has_one_stage_whatever_the_schedule():
    keys = {"pipeline_schedule": "zbv", "pipeline_chunks": 4, "zero_optimization": {"stage": 3}}
    assert counts(pipe_parallel_size=1, **keys) == [32]
