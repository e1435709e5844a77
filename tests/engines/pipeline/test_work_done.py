"""Equal numbers do not show which schedule ran. These watch the ranks at work."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from megatron import mpu
from tests.engines.pipeline.helpers import SCHEDULES, SPLIT_BACKWARD, by_schedule
from tests.support.probes import (
    LLAMA,
    _perturb,
    assemble,
    assert_same_step,
    blocks_of,
    first_step,
    layout,
    start,
)

slow = pytest.mark.slow
RECOMPUTE = {"checkpoint_activations": True}
# Stage, kind and micro-batch, on each of two ranks.
ORDERS = {
    "gpipe": ["0F0 0F1 0F2 0F3 0B0 0B1 0B2 0B3", "1F0 1F1 1F2 1F3 1B0 1B1 1B2 1B3"],
    "1f1b": ["0F0 0F1 0B0 0F2 0B1 0F3 0B2 0B3", "1F0 1B0 1F1 1B1 1F2 1B2 1F3 1B3"],
    "interleaved": [
        "0F0 0F1 2F0 2F1 0F2 2B0 0F3 2B1 2F2 0B0 2F3 0B1 2B2 2B3 0B2 0B3",
        "1F0 1F1 3F0 3B0 3F1 3B1 1F2 1B0 1F3 1B1 3F2 3B2 3F3 3B3 1B2 1B3",
    ],
    "zero_bubble": [
        "0F0 0F1 2F0 2F1 2I0 2W0 0F2 2I1 2W1 0F3 0I0 0W0 2F2 0I1 0W1 2F3 2I2 2W2 2I3 2W3 "
        "0I2 0W2 0I3 0W3",
        "1F0 1F1 3F0 3I0 3F1 3I1 3W0 1F2 1I0 3W1 1F3 1I1 1W0 3F2 3I2 1W1 3F3 3I3 3W2 1I2 3W3 "
        "1I3 1W2 1W3",
    ],
    "zbv": [
        "0F0 0F1 0F2 3F0 3I0 3W0 3F1 3I1 3W1 0F3 0I0 0W0 3F2 3I2 3W2 0I1 0W1 3F3 3I3 3W3 "
        "0I2 0W2 0I3 0W3",
        "1F0 2F0 1F1 2F1 2I0 2W0 1F2 1I0 1W0 2F2 2I1 2W1 1F3 1I1 1W1 2F3 2I2 2W2 1I2 2I3 "
        "1I3 1W2 2W3 1W3",
    ],
    "dualpipev": [
        "0F0 0F1 0F2 3F0 3I0 3W0 3F1 0F3 3B1 3F2 0B0 3B2 3F3 0B1 3B3 0I2 0W2 0I3 0W3",
        "1F0 2F0 1F1 2F1 1F2 2B0 2F2 1B0 1F3 2B1 2F3 1B1 2B2 1B2 2I3 1I3 2W3 1W3",
    ],
}


@pytest.fixture
def four_blocks(tiny):
    return tiny | layout(pipe=2, num_layers=4, pipe_partition_method="type:transformer")


def _order(values):
    engine, [batch] = start(values)
    module, events = engine.model.module, []
    defer = mpu.deferred_weight_gradients

    def on_forward(_, args, kwargs, output):
        [stage] = [stage for stage, part in module.chunks.items() if part == kwargs["part"]]
        index = batch.first_samples.index(kwargs["context"].first_sample)
        events.append(f"{stage}F{index}")
        result = getattr(output, "total", output)  # the last stage returns a Loss
        result.register_hook(lambda _: events.append(f"{stage}B{index}"))

    @contextmanager
    def watched():
        with defer() as products:
            yield products
        assert products
        name = events[-1] = events[-1].replace("B", "I")
        products.append(lambda: events.append(name.replace("I", "W")))

    module.register_forward_hook(on_forward, with_kwargs=True)
    with mock.patch.object(mpu, "deferred_weight_gradients", watched):
        engine.accumulate(batch)
    return " ".join(events)


def test_each_schedules_order_of_work(four_blocks):
    assert by_schedule(_order, four_blocks) == ORDERS


def _most_alive(values):
    """Of blocks' activations, and of the tensors that are sent or received."""
    engine, [batch] = start(values)
    kept = {"activations": [], "messages": []}
    most = dict.fromkeys(kept, 0)

    def note(kind, tensor):
        kept[kind].append(StorageWeakRef(tensor.untyped_storage()))
        most[kind] = max(most[kind], sum(not storage.expired() for storage in kept[kind]))

    def watched(transfer):
        return lambda tensor, **kwargs: note("messages", tensor) or transfer(tensor, **kwargs)

    for block in engine.model.module.blocks:
        # The weight product needs this input, so it lives until the W step.
        block.mlp.linear2.register_forward_pre_hook(lambda _, args: note("activations", args[0]))
    with mock.patch.multiple(dist, isend=watched(dist.isend), irecv=watched(dist.irecv)):
        engine.accumulate(batch)
    return most


def test_live_micro_batches_and_messages(four_blocks):
    values = four_blocks | layout(pipe=3, num_layers=6, train_micro_batch_size_per_gpu=1)
    few, many = (by_schedule(_most_alive, values | {"train_batch_size": n}) for n in (12, 24))
    # A rank has two blocks, so one micro-batch in all of its chunks counts 2.
    assert {name: [rank["activations"] for rank in few[name]] for name in few} == {
        "gpipe": [24, 24, 24],
        "1f1b": [6, 4, 2],
        "interleaved": [8, 6, 4],
        "zero_bubble": [6, 6, 6],
        "zbv": [6, 6, 6],
        "dualpipev": [7, 7, 7],
    }
    assert [name for name in SCHEDULES if many[name] != few[name]] == ["gpipe"]


def _products_and_step(values):
    engine, [batch] = start(values)
    _perturb(engine)
    engine.accumulate(batch)  # compiles
    gradients = blocks_of(engine, lambda shard: shard.values.grad)
    result = engine.update()
    step = gradients, float(result.loss), float(result.grad_norm), engine.evaluate([batch])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.accumulate(batch)
    names = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")
    return sum(event.name in names for event in profile.events()), step


@pytest.mark.parametrize(
    ("keys", "schedules"),
    [
        ({}, SPLIT_BACKWARD),
        ({"compile": True}, SPLIT_BACKWARD),
        pytest.param(RECOMPUTE, SPLIT_BACKWARD, marks=slow),
        pytest.param(
            layout(1, 2, 2, sequence=True, compile=True, **RECOMPUTE), ["zbv"], marks=slow
        ),
    ],
    ids=["eager", "compiled", "recomputed", "compiled-tensor-recomputed"],
)
def test_a_split_backward_pass_does_no_more_matrix_products(tiny, four_blocks, keys, schedules):
    expected = first_step(tiny | LLAMA | {"num_layers": 4})
    results = by_schedule(_products_and_step, four_blocks | LLAMA | keys, ["1f1b", *schedules])
    products = {name: sum(count for count, _ in ranks) for name, ranks in results.items()}
    # Four micro-batches use the four blocks' four matrices, and the head's, three times each.
    assert products["1f1b"] >= 4 * (4 * 4 + 1) * 3
    assert set(products.values()) == {products["1f1b"]}
    for ranks in results.values():
        gradients = assemble([step[0] for _, step in ranks])
        assert_same_step((gradients, *ranks[0][1][1:]), expected)
