"""Each Triton kernel against its compiled PyTorch reference, forward and backward.

The shapes are Pythia-1.4B's. Times are the GPU's own, so launch overhead is left out.
With `--device cpu` and TRITON_INTERPRET=1, tiny shapes check the script itself.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile
from turns import wait_for_turn

from megatron.fused_kernels import (
    activate,
    add_and_norm,
    linear_cross_entropy,
    rotate,
    runs_triton,
    scaled_softmax,
)
from megatron.storage.outputs import OutputFile

Run = Callable[[], object]


def loss(hidden: Tensor, weight: Tensor, labels: Tensor, fused: bool) -> Tensor:
    if fused:
        return linear_cross_entropy(hidden, weight, labels)[0]
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction="sum")


def cases(device: str) -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    on_gpu = device == "cuda"
    batch, length, heads, width = (8, 2048, 16, 128) if on_gpu else (1, 8, 2, 8)
    tokens, hidden, vocabulary = batch * length, heads * width, 50304 if on_gpu else 64

    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)

    x, branch, gain, bias = leaf(tokens, hidden), leaf(tokens, hidden), leaf(hidden), leaf(hidden)
    yield "residual + LayerNorm", add_and_norm, (x, branch, gain, bias, 1e-5, True)
    yield "residual + RMSNorm", add_and_norm, (x, branch, gain, None, 1e-5, False)
    query = leaf(batch, length, 3 * heads, width)[:, :, :heads].detach().requires_grad_()
    for title, half in [("rotary, a quarter of a head", width // 8), ("rotary", width // 2)]:
        yield title, rotate, (query, *torch.rand(2, 1, length, 1, half, device=device))
    wide = leaf(tokens, 4 * hidden)
    yield "bias + GELU", activate, (wide, leaf(4 * hidden), "gelu", False)
    yield "SwiGLU", activate, (wide, None, "silu", True)
    scores, allowed = (
        leaf(1, heads, length, length),
        torch.rand(length, length, device=device) > 0.5,
    )
    yield "causal softmax", scaled_softmax, (scores, 0.1, None, True)
    yield "masked softmax", scaled_softmax, (scores, 0.1, allowed, False)
    labels = torch.randint(vocabulary, (tokens // 2,), device=device)
    yield "output layer + loss", loss, (leaf(len(labels), hidden), leaf(vocabulary, hidden), labels)


def both_ways(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Run:
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]

    def run() -> object:
        outputs = function(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        # Any values serve as gradients, and these cost no kernel.
        return torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs])

    return run


def adamw_runs(device: str) -> tuple[Run, Run]:
    """PyTorch's fused AdamW and a cast, and our one pass."""
    from megatron.optim.one_pass_adamw import OnePassAdamW

    weights = list(torch.randn(16, 2048 * 2048 if device == "cuda" else 8, device=device))
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    copies = {weight: weight.bfloat16() for weight in weights}
    optimizer, one = torch.optim.AdamW(weights, fused=True), torch.ones((), device=device)

    def two_passes() -> None:
        optimizer.step()
        torch._foreach_copy_(list(copies.values()), weights)

    return two_passes, partial(OnePassAdamW(optimizer, copies).step, one / 1000, one, one, one < 0)


def microseconds(run: Run, device: str) -> float:
    repeats, on_gpu = (10, True) if device == "cuda" else (1, False)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        for _ in range(repeats):
            run()
        if on_gpu:
            torch.cuda.synchronize()
    if not on_gpu:
        return trace.key_averages().self_cpu_time_total
    kernels = [e for e in trace.events() if e.device_type == DeviceType.CUDA]
    return sum(e.time_range.elapsed_us() for e in kernels if not e.is_user_annotation) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=Path, help="receives both times of each kernel as JSON")
    options = parser.parse_args()
    device = options.device
    if not runs_triton(device) or (device == "cuda" and not torch.cuda.is_available()):
        parser.error("this needs Triton and a GPU, or --device cpu with TRITON_INTERPRET=1")

    runs = {}
    backend = "inductor" if device == "cuda" else "aot_eager"
    for title, function, inputs in cases(device):
        reference = torch.compile(function, fullgraph=True, dynamic=False, backend=backend)
        sides = partial(reference, fused=False), partial(function, fused=True)
        runs[title] = [both_ways(side, inputs) for side in sides]
    runs["clip + AdamW + copy"] = list(adamw_runs(device))
    for sides_run in runs.values():
        for run in 2 * sides_run:
            run()
    wait_for_turn()
    times = {title: [microseconds(run, device) for run in both] for title, both in runs.items()}
    print("| Kernel | PyTorch, compiled | Triton |\n|---|---|---|")
    for title, (theirs, ours) in times.items():
        print(f"| {title} | {theirs:,.0f} us | {ours:,.0f} us |", flush=True)
    if options.output:
        OutputFile(options.output, "--output", overwrite=True).write([json.dumps(times)])


if __name__ == "__main__":
    main()
