"""The one-pass AdamW against `torch.optim.AdamW` in fp64."""

from copy import deepcopy

import pytest
import torch

from megatron.config import OptimConfig
from megatron.optim import Optimizer
from tests.fused_kernels.cases import DEVICE, assert_near, needs_triton, random

pytestmark = needs_triton
PARAMS = {"lr": 0.01, "betas": [0.8, 0.95], "eps": 1e-3}
SHAPES = [(1,), (2048,), (3, 2001), (0, 4), (64, 64), (5000,)]
COPIES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float16, None, torch.bfloat16]


def shifted(x, by):
    """The same values, `by` elements past an aligned address, with a guard on both sides."""
    memory = x.new_full((x.numel() + 16,), 7)
    return memory[8 + by : 8 + by + x.numel()].view(x.shape).copy_(x)


def groups_of(weights):
    return [{"params": weights[:4]}, {"params": weights[4:], "weight_decay": 0.0}]


def build(weights, copies=None, **params):
    values = {"optimizer": {"type": "AdamW", "params": PARAMS | params}}
    config = OptimConfig(**values, warmup=0, lr_decay_style="constant")
    device = weights[0].device
    return Optimizer(config, config.schedule(9), groups_of(weights), device, True, copies=copies)


def step(optimizer, weights, gradients, shift=0, skip=False):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = shifted(4 * gradient, shift)
    optimizer.step(torch.tensor(4.0, device=DEVICE), torch.tensor(skip, device=DEVICE))


@pytest.mark.parametrize(("shift", "params"), [(0, {}), (1, {}), (0, {"amsgrad": True})])
def test_steps_follow_pytorch_and_refresh_the_copies(shift, params):
    torch.manual_seed(0)
    weights = [shifted(random(*shape), shift) for shape in SHAPES]
    copies = {w: shifted(w.to(to), shift) for w, to in zip(weights, COPIES, strict=True) if to}
    optimizer, exact = build(weights, copies, **params), [weight.double() for weight in weights]
    reference = torch.optim.AdamW(groups_of(exact), weight_decay=0.1, **PARAMS, **params)
    for gradient_shift in (0, 0, 3, 0):
        step(optimizer, weights, [torch.full_like(w, torch.nan) for w in weights], skip=True)
        gradients = [random(*shape) for shape in SHAPES]
        step(optimizer, weights, gradients, gradient_shift)
        for weight, gradient in zip(exact, gradients, strict=True):
            weight.grad = gradient.double()
        reference.step()

    for weight, expected in zip(weights, exact, strict=True):
        state = optimizer.state_of(weight)
        assert state.keys() == reference.state[expected].keys() - {"step"}
        for key, value in state.items():
            assert_near(value, reference.state[expected][key], 1e-6, key)
        assert_near(weight, expected, 1e-6)
    for weight, copy in copies.items():
        # Triton's interpreter cuts bf16 off, where a GPU rounds it.
        slack = 2**-7 if DEVICE == "cpu" and copy.dtype == torch.bfloat16 else 0
        torch.testing.assert_close(copy, weight.to(copy.dtype), rtol=slack, atol=0)
    for x in [*weights, *copies.values()]:
        assert (torch.cat([x._base[: 8 + shift], x._base[shift - 8 :]]) == 7).all()


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_restored_optimizer_carries_on(keeps_state):
    """Without its state it starts as a new one does, whatever the place in the schedule."""
    torch.manual_seed(0)
    weights, first, second = ([random(*shape) for shape in SHAPES] for _ in range(3))
    original = build(weights)
    if keeps_state:
        step(original, weights, first)
    twins = {weight.clone(): weight for weight in weights}
    restored = build(list(twins))
    restored.restore(5, original.state_steps, lambda twin: deepcopy(original.state_of(twins[twin])))
    step(original, weights, second)
    step(restored, list(twins), second)
    assert all(torch.equal(twin, weight) for twin, weight in twins.items())


def test_a_gradient_in_another_layout_is_refused():
    weights = [random(4, 4) for _ in SHAPES]
    for weight in weights:
        weight.grad = random(4, 4).T
    with pytest.raises(ValueError, match="cannot use a gradient"):
        build(weights).step(torch.ones((), device=DEVICE), torch.tensor(False, device=DEVICE))
