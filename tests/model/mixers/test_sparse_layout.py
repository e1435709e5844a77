import json

import numpy as np
import pytest

from megatron.config import ModelConfig
from megatron.config.model.attention_types import SparsityConfig
from megatron.errors import UserError
from megatron.model.mixers.attention.core import AttentionCore
from megatron.model.mixers.attention.sparse_layout import SparsePattern

SLIDING = "1 11 111 1011 10011 100011 1000011 10000011 100000011 1000000011"
BIGBIRD_OF_NEOX = "1 11 111 1011 10011 100111 1001011 10001011 100000011 1000010011"


def pattern(kind, *, blocks=10, longest=None, seed=0, layer=0, heads=range(2), **settings):
    config = SparsityConfig(block=1, **settings)
    return SparsePattern(kind, config, blocks, longest or blocks, seed, layer, heads)


def words(layout):
    return " ".join("".join(map(str, row[: at + 1] * 1)) for at, row in enumerate(layout))


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("local", {}, "1 11 111 0111 00111 000111 0000111 00000111 000000111 0000000111"),
        ("sparse_fixed", {}, "1 11 111 1111 00011 000111 0001111 00011111 000100011 0001000111"),
        (
            "sparse_fixed",
            {"different_layout_per_head": True, "num_different_global_patterns": 2},
            "1 11 111 1111 00101 001011 0010111 00101111 001000101 0010001011",
        ),
        ("sparse_variable", {}, "1 11 111 1111 10001 100011 1000111 10001111 100000001 1000000011"),
        (
            "sparse_variable",
            {
                "local_window_blocks": [2, 3],
                "global_block_indices": [1],
                "global_block_end_indices": [3],
            },
            "1 11 011 0111 01111 011001 0110011 01100111 011000001 0110000011",
        ),
        ("bigbird", {"num_random_blocks": 0}, SLIDING),
        ("bslongformer", {}, SLIDING),
        (
            "bslongformer",
            {"global_block_indices": [4]},
            "1 11 011 0011 11111 000011 0000111 00001011 000010011 0000100011",
        ),
    ],
)
def test_layouts_are_gpt_neoxs(kind, settings, expected):
    layout = pattern(kind, **settings).layout()
    assert words(layout[-1]) == expected
    assert not np.triu(layout, 1).any()


def test_a_short_last_window_takes_global_blocks_from_the_one_before():
    settings = {"num_local_blocks": 6, "num_global_blocks": 3, "num_different_global_patterns": 2}
    layout = pattern("sparse_fixed", blocks=7, different_layout_per_head=True, **settings).layout()
    assert words(layout[1]).split()[-1] == "1110111"


def test_bigbird_draws_distinct_blocks_from_the_past():
    bare = {"num_sliding_window_blocks": 1, "num_global_blocks": 0}
    layout = pattern("bigbird", blocks=200, num_random_blocks=3, **bare).layout()[0]
    counts = layout.sum(1)
    assert counts[:3].tolist() == [1, 2, 3]
    assert set(counts[3:]) == {3, 4}  # The row's own block may be among the three.
    rows, columns = np.nonzero(np.tril(layout, -1))
    assert np.mean(columns / rows) == pytest.approx(0.5, abs=0.05)


def test_sparse_variable_wastes_the_draws_that_land_in_the_future():
    bare = {"local_window_blocks": [1], "global_block_indices": []}
    layout = pattern("sparse_variable", blocks=200, num_random_blocks=2, **bare).layout()
    assert np.tril(layout, -1).sum() == pytest.approx(200, abs=30)


def test_random_blocks_follow_the_seed_the_layer_and_the_global_head():
    def layout(**changes):
        return pattern("bigbird", blocks=40, different_layout_per_head=True, **changes).layout()

    assert np.array_equal(layout(heads=range(4))[2:], layout(heads=range(2, 4)))
    for other in (layout(seed=1), layout(layer=1), layout(heads=range(2, 4))):
        assert not np.array_equal(layout(), other)
    shared = [pattern("bigbird", heads=heads).layout() for heads in (range(2), range(2, 4))]
    assert np.array_equal(*shared)


@pytest.mark.parametrize("kind", ["sparse_fixed", "sparse_variable", "bigbird"])
def test_a_longer_context_keeps_the_trained_corner(kind):
    trained, longer = (pattern(kind, longest=n, num_random_blocks=2).layout() for n in (10, 25))
    assert np.array_equal(longer[:, :10, :10], trained)


@pytest.mark.parametrize("rows", [[BIGBIRD_OF_NEOX] * 2, [BIGBIRD_OF_NEOX, SLIDING]])
def test_a_stored_layout_is_reproduced_through_json(rows):
    stored = np.array([[[c == "1" for c in w.ljust(10)] for w in head.split()] for head in rows])
    entry = json.loads(json.dumps(pattern("bigbird").random_blocks_in(stored)))
    assert entry[0] == [[], [], [], [], [], [3], [3], [4], [], [5]]
    assert len(entry) == len(set(rows))
    for head, expected in enumerate(rows):
        again = pattern("bigbird", layer=1, heads=range(head, head + 1), random_blocks=[[], entry])
        assert words(again.layout()[0]) == expected


@pytest.mark.parametrize(
    ("random_blocks", "message"),
    [([[], []], "each of the 1 layers"), ([[[[1]]]], "after its own"), ([[[[0]]] * 3], "3 heads")],
)
def test_malformed_random_blocks_are_refused(random_blocks, message):
    with pytest.raises((ValueError, UserError), match=message):
        config = ModelConfig(
            num_layers=1,
            hidden_size=8,
            num_attention_heads=2,
            max_position_embeddings=32,
            attention_config=["bigbird"],
            sparsity_config={"random_blocks": random_blocks},
        )
        AttentionCore(config, 0, 0, range(2))
