"""Norm, rotary, activation and softmax kernels against their references, forward and backward."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron.fused_kernels import FUSED_ACTIVATIONS, activate, add_and_norm, rotate, scaled_softmax
from megatron.model.mixers.attention.score_mod import ScoreMod
from megatron.model.mixers.attention.sdpa import attend
from tests.fused_kernels.cases import (
    DEVICE,
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    needs_triton,
    random,
)

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore:overflow encountered in exp")]
# On a GPU, each example compiles kernels of its own.
few = settings(max_examples=4 if DEVICE == "cuda" else 15)
dtypes, flags = st.sampled_from(list(TOLERANCE)), st.booleans()


@few
@given(st.integers(0, 40), st.integers(3, 700), dtypes, flags, flags, st.integers(0, 2))
@example(3, 8192 + 5, torch.bfloat16, True, True, 2)
@example(11, 1024, torch.float32, True, False, 1)
def test_norm(rows, width, dtype, adds, centred, parameters):
    torch.manual_seed(0)
    x = random(2, rows, width + 3, dtype=dtype)[..., 3:] + 2
    branch = random(2, rows, width, dtype=dtype) if adds else None
    weight = random(width, dtype=dtype) if parameters else None
    bias = random(width, dtype=dtype) if parameters == 2 and centred else None
    function = partial(add_and_norm, epsilon=1e-2, centred=centred)
    assert_matches_reference(function, x, branch, weight, bias)


@few
@given(st.integers(1, 21), st.integers(1, 5), st.integers(1, 40), st.integers(0, 50), dtypes, flags)
@example(16, 4, 8, 48, torch.bfloat16, True)
@example(1, 1, 64, 0, torch.float32, False)
def test_rotary_on_a_view_of_the_fused_qkv(length, heads, half, passing, dtype, shared_positions):
    torch.manual_seed(0)
    angles = 3 * random(1 if shared_positions else 3, length, 1, half)

    def function(qkv, fused):
        return rotate(qkv[:, :, 2 : 2 + heads], angles.cos(), angles.sin(), fused)

    qkv = random(3, length, heads + 4, 2 * half + passing, dtype=dtype)
    assert_matches_reference(function, qkv)


@pytest.mark.parametrize("function", FUSED_ACTIVATIONS)
@settings(max_examples=2 if DEVICE == "cuda" else 6)
@given(st.integers(0, 20), st.integers(1, 600), dtypes, flags, flags)
@example(70, 1025, torch.float32, True, True)
def test_activation(function, rows, width, dtype, gated, biased):
    torch.manual_seed(0)
    x = 3 * random(rows, width * (1 + gated), dtype=dtype)
    bias = random(x.shape[-1], dtype=dtype) if biased else None
    assert_matches_reference(partial(activate, function=function, gated=gated), x, bias)


@pytest.mark.parametrize("function", FUSED_ACTIVATIONS)
def test_activations_stay_finite_far_from_zero(function):
    x = torch.tensor([[-6e4, -100, 0, 100, 6e4]], device=DEVICE)
    assert_matches_reference(partial(activate, function=function, gated=False), x, None)


@few
@given(st.integers(1, 20), st.integers(1, 70), dtypes, flags, st.sampled_from([None, 1, 2, 4]))
@example(2, 4096 + 19, torch.float32, False, 2)
@example(48, 48, torch.bfloat16, True, None)
def test_softmax(queries, keys, dtype, causal, mask_dimensions):
    torch.manual_seed(0)
    allowed = None
    if mask_dimensions:
        allowed = random(*(2, 1, queries, keys)[-mask_dimensions:]) > -0.5
    function = partial(scaled_softmax, scale=0.7, allowed=allowed, causal=causal)
    assert_matches_reference(function, 4 * random(2, 3, queries, keys, dtype=dtype))


def test_a_query_that_sees_nothing_gets_zeros():
    allowed = torch.tensor([[False], [True]], device=DEVICE)
    probabilities = scaled_softmax(random(1, 1, 2, 5), 1.0, allowed, fused=True)
    assert probabilities.sum(-1).flatten().tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize("mask", ["causal", "boolean", "additive"])
def test_attention_through_the_softmax_kernel(mask):
    """Grouped queries in fp32, which no fused attention kernel takes."""
    torch.manual_seed(0)
    inputs = [random(2, heads, 9, 6).requires_grad_() for heads in (6, 2, 2)]
    masks = {"causal": None, "boolean": random(6, 9, 9) > -1, "additive": random(2, 1, 9, 9)}
    options = (masks[mask], 0.0, mask == "causal")
    traced = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        actual = (traced if mask == "causal" else attend)(*inputs, *options, True, ScoreMod(0.7))
    assert "deepy::scaled_softmax" in {event.name for event in trace.events()}
    expected = F.scaled_dot_product_attention(*inputs, *options, scale=0.7, enable_gqa=True)
    assert_near(actual, expected, 1e-5)
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, 1e-5)
