"""Checking and timing the Triton norm, rotary and activation kernels on random inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.backends import DTYPES, backend_of
from megatron.config import Config, ModelConfig
from megatron.fused_kernels import FUSED_ACTIVATIONS, activate, add_and_norm, rotate, tuner
from megatron.mpu import Mesh

_CHECKED_TOKENS = 64
_MICRO_BATCHES = 4
"""How many are timed in one call, since in a block the matmuls hide the cost of a launch."""
_MOST_VALUES = 2**27
_FUSION_HANDICAP = 1.1
"""The factor on Triton's time: the compiler also fuses its kernel with neighbouring ops."""


class Operation(NamedTuple):
    """A function that has a Triton kernel, and the shapes of its inputs."""

    function: Callable[..., Any]
    """Takes the tensors below, in that order, and `fused`."""
    per_token: list[tuple[int, ...]]
    """The shape of one token of each activation."""
    weights: list[int]
    """The length of each parameter."""
    tables: tuple[int, ...] = ()
    """The width of each per-token input without a gradient."""


def operations_of(model: ModelConfig, tensor_ranks: int) -> dict[str, Operation]:
    """The model's operations that have a Triton kernel, by their names in `fused_kernels`."""

    def norm(x: Tensor, branch: Tensor, *weights: Tensor, fused: bool) -> tuple[Tensor, Tensor]:
        gain, bias, *_ = (*weights, None, None)
        return add_and_norm(x, branch, gain, bias, epsilon, centred, fused)

    def activation(x: Tensor, bias: Tensor | None = None, *, fused: bool) -> Tensor:
        return activate(x, bias, function, gated, fused)

    epsilon, centred = model.norm_epsilon, model.norm_kind != "rmsnorm"
    function, gated, hidden = model.activation_function, model.gated, model.hidden_size
    found = {}
    if model.norm_kind != "scalenorm":
        count = (model.norm_kind != "non_parametric_layernorm") + model.norm_bias
        found["norm"] = Operation(norm, [(hidden,), (hidden,)], [hidden] * count)
    if model.pos_emb == "rotary" and model.has_attention:
        heads, half = model.num_attention_heads // tensor_ranks, model.rotary_width // 2
        found["rotary"] = Operation(rotate, [(heads, model.head_width)], [], (half, half))
    if function in FUSED_ACTIVATIONS:
        width = model.ffn_width // tensor_ranks * (1 + gated)
        found["activation"] = Operation(activation, [(width,)], [width] * model.use_bias_in_mlp)
    return found


def seconds_of(
    operation: Operation,
    config: Config,
    mesh: Mesh,
    device: torch.device,
    compiled: bool,
    kernel: str,
) -> float:
    """Time both passes. `kernel` is `triton`, which is checked first, or the reference's name."""
    dtype, fused = DTYPES[config.precision.compute], kernel == "triton"
    function: Callable[..., Any] = partial(operation.function, fused=fused)
    if fused:
        inputs = _inputs(operation, _CHECKED_TOKENS, dtype, device)
        exact = [x.detach().float().requires_grad_(x.requires_grad) for x in inputs]
        expected = _both_passes(partial(operation.function, fused=False), exact)
        tuner.check(_both_passes(function, inputs), expected)
    micro = config.training.train_micro_batch_size_per_gpu
    tokens = _MOST_VALUES // torch.Size(operation.per_token[0]).numel()
    if isinstance(micro, int):
        tokens = min(tokens, _MICRO_BATCHES * micro * config.seq_length // mesh.context.size)
    if compiled:
        function = backend_of(device.type).compile(function)
    inputs = _inputs(operation, tokens, dtype, device)
    seconds = tuner.seconds_of(partial(_both_passes, function, inputs), device)
    return seconds * (_FUSION_HANDICAP if fused and compiled else 1)


def _inputs(
    operation: Operation, tokens: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    shapes = [(1, tokens, *shape) for shape in operation.per_token]
    shapes += [(length,) for length in operation.weights]
    trained = [draw(shape, dtype=dtype).requires_grad_() for shape in shapes]
    return trained + [draw((1, tokens, 1, width)) for width in operation.tables]


def _both_passes(function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = [y.detach() for y in outputs]
    return [
        *results,
        *torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], results),
    ]
