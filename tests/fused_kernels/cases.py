"""What the kernels' tests share. Those marked `needs_triton` run natively on a GPU.

Without one, `test_interpreter.py` runs them in a process of their own, under Triton's interpreter.
"""

import pytest
import torch

from megatron.fused_kernels import runs_triton

DEVICE = "cuda" if torch.cuda.is_available() and runs_triton("cuda") else "cpu"
needs_triton = pytest.mark.skipif(
    not runs_triton(DEVICE), reason="needs a GPU, or is run by test_interpreter.py"
)
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def outputs_and_gradients(function, inputs, fused):
    inputs = [None if x is None else x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs, fused=fused)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    # Transposed, as attention's are, and exact in every format.
    cotangents = [
        torch.randn(y.shape[::-1], generator=generator)
        .bfloat16()
        .to(y)
        .permute(*range(y.ndim)[::-1])
        for y in outputs
    ]
    return *outputs, *torch.autograd.grad(outputs, [x for x in inputs if x is not None], cotangents)


def assert_matches_reference(function, *inputs):
    """`function(*inputs, fused)` by the kernel, against its PyTorch reference in fp64."""
    dtype = inputs[0].dtype
    actual = outputs_and_gradients(function, inputs, fused=True)
    exact = outputs_and_gradients(function, [x if x is None else x.double() for x in inputs], False)
    for number, (ours, expected) in enumerate(zip(actual, exact, strict=True)):
        assert (ours.dtype, ours.shape) == (dtype, expected.shape)
        assert_near(ours, expected, TOLERANCE[dtype], number)


def assert_near(actual, expected, tolerance, label=None):
    assert (actual - expected).norm() <= tolerance * expected.norm().clamp(min=1), label
