"""Documents and windows on the variable-length kernel.

Without a GPU, plain PyTorch stands in for the kernel behind ATen's two operators. So the calls are
checked against this PyTorch's schemas, and the rest against FlashAttention's documented contract.
"""

from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from megatron.config import Config
from megatron.diagnostics.assembly import relative_errors
from megatron.engines import Batch, ShardedModel, TorchEngine
from megatron.model.mixers.attention import backend
from megatron.model.mixers.attention.masked import (
    MaskedAttention,
    MaskMetadataCache,
    Queries,
    flex,
    varlen,
)
from megatron.model.sequential import recursive_setattr
from megatron.mpu import Mesh
from tests.model.mixers import test_documents
from tests.model.mixers.test_attention_backend import MODEL, choose, pytorchs_own_order  # noqa: F401
from tests.model.mixers.test_attention_core import CPU, HEADS, TOLERANCES, core_of, model, needs_gpu
from tests.model.mixers.test_documents import (
    LENGTH,
    ROWS,
    assert_matches_each_alone,
    compiled_core,
    positions_of,
    two_rows,
)
from tests.support.probes import LLAMA


def scale_of(query, options):
    return options.get("scale") or query.shape[2] ** -0.5


def scores_of(query, key, bounds, longest, is_causal, options):
    left, right = options["window_size_left"], options["window_size_right"]
    assert (bounds.dtype, bounds[0], bounds[-1]) == (torch.int32, 0, len(query))
    assert bounds.diff().min() > 0
    assert bounds.diff().max() <= longest
    assert query.stride(2) == key.stride(2) == 1
    places = torch.arange(len(query))
    document, distance = torch.bucketize(places, bounds, right=True), places[:, None] - places
    seen = document[:, None] == document
    if is_causal or right >= 0:
        seen &= -distance <= (0 if is_causal else right)
    if left >= 0:
        seen &= distance <= left
    scores = by_head(query, query) @ by_head(key, query).mT * scale_of(query, options)
    return scores.masked_fill(~seen, -torch.inf)


