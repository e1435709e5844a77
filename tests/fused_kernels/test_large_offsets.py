"""Each kernel on tensors of more than 2^31 elements, checked at their ends.

The host maps such tensors lazily. The interpreter, whose 32-bit integers wrap as a GPU's do, then
runs only the last program of each launch, so that few pages are ever touched.
"""

from functools import partial

import pytest
import torch

from megatron.fused_kernels import activate, add_and_norm, rotate, scaled_softmax
from megatron.fused_kernels.linear_cross_entropy import SoftmaxRows
from tests.fused_kernels.cases import DEVICE, assert_near, needs_triton, random

pytestmark = needs_triton
WIDTH = 2048
ROWS = 2**31 // WIDTH + 4096


@pytest.fixture(autouse=True)
def only_the_last_program(monkeypatch):
    if DEVICE == "cuda":
        if torch.cuda.mem_get_info()[0] < 45 * 2**30:
            pytest.skip("needs 45 GiB of GPU memory")
        yield
        torch.cuda.empty_cache()
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    run, set_index = InterpretedFunction.run, interpreter_builder.set_grid_idx

    def run_last(kernel, *arguments, grid, **options):
        def become_last(*_):
            sizes = (*grid, 1, 1)[:3]
            interpreter_builder.set_grid_dim(*sizes)
            set_index(*(size - 1 for size in sizes))

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", become_last)
        return run(kernel, *arguments, grid=(1,), **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_last)
    # So that the last program of the norm's backward pass has few rows, the last among them.
    monkeypatch.setattr("megatron.fused_kernels.norm_triton.multiprocessors", lambda _: 1024)
    yield


def huge(shape, dtype=torch.float16):
    """Only its end is filled."""
    x = torch.empty(shape, dtype=dtype, device=DEVICE)
    x.view(-1)[-(2**17) :] = random(2**17)
    return x


def assert_right_at_the_end(function, shape):
    """`function` must treat each slice along the first dimension alone."""
    x = huge(shape).requires_grad_()
    y = function(x, fused=True)
    cotangent = huge(y.shape)
    (gradient,) = torch.autograd.grad(y, x, cotangent)
    assert x[:-1].numel() > 2**31
    last = x[-1:].detach().double().requires_grad_()
    expected = function(last, fused=False)
    (expected_gradient,) = torch.autograd.grad(expected, last, cotangent[-1:].double())
    for ours, exact in [(y, expected), (gradient, expected_gradient)]:
        assert_near(ours.detach().view(-1)[-128:], exact.flatten()[-128:], 2e-3)


def test_norm():
    def function(x, fused):
        return add_and_norm(x, None, None, None, 1e-5, True, fused)[1]

    assert_right_at_the_end(function, (ROWS, WIDTH))


def test_rotary():
    angles = random(1, 4, 1, 16)
    function = partial(rotate, cos=angles.cos(), sin=angles.sin())
    assert_right_at_the_end(function, (ROWS, 4, 4, WIDTH // 16))


def test_activation():
    function = partial(activate, bias=None, function="silu", gated=True)
    assert_right_at_the_end(function, (ROWS, WIDTH))


def test_softmax():
    function = partial(scaled_softmax, scale=3.0, allowed=random(128) > -1)
    assert_right_at_the_end(function, (ROWS, 2, WIDTH // 256, 128))


def test_loss():
    from megatron.fused_kernels import softmax_rows_triton

    logits, ones = huge((ROWS, WIDTH)), torch.ones(ROWS, device=DEVICE)
    targets, last = ones.long(), logits[-1:].float()
    ours = softmax_rows_triton.SoftmaxRows(logits, targets)
    expected = SoftmaxRows(last, targets[-1:])
    assert_near(ours.statistics[:, -1:], expected.statistics, 1e-5)
    ours.write_gradient(ours.statistics[0], ones, ones)
    expected.write_gradient(expected.statistics[0], ones[-1:], ones[-1:])
    assert_near(logits[-1:], last, 2e-3)

    logits[-1:], statistics = last, torch.empty(2, ROWS, device=DEVICE)
    expected = SoftmaxRows(logits[-1:].float(), targets[-1:])
    softmax_rows_triton.loss_and_gradient(logits, targets, ones, *statistics, 0.0)
    assert_near(statistics[:, -1:], expected.statistics, 1e-5)


def test_adamw():
    from megatron.fused_kernels.adamw_triton import AdamWLaunch, Operands

    size = ROWS * WIDTH
    operands = Operands(*(huge(size, torch.float32) for _ in range(4)), huge(size))
    weight, gradient, _, _, copy = (x[-128:] for x in operands)
    for moment in operands[2:4]:
        moment[-(2**17) :] = 0
    expected = weight - 0.5 * gradient.sign()
    rate, step, divisor = torch.tensor([0.5, 1, 1], device=DEVICE)
    group = {"betas": (0.9, 0.95), "eps": 1e-12, "weight_decay": 0}
    launch = AdamWLaunch([size], torch.float16, weight.device)
    launch([operands], group, rate, step, divisor, torch.tensor(False, device=DEVICE))
    assert_near(weight, expected, 1e-5)
    assert torch.equal(copy, weight.half())
