"""The schedules on paper, without ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config.pipeline import PipelineConfig
from megatron.engines.pipeline.schedules import order_of_work, timeline
from tests.engines.pipeline.helpers import SCHEDULES


def stages_of(schedule, ranks, chunks=None):
    keys = {"pipeline_schedule": schedule, "pipe_parallel_size": ranks, "pipeline_chunks": chunks}
    return PipelineConfig(**keys).stages


@given(st.sampled_from(SCHEDULES), st.integers(2, 7), st.integers(1, 4), st.integers(1, 30))
def test_any_count_of_micro_batches_is_done_once_and_in_order(schedule, ranks, chunks, count):
    stages = stages_of(schedule, ranks, chunks)
    orders = order_of_work(stages, count)
    for rank, order in enumerate(orders):
        assert sorted({work.stage for work in order}) == stages.of_rank(rank)
    passes = {index: [] for index in range(count)}
    for slot in timeline(stages, orders):
        passes[slot.work.micro_batch].append(slot.work)
    path = list(range(stages.count))
    for works in passes.values():
        assert [work.stage for work in works if work.kind != "W"] == path + path[::-1]
        for stage in path:
            kinds = "".join(work.kind for work in works if work.stage == stage)
            assert kinds == "FB" or (kinds == "FIW" and stages.splits_backward)
    for stage in path:  # the last micro-batch's backward pass is the one that starts ZeRO's sums
        own = [work for work in orders[stages.rank_of(stage)] if work.stage == stage]
        for kinds in ("F", "BI"):
            assert [work.micro_batch for work in own if work.kind in kinds] == list(range(count))


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize(
    ("schedule", "chunks", "idle"),
    [
        ("gpipe", 1, 3),
        ("1f1b", 1, 3),
        ("interleaved", 2, 3),
        ("interleaved", 4, 3),
        ("zero_bubble", 1, 1),
        ("zero_bubble", 2, 1),
        ("zbv", 2, 1),
        ("dualpipev", 2, 1),
    ],
)
def test_the_bubble(schedule, chunks, idle, ranks):
    """A chunk's F, I and W each take one unit, and each further rank adds `idle` of them."""
    stages, count = stages_of(schedule, ranks, chunks), 3 * ranks
    length = timeline(stages, order_of_work(stages, count))[-1].end
    assert length == 3 * chunks * count + idle * (ranks - 1)


def test_an_order_that_cannot_run_is_noticed():
    stages = stages_of("1f1b", 2)
    first, last = order_of_work(stages, 2)
    with pytest.raises(AssertionError, match="would deadlock"):
        timeline(stages, [first[::-1], last])
