"""The step's FP8 copies of the weights are never stale."""

from unittest import mock

import pytest
import torch

from benchmarks.step_counts import MODEL, build
from megatron.backends import backend_of
from megatron.engines import TorchEngine, fp8_weights
from megatron.model.sequential import recursive_setattr
from tests.support.harness import run_ranks
from tests.support.probes import layout

FP8 = MODEL | {"precision": "fp8", "max_position_embeddings": 16, "hidden_size": 32, "warmup": 0}
FP8 |= {"optimizer": {"type": "Adam", "params": {"lr": 0.03}}}
EXPERTS = {"moe_num_experts": 4, "moe_top_k": 2, "moe_expert_width": 16, "expert_parallel_size": 2}


def _history(values, keeps_copies):
    """Gradients after an update, a skipped step and a rollback, and the casts of each step."""
    engine, batch = build(values)
    model, seen = engine.model, []
    assert ("in its experts" in model.description) == ("moe_num_experts" in values)
    if not keeps_copies:
        recursive_setattr(model.module, "fp8_weights", {})
        mock.patch.object(fp8_weights.Fp8Weights, "_refresh", return_value=None).start()
    cast = mock.Mock(wraps=fp8_weights._cast_into)
    if model.fp8_weights:
        model.fp8_weights._cast = cast
    for event in ("update", "skip", "rollback", "update"):
        cast.reset_mock()
        engine.accumulate(batch)
        gradients = [shard.values.grad for shard in model.trained_shards]
        seen.append((torch.cat([gradient.flatten() for gradient in gradients]), cast.call_count))
        if event == "skip":
            gradients[0].fill_(torch.inf)
        assert bool(engine.update().skipped) == (event == "skip")
        if event == "rollback":
            model.zero.expect_new_masters()
            model.initialize()
            engine = TorchEngine(model, model.config.optim.schedule(10))
    mock.patch.stopall()
    return seen


def _casts_a_step(cases):
    counts = []
    for values in cases:
        found, expected = _history(values, True), _history(values, False)
        assert not torch.allclose(found[0][0], found[1][0], rtol=0.1)
        for (gradient, _), (wanted, _) in zip(found, expected, strict=True):
            assert torch.equal(gradient, wanted), values
        counts.append({casts for _, casts in found})
    return counts


@pytest.mark.parametrize(
    "cases",
    [
        [(layout(2, zero=1, checkpoint_activations=True) | EXPERTS, 4)],
        pytest.param(
            [
                (layout(2, zero=0, lora_rank=2), 4),
                (layout(2, zero=2) | EXPERTS, 4),
                (layout(2, zero=3) | EXPERTS, 0),  # which casts within each pass
                (layout(pipe=2, num_layers=4, pipeline_schedule="zero_bubble"), 8),
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_copies_give_the_gradients_of_casting_in_every_pass(cases):
    for counts in run_ranks(2, _casts_a_step, [FP8 | keys for keys, _ in cases]):
        assert counts == [{casts} for _, casts in cases]


def _loss_and_description(cases):
    results = []
    for values in cases:
        engine, batch = build(values)
        for _ in range(2):
            engine.accumulate(batch)
            loss = float(engine.update().loss)
        results.append((loss, engine.model.description))
    return results


@pytest.mark.slow
def test_the_deepspeed_engine_trains_in_fp8_as_fsdp_does():
    pytest.importorskip("deepspeed")
    values = FP8 | {"intermediate_size": 40}  # which leaves the MLP in bf16
    cases = [values | {"zero_optimization": {"stage": 3}}]
    cases += [values | {"engine": "deepspeed", "zero_optimization": {"stage": n}} for n in (1, 3)]
    (expected, _), *found = run_ranks(2, _loss_and_description, cases)[0]
    for loss, description in found:
        assert loss == pytest.approx(expected, abs=2e-3)
        assert "FP8 in 2 of this rank's 4" in description


def _replayed_and_plain(values):
    def without_casts(_, work):
        def replay():  # as a CUDA graph, which runs no Python
            with mock.patch.object(fp8_weights.Fp8Weights, "_refresh", return_value=None):
                return work()

        return work(), replay

    if values["device"] == "cpu":
        mock.patch.object(type(backend_of("cpu")), "capture_graph", without_casts).start()
    losses = []
    for keys in ({"cuda_graphs": True}, {}):
        engine, batch = build(values | keys)
        for _ in range(2):
            engine.accumulate(batch)
            loss = float(engine.update().loss)
        losses.append(loss)
    return losses


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)
def test_a_cuda_graph_reads_each_steps_copies(device):
    [(replayed, plain)] = run_ranks(1, _replayed_and_plain, FP8 | {"device": device})
    assert replayed == pytest.approx(plain, rel=1e-3 * (device == "cuda"), abs=1e-6)
