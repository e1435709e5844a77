"""One run, any layout: from the seed alone, every layout gives one process's numbers."""

import pytest

from tests.support.harness import column, train
from tests.support.probes import GPT2, LLAMA, PYTHIA, assert_same_step, first_step, layout

FAMILIES = {"gpt2": GPT2, "pythia": PYTHIA, "llama": LLAMA}
RECOMPUTE = {"checkpoint_activations": True}
LAYOUTS = {
    "micro8": layout(train_micro_batch_size_per_gpu=8),
    "data2-zero0": layout(data=2),
    "data2-zero1": layout(data=2, zero=1),
    "data2-zero2": layout(data=2, zero=2),
    "data4-zero3": layout(data=4, zero=3, train_micro_batch_size_per_gpu=1),
    "tensor2": layout(tensor=2),
    "tensor4-sequence": layout(tensor=4, sequence=True),
    "pipe2": layout(pipe=2),
    "pipe3-few-micro-batches": layout(pipe=3, train_micro_batch_size_per_gpu=4),
    "recompute": layout(tensor=2, partition_activations=True, **RECOMPUTE),
    "3d-zero0": layout(2, 2, 2, zero=0),
    "3d-zero1": layout(2, 2, 2, zero=1, sequence=True),
    "3d-zero2": layout(2, 2, 2, zero=2, sequence=True, pipeline_schedule="gpipe"),
    "3d-zero3": layout(2, 2, 2, zero=3, sequence=True, checkpoint_num_layers=2, **RECOMPUTE),
}


def cases(quick):
    """Every family on every layout. The quick run takes the pairs that `quick` picks."""
    return [
        pytest.param(family, name, marks=[] if quick(row, place, name) else pytest.mark.slow)
        for row, family in enumerate(FAMILIES)
        for place, name in enumerate(LAYOUTS)
    ]


@pytest.fixture(scope="module")
def one_process():
    """Reference results, computed once for each family."""
    results = {}

    def result(measure, family, values):
        if (measure, family) not in results:
            results[measure, family] = measure(values | FAMILIES[family])
        return results[measure, family]

    return result


@pytest.mark.parametrize(
    ("family", "name"), cases(lambda row, place, name: place % 3 == row or name == "3d-zero1")
)
def test_gradients_equal_one_process(family, name, tiny, one_process):
    values = tiny | {"hidden_dropout": 0.1 * (family == "gpt2"), "eod_mask_loss": True}
    actual = first_step(values | FAMILIES[family] | LAYOUTS[name])
    assert_same_step(actual, one_process(first_step, family, values))


def curves(values):
    metrics = train(values | {"train_iters": 20}, values.get("num_gpus"))
    return column(metrics, "loss"), column(metrics, "valid_loss") + column(metrics, "test_loss")


@pytest.mark.parametrize(
    ("family", "name"),
    cases(lambda row, _, name: (row, name) in [(0, "data2-zero2"), (1, "pipe2"), (2, "3d-zero1")]),
)
def test_twenty_losses_equal_one_process(family, name, tiny, one_process):
    expected = one_process(curves, family, tiny)
    actual = curves(tiny | FAMILIES[family] | LAYOUTS[name])
    assert len(actual[0]) == 20
    assert actual[0][-1] < actual[0][0] - 0.5
    assert actual[0] == pytest.approx(expected[0], abs=1e-4)
    assert actual[1] == pytest.approx(expected[1], abs=1e-4)


def test_two_key_value_heads_on_four_tensor_ranks(tiny):
    values = tiny | LLAMA | {"num_kv_heads": 2, "use_bias_in_qkv": True}
    assert_same_step(first_step(values | layout(2, 4, zero=2)), first_step(values))
