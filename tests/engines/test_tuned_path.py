"""Compiled blocks and half precision."""

import pytest
import torch

from megatron import mpu
from tests.support.harness import column, run_ranks, train
from tests.support.probes import GPT2, LLAMA, PYTHIA, assert_same_step, first_step, layout, start

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "keys",
    [
        LLAMA | layout(2, 2, zero=3, sequence=True, checkpoint_activations=True, **DROPOUT),
        pytest.param(GPT2 | DROPOUT | layout(), marks=slow),
        pytest.param(PYTHIA | layout(2, 2, 2, zero=1), marks=slow),
    ],
)
def test_compiled_equals_eager(tiny, keys):
    assert_same_step(first_step(tiny | keys | {"compile": True}), first_step(tiny | keys))


def _compiled_collectives():
    axis = mpu.initialize_model_parallel(2).tensor
    for sequence in (False, True):
        parallel = mpu.TensorParallel(axis, sequence)

        def region(x, parallel=parallel):
            return parallel.leave(parallel.enter(2 * x).sin()).sin().sum()

        x = torch.randn(4, 3, requires_grad=True)
        compiled = torch.compile(region, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, region)))


def test_collectives_keep_their_gradients_when_traced():
    run_ranks(2, _compiled_collectives)


def _graphs(values):
    engine, batches = start(values, steps=3)
    for batch in batches:
        engine.accumulate(batch)
        engine.update()
    names = [shard.name for shard in engine.model.shards]
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], names


def test_by_default_all_blocks_share_one_graph_and_keep_their_names(tiny):
    values = tiny | PYTHIA | {"precision": "bf16"}
    [(graphs, names)] = run_ranks(1, _graphs, values | {"compile": None})
    [(eager_graphs, eager_names)] = run_ranks(1, _graphs, values)
    assert (graphs, eager_graphs) == (1, 0)
    assert names == eager_names


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gradients_are_close(tiny, precision):
    keys = layout(2, 2, zero=2, sequence=True, precision=precision)
    assert_same_step(
        first_step(tiny | keys), first_step(tiny), {"bf16": 5e-2, "fp16": 1e-2}[precision]
    )


def _token_weight(values):
    engine, [batch] = start(values)
    weights = []
    head = engine.model.module.sequential.head
    head.register_forward_pre_hook(lambda _, inputs: weights.append(inputs[1].gradient_scale))
    engine.accumulate(batch)
    return float(weights[0])


def test_the_loss_scale_applies_to_one_data_ranks_mean(tiny):
    values = tiny | layout(data=4, fp16={"enabled": True, "loss_scale": 4096})
    assert run_ranks(4, _token_weight, values) == [4096 / (2 * 16)] * 4


@slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_two_hundred_compiled_3d_steps_end_where_fp32_does(tiny, tmp_path, precision):
    values = tiny | LLAMA | {"train_iters": 200, "eval_interval": 200, "eval_iters": 8}
    exact = train(values | {"log_dir": str(tmp_path / "exact")})
    values |= layout(2, 2, 2, zero=1, sequence=True, compile=True, precision=precision)
    # At 2^16 some early steps overflow, and the short window makes later ones do so too.
    values["fp16"] = {"initial_scale_power": 16, "loss_scale_window": 25, "hysteresis": 1}
    values["save"] = str(tmp_path / "save")
    train(values | {"exit_interval": 100}, 8)
    half = train(values, 8)
    assert [line["step"] for line in half if "loss" in line] == list(range(1, 201))
    skipped = column(half, "skipped_steps")
    assert (sum(skipped[:100]) > 0 and sum(skipped[100:]) > 0) == (precision == "fp16")
    print(precision, sum(skipped), column(half, "valid_loss"), column(exact, "valid_loss"))
    assert column(half, "valid_loss") == pytest.approx(column(exact, "valid_loss"), rel=0.02)
