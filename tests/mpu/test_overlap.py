"""Collectives that overlap matmuls: their order, and that they change no gradient."""

from unittest import mock

import pytest
import torch

from benchmarks.step_counts import (
    CASES,
    MICRO_BATCHES,
    MODEL,
    SEQUENCE,
    TENSOR,
    build,
    measure,
    order_of_work,
    overlapped,
)
from megatron.backends import Backend
from megatron.model.sequential import recursive_setattr
from megatron.mpu import overlap
from tests.support.harness import run_ranks
from tests.support.probes import PYTHIA, assert_same_step, first_step, layout

FP32, FP8, LORA = {"precision": "fp32"}, {"precision": "fp8"}, {"lora_rank": 2}
SELECTIVE = {"selective_recompute": True}


@pytest.fixture(scope="module")
def measured():
    return dict(zip(CASES, run_ranks(2, measure, list(CASES.values()))[0], strict=True))


def test_every_linear_layer_overlaps_its_collectives_in_both_passes(measured):
    # The embedding, the head and the loss keep their three collectives, or five.
    assert measured["tensor"][0] == "()" + "mm(m())" * 2 + "m()mm()" + "mmm(m())m" * 2
    forward, backward = "(m)mm(m)" * 2, "(m)mmm(m)m" * 2
    assert measured["sequence"][0] == f"(){forward}()m()mm(){backward}()"
    assert overlapped(measured["sequence, FP8"][0]) == 8


def test_fp8_halves_the_bytes_of_all_gathers(measured):
    saved = measured["sequence"][1]["bytes sent"] - measured["sequence, FP8"][1]["bytes sent"]
    own_values, scale_bytes = 112 // 2 * 64, 4
    assert saved == MICRO_BATCHES * 4 * (own_values - scale_bytes)


def test_experts_work_on_one_part_while_the_other_travels(measured):
    forward, backward = "()(((())mm())mm())", "(()mmmm(()mmmm(())))"
    for name in ("experts", "experts, checkpointed", "experts, FP8"):
        order, counts = measured[name]
        assert forward in order and backward in order
        assert counts["host syncs"] == MICRO_BATCHES  # none in a backward pass


def test_weights_are_cast_once_a_step_and_only_the_router_has_a_gradient_copy(measured):
    assert {
        name: counts["weight casts"]
        for name, (_, counts) in measured.items()
        if counts["weight casts"]
    } == {
        "sequence, FP8": 4,
        "experts, FP8": 4,
    }
    for name, (_, counts) in measured.items():
        assert counts["gradient copies"] == MICRO_BATCHES * name.startswith("experts")


def _gradients(engine, batch):
    engine.accumulate(batch)
    return [shard.values.grad.clone() for shard in engine.model.trained_shards]


def errors_against_plain_collectives(cases):
    """For each case, the largest error of a gradient."""
    errors = []
    for keys in cases:
        engine, batch = build(MODEL | keys)
        assert "tensor-parallel overlap" in engine.model.description
        found = _gradients(engine, batch)
        recursive_setattr(engine.model.module, "overlaps", False)
        with torch.compiler.set_stance("force_eager"):
            pairs = zip(found, _gradients(engine, batch), strict=True)
        errors.append(max(float((a - b).norm() / b.norm().clamp(min=1e-4)) for a, b in pairs))
    return errors


def _on_four_ranks(cases):
    errors = errors_against_plain_collectives(cases)
    with mock.patch.object(overlap, "_is_worth_cutting", return_value=False):  # as on a GPU
        return errors + errors_against_plain_collectives(cases[:2])


def test_overlap_changes_no_gradient():
    variants = [SEQUENCE | PYTHIA, LORA | PYTHIA, SEQUENCE | LORA, SEQUENCE | SELECTIVE]
    variants += [{"max_position_embeddings": 7, "checkpoint_activations": True}]
    cases = [FP32 | keys | {"model_parallel_size": 4} for keys in variants]
    for errors in run_ranks(4, _on_four_ranks, cases):
        assert max(errors) < 1e-5, errors


def _traced(cases):
    Backend.compile = lambda _, f, **__: torch.compile(f, fullgraph=True, backend="aot_eager")
    return errors_against_plain_collectives([keys | {"compile": True} for keys in cases])


def test_in_fp8_the_ranks_share_a_scale_and_so_round_as_without_overlap():
    # With fp32 around the FP8 matmuls, two ranks' sums are the same in either order.
    fp8 = FP32 | {"te_fp8_mha": True}
    cases = [fp8 | SEQUENCE, fp8 | TENSOR, fp8 | SEQUENCE | SELECTIVE]
    for errors in run_ranks(2, errors_against_plain_collectives, cases):
        assert max(errors) < 1e-3, errors


@pytest.mark.slow
def test_tracing_keeps_the_gradients_of_adapters_and_fp8():
    cases = [FP32 | LORA | PYTHIA | keys for keys in (TENSOR, SEQUENCE)]
    cases += [FP8 | SEQUENCE | PYTHIA | keys for keys in (SELECTIVE, LORA)]
    for errors in run_ranks(2, _traced, cases):
        assert max(errors[:2]) < 1e-5 and max(errors[2:]) < 0.15, errors


def _compiled_orders(cases):
    return [order_of_work(*build(MODEL | keys | {"compile": True})) for keys in cases]


@pytest.mark.slow
def test_compiled_blocks_overlap_as_eager_ones_do(measured):
    names = ["tensor", "sequence, FP8", "experts, FP8"]
    orders = run_ranks(2, _compiled_orders, [CASES[name] for name in names])[0]
    assert [*map(overlapped, orders)] == [overlapped(measured[name][0]) for name in names]


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_deferred_weight_gradients_read_the_gathered_rows(tiny, compiles):
    values = tiny | PYTHIA | {"num_layers": 4}
    keys = layout(tensor=2, pipe=2, sequence=True, pipeline_schedule="zbv", compile=compiles)
    assert_same_step(first_step(values | keys), first_step(values))
