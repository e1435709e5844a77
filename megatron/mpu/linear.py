"""A linear layer's three matmuls in training: in FP8 or not, and overlapped with collectives."""

from typing import Any, Literal

import torch
from torch import Tensor

from megatron.mpu import fp8
from megatron.mpu.fp8 import Fp8Weight
from megatron.mpu.gradient_sink import GradientSink, add_weight_gradient
from megatron.mpu.matmul import Operand, matmul
from megatron.mpu.mesh import ALONE
from megatron.mpu.overlap import all_gather_mm, mm_reduce
from megatron.mpu.tensor_parallel import TensorParallel, unaliased

Collective = Literal["enter", "leave"] | None
"""`TensorParallel.enter` before the matmul, or `leave` after it. Each is the other's gradient."""
_IN_BACKWARD: dict[Collective, Collective] = {"enter": "leave", "leave": "enter", None: None}


def linear(
    x: Tensor,
    weight: Tensor,
    addend: Tensor | None = None,
    *,
    sink: GradientSink | None = None,
    in_fp8: bool = False,
    fp8_weight: Fp8Weight | None = None,
    parallel: TensorParallel | None = None,
    collective: Collective = None,
    returns_input: bool = False,
    regathers: bool = False,
) -> Any:
    """`x @ weight.T + addend`, where `addend` is a bias or, with `leave`, another partial result.

    Without an `fp8_weight`, FP8 casts the weight in each pass. With `returns_input`, a second
    result is `parallel.enter(x)`. With `regathers`, the backward pass all-gathers `x` again.
    """
    return _Linear.apply(
        x,
        weight.detach() if sink else weight,
        addend,
        sink.anchor if sink else None,
        sink.total if sink else None,
        *(fp8_weight or (None, None, None)),
        in_fp8,
        parallel,
        collective,
        returns_input,
        regathers,
    )


def _gathers(parallel: TensorParallel | None, collective: Collective) -> bool:
    return parallel is not None and collective == "enter" and parallel.sequence


def _operand(
    x: Tensor, dtype: torch.dtype | None, parallel: Any, collective: Collective
) -> Operand:
    if dtype is None:
        return Operand(x)
    split_over = parallel.axis if _gathers(parallel, collective) else ALONE
    return fp8.cast(x, dtype, split_over).row_major()


def _multiply(
    left: Operand,
    right: Operand,
    dtype: torch.dtype,
    addend: Tensor | None,
    parallel: Any,
    collective: Collective,
    keeps_rows: bool = True,
) -> tuple[Operand, Tensor]:
    """`left` for all tokens, and the result."""
    if collective == "leave":
        options = (parallel.axis.group.group_name, parallel.sequence, parallel.fp32_allreduce)
        return left, mm_reduce(*left, *right, addend, dtype, *options)
    if not _gathers(parallel, collective):
        return left, matmul(left, right, dtype, addend)
    # After an FP8 matmul the addend is added out here, where the compiler fuses it into a kernel.
    bias, later = (addend, None) if left.scale is None else (None, addend)
    group = parallel.axis.group.group_name
    gathered, result = all_gather_mm(*left, *right, bias, dtype, group, keeps_rows)
    return Operand(gathered, left.scale), result if later is None else result + later


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        addend: Tensor | None,
        anchor: Tensor | None,
        total: Tensor | None,
        fp8_values: Any,
        fp8_transposed: Any,
        fp8_scale: Any,
        in_fp8: bool,
        parallel: TensorParallel | None,
        collective: Collective,
        returns_input: bool,
        regathers: bool,
    ) -> Any:
        own = _operand(x, fp8.E4M3 if in_fp8 else None, parallel, collective)
        if fp8_values is not None:
            right, for_backward = Operand(fp8_values.T, fp8_scale), (fp8_transposed.T, fp8_scale)
        else:  # An FP8 copy for each live micro-batch would cost more than casting again.
            right = (fp8.cast(weight, fp8.E4M3) if in_fp8 else Operand(weight)).transposed()
            for_backward = (weight, None)
        keeps_rows = returns_input or not regathers
        inputs, result = _multiply(own, right, x.dtype, addend, parallel, collective, keeps_rows)

        ctx.regathers = not keeps_rows and _gathers(parallel, collective)
        ctx.in_fp8, ctx.parallel, ctx.collective = in_fp8, parallel, collective
        ctx.has_addend = addend is not None
        kept: tuple[Tensor | None, ...] = (None, None)
        if total is not None or ctx.needs_input_grad[1]:
            kept = own if ctx.regathers else inputs.column_major()
        ctx.save_for_backward(total, *for_backward, *kept)
        if not returns_input:
            return result
        return result, inputs.unscaled(x.dtype) if _gathers(parallel, collective) else unaliased(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, of_input: Tensor | None = None) -> tuple[Any, ...]:
        total, weight, weight_scale, x, x_scale = ctx.saved_tensors
        dtype, parallel, collective = gradient.dtype, ctx.parallel, _IN_BACKWARD[ctx.collective]
        right = Operand(weight, weight_scale)
        if ctx.in_fp8 and weight_scale is None:
            right = fp8.cast(weight, fp8.E4M3).column_major()
        own = _operand(gradient, fp8.E5M2 if ctx.in_fp8 else None, parallel, collective)
        outputs, of_x = _multiply(own, right, dtype, of_input, parallel, collective)

        of_weight = of_addend = of_anchor = None
        if ctx.has_addend and ctx.collective != "leave":
            of_addend = gradient.sum(0)
        elif ctx.has_addend:
            of_addend = outputs.unscaled(dtype) if _gathers(parallel, collective) else gradient
        if x is not None:
            if ctx.regathers:  # FP8 goes as bytes, which gloo can send
                x = parallel.gather_tokens(x if x_scale is None else x.view(torch.uint8)).view(
                    x.dtype
                )
            operands = outputs.transposed().row_major(), Operand(x, x_scale).column_major()
            if total is None:
                of_weight = matmul(*operands, dtype)
            else:
                of_anchor = add_weight_gradient(total, *operands[0], *operands[1])
        return of_x, of_weight, of_addend, of_anchor, *[None] * 9