def by_head(x, query):
    return x.float().transpose(0, 1).repeat_interleave(query.shape[1] // x.shape[1], 0)


@pytest.fixture
def calls(monkeypatch):
    """Counts of the stand-in's calls. Attention cores are switched to the kernel."""
    counts = Counter()

    def forward(query, key, value, bounds, _, longest, _k, dropout, is_causal, _debug, **options):
        counts["forward"] += 1
        scores = scores_of(query, key, bounds, longest, is_causal, options)
        mixed = (scores.softmax(2) @ by_head(value, query)).transpose(0, 1).to(query.dtype)
        return mixed, scores.logsumexp(2), *torch.empty(3, 0)

    def backward(
        gradient, query, key, value, mixed, log_sums, bounds, _, longest, *rest, **options
    ):
        counts["backward"] += 1
        scores = scores_of(query, key, bounds, longest, rest[2], options)
        weights, of_mixed = (scores - log_sums[..., None]).exp(), by_head(gradient, query)
        shift = (of_mixed * by_head(mixed, query)).sum(2, keepdim=True)
        of_scores = (
            weights * (of_mixed @ by_head(value, query).mT - shift) * scale_of(query, options)
        )
        found = [of_scores @ by_head(key, query), of_scores.mT @ by_head(query, query)]
        return tuple(
            grad.unflatten(0, (x.shape[1], -1)).sum(1).transpose(0, 1).to(x.dtype)
            for grad, x in zip([*found, weights.mT @ of_mixed], (query, key, value), strict=True)
        )

    monkeypatch.setattr(test_documents, "core_of", varlen_core)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield counts


def varlen_core(config):
    core = core_of(config)
    core.masked.varlen = True
    return core


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=two_rows(LENGTH),
    kv_heads=st.sampled_from([1, 2, HEADS]),
    window=st.sampled_from([None, 1, 70]),
    per_call=st.sampled_from([1, 3, 512]),
)
def test_each_document_gets_what_it_gets_alone(
    calls, monkeypatch, rows, kv_heads, window, per_call
):
    monkeypatch.setattr(varlen, "_DOCUMENTS_PER_CALL", per_call)
    calls.clear()
    config = model(window=window, num_kv_heads=kv_heads)
    assert_matches_each_alone(config, rows, tolerance=1e-5, dtype=torch.float32)
    documents = sum(map(len, rows))
    expected = -(-documents // per_call) if window or documents > 2 else 0  # else the plain call
    assert calls["forward"] == calls["backward"] == expected


def test_the_scale_reaches_the_kernel(calls):
    test_documents.assert_scale_is_that_of_the_queries(model(), ROWS, torch.float32)
    assert calls == {"forward": 2, "backward": 2}


def test_one_graph_serves_any_number_of_documents(calls):
    counter = CompileCounterWithBackend("aot_eager")
    run = compiled_core(counter)
    for rows in (ROWS, [[128, 160], [287, 1]], [[2] * 144, [LENGTH]]):
        assert_matches_each_alone(model(), rows, None, 1e-5, run, dtype=torch.float32)
    assert (counter.frame_count, calls["forward"], calls["backward"]) == (1, 3, 3)


def test_a_micro_batch_sends_one_list_to_the_device_and_reads_nothing_back(monkeypatch):
    """Fake tensors have no values to read, and PyTorch's own shape functions check the calls."""
    sent, meta = [], torch.device("meta")

    def to_device(array, device):
        sent.append(array)
        return torch.from_numpy(array).to(meta)

    monkeypatch.setattr(flex, "runs_on", lambda device: True)
    monkeypatch.setattr(varlen, "to_device", to_device)
    layer = MaskedAttention(None)
    layer.varlen = True
    metadata = layer.prepare(MaskMetadataCache(Queries(LENGTH, CPU, positions=positions_of(ROWS))))
    assert metadata.flex_tiles is None
    query, key = (torch.empty(2 * LENGTH, heads, 64, device=meta).bfloat16() for heads in (4, 2))
    for _layer in range(3):
        mixed, log_sums = varlen._forward._init_fn(query, key, key, metadata.handle, None)
        gradients = varlen._backward._init_fn(
            mixed, [query, key, key, mixed, log_sums], metadata.handle, None
        )
    assert [x.shape for x in (mixed, *gradients)] == [query.shape] * 2 + [key.shape] * 2
    assert log_sums.shape == varlen._empty_results(query)[1].shape
    assert [array.tolist() for array in sent] == [[0, 1, 151, 153, 156, 288, 576]]


def gradients_of_a_step(values, uses_varlen):
    config = Config.from_values(values)
    sharded = ShardedModel(config, 64, Mesh(), CPU, training=True)
    recursive_setattr(sharded.module, "varlen", uses_varlen)
    sharded.initialize()
    tokens = torch.randint(64, (1, 2, 16), generator=torch.Generator().manual_seed(0))
    positions = torch.from_numpy(positions_of([[5, 11], [1, 2, 13]]))[None]
    TorchEngine(sharded, config.optim.schedule(1)).accumulate(Batch(tokens, tokens, [0], positions))
    return {shard.name: shard.values.grad for shard in sharded.shards}


@pytest.mark.parametrize(
    ("keys", "forwards"),
    [
        ({"selective_recompute": True}, 1),
        ({"checkpoint_activations": True, "sliding_window_width": 3}, 2),
        pytest.param({"compile": True}, 1, marks=pytest.mark.slow),
    ],
)
def test_a_models_gradients_are_those_of_the_other_kernels(calls, keys, forwards):
    values = MODEL | LLAMA | {"hidden_size": 32, "num_layers": 2, "compile": False} | keys
    expected = gradients_of_a_step(values | {"compile": False}, False)
    assert not calls
    assert max(relative_errors(gradients_of_a_step(values, True), expected).values()) < 1e-5
    assert calls == {"forward": 2 * forwards, "backward": 2}


MASKS = [{"document_masking": True}, {"sliding_window_width": 3}]


@pytest.mark.parametrize("mask", [*MASKS, MASKS[0] | MASKS[1]])
@pytest.mark.parametrize("untimed", [{"deterministic": True}, {"training": False}])
def test_it_is_taken_untimed_once_it_has_passed_the_check(calls, mask, untimed):
    assert choose(precision="bf16", **mask, **untimed) == "flash"
    assert calls["forward"] == 1


@pytest.mark.parametrize("mask", MASKS)
def test_a_kernel_that_ignores_the_mask_is_passed_over(calls, monkeypatch, capsys, mask):
    def whole_rows(handle, tokens):
        bounds = torch.arange(0, tokens + 1, 16, dtype=torch.int32)
        return [varlen._Call(slice(0, tokens), bounds, 16, -1)]

    monkeypatch.setattr(varlen, "_calls", whole_rows)
    assert choose(precision="bf16", **mask) == "flex"
    assert (
        "the flash kernel for attention is not used: its result is off" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "keys", [{"pos_emb": "alibi"}, {"precision": "fp32"}, {"attention_dropout": 0.1}]
)
def test_what_the_kernel_lacks_stays_with_the_others(calls, keys):
    values = {"precision": "bf16"} | MASKS[0] | keys
    assert choose(**values) is None
    assert not backend.runs_varlen("flash", Config.from_values(MODEL | values), Mesh(), True)


@needs_gpu
@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("rows", [ROWS, [[1] * LENGTH] * 2])
def test_values_on_a_gpu(monkeypatch, window, rows):
    monkeypatch.setattr(test_documents, "core_of", varlen_core)
    config = model(window=window, head_dim=64)
    # With documents of one token the gradients of queries and keys are zero, but for rounding.
    tolerance = TOLERANCES[torch.float16] if rows is ROWS else 0.5
    assert_matches_each_alone(config, rows, None, tolerance, dtype=torch.float16, device="cuda")


@needs_gpu
def test_the_host_never_waits_for_a_gpu():
    device, layer = torch.device("cuda", torch.cuda.current_device()), MaskedAttention(None)
    layer.varlen = True
    x = torch.randn(2, LENGTH, 4, 64, device=device).bfloat16().transpose(1, 2).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        metadata = layer.prepare(
            MaskMetadataCache(Queries(LENGTH, device, positions=positions_of(ROWS)))
        )
        layer(x, x, x, metadata=metadata).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@needs_gpu
@pytest.mark.parametrize("name", ["flash", "flex"])
def test_both_candidates_pass_their_trial_on_a_gpu(name):
    keys = {"precision": "bf16", "max_position_embeddings": 512, "sliding_window_width": 100}
    config = Config.from_values(MODEL | MASKS[0] | keys)
    device = torch.device("cuda", torch.cuda.current_device())
    assert backend._trial(config, Mesh(), device, True, name) > 0
