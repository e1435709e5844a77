from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.data import blend
from megatron.data.blend import Blend
from megatron.data.cache import ArrayCache
from tests.data import reference

# Small blocks, so that a short sequence has many seams and blocks.
small_blocks = patch.multiple(blend, LANES=8, LANE_LENGTH=16, WARMUP=2)


def locate(weights, folder, positions):
    sources, numbers = Blend(weights, ArrayCache(folder)).locate(np.array(positions))
    return list(zip(sources.tolist(), numbers.tolist(), strict=True))


def test_a_worked_example_from_gpt_neox(tmp_path):
    sources = [source for source, _ in locate([0.5, 0.3, 0.2], tmp_path, range(10))]
    assert sources == [0, 1, 2, 0, 1, 0, 2, 0, 1, 0]


@settings(max_examples=50)
@given(st.lists(st.integers(0, 5) | st.floats(1e-4, 100), min_size=2, max_size=12).filter(any))
def test_lanes_equal_the_sequential_rule(tmp_path_factory, raw):
    weights = [weight / sum(raw) for weight in raw]
    expected, folder = reference.blend(weights, 1300), tmp_path_factory.mktemp("blend")
    with small_blocks:
        assert locate(weights, folder, range(1300)) == expected
        assert locate(weights, folder, range(1200, 1300)) == expected[1200:]
        for stop in (0, 1, 128, 700):
            counts = np.bincount([source for source, _ in expected[:stop]], minlength=len(raw))
            assert Blend(weights, ArrayCache(folder)).counts_before(stop).tolist() == list(counts)


def test_full_size_lanes_with_rare_sources(tmp_path):
    raw = np.random.default_rng(0).lognormal(0, 3, 12)
    weights = (raw / raw.sum()).tolist()
    assert locate(weights, tmp_path, range(60_000)) == reference.blend(weights, 60_000)


def test_a_resume_starts_from_its_own_block(tmp_path):
    weights = [0.6, 0.3, 0.1]
    with small_blocks:
        expected = locate(weights, tmp_path, [128 * 21])
        with patch.object(Blend, "_run_block", autospec=True, side_effect=Blend._run_block) as run:
            assert locate(weights, tmp_path, [128 * 21]) == expected
    assert [call.args[1] for call in run.call_args_list] == [21]
