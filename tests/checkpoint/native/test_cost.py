"""The memory that a save and a load take, by the benchmark's own measure."""

import sys

import pytest

from benchmarks.checkpoint_cost import costs

# What a first save or load imports, and a thread's stack.
ALLOWANCE = 16e6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_rank_holds_more_than_its_share_and_one_tensor(tmp_path):
    save, load, state = costs(tmp_path, ranks=2, layers=2)
    assert 4 * ALLOWANCE < save.share < 0.55 * state
    assert max(save.excess, load.excess) < save.largest_tensor + ALLOWANCE
