"""Linear and embedding layers whose weights are split over the tensor ranks, and their adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.mpu.fp8 import Fp8Weight, fits_fp8
from megatron.mpu.gradient_sink import GradientSink
from megatron.mpu.linear import Collective, linear
from megatron.mpu.mesh import ALONE, Axis
from megatron.mpu.parameters import ShardedModule
from megatron.mpu.sharding import ParamSpec, Piece
from megatron.mpu.tensor_parallel import TensorParallel


class WeightedLayer(ShardedModule):
    """A layer whose `MATRICES` take their gradients in place, if the engine gives it `sinks`."""

    MATRICES: tuple[str, ...] = ("weight",)

    def __init__(self) -> None:
        super().__init__()
        self.sinks: dict[str, GradientSink] = {}
        self.fp8_weights: dict[str, Fp8Weight] = {}
        """The engine's copies of `fp8_matrices`. Without one, each pass casts the weight."""

    @property
    def active_sink(self) -> GradientSink | None:
        return self.sink_of("weight")

    def sink_of(self, matrix: str) -> GradientSink | None:
        return self.sinks.get(matrix) if torch.is_grad_enabled() else None

    def fp8_matrices(self) -> dict[str, Tensor]:
        """The weights that are multiplied in FP8, by name, each as [..., outputs, inputs]."""
        return {}


class ParallelLinear(WeightedLayer):
    """The base of the column-parallel and the row-parallel layer."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, parallel: TensorParallel) -> None:
        super().__init__()
        self.parallel = parallel
        self.fp8 = False
        """Train with FP8 matmuls, wherever the shapes allow."""
        self.overlaps = False
        """Train with the tensor-parallel collectives overlapping the matmuls."""
        self.regathers = False
        """When overlapping, all-gather the input again in the backward pass, to save memory."""
        self.lora: Adapters | None = None

    @property
    def splits_evenly(self) -> bool:
        spec, ranks = self.param_specs["weight"], self.parallel.axis.size
        return spec.shape[spec.dim] == sum(
            len(piece.indices) * ranks // piece.copies.size for piece in spec.pieces
        )

    def fp8_matrices(self) -> dict[str, Tensor]:
        fits = fits_fp8(*self.param_specs["weight"].local_shape)  # ZeRO may have split the weight
        return {"weight": self.weight} if self.fp8 and fits else {}

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """This rank's matmul, with no collective."""
        if self.active_sink or (self.fp8 and self._is_fp8(len(x))):
            output = self._linear(x, bias, len(x))
        else:
            output = F.linear(x, self.weight, bias)
        return output if self.lora is None else self.lora(x, output)

    def _is_fp8(self, tokens: int) -> bool:
        return self.fp8 and self.training and fits_fp8(tokens, *self.weight.shape)

    def _linear(
        self, x: Tensor, addend: Tensor | None, tokens: int, collective: Collective = None
    ) -> Any:
        in_fp8 = self._is_fp8(tokens)
        return linear(
            x,
            self.weight,
            addend,
            sink=self.active_sink,
            in_fp8=in_fp8,
            fp8_weight=self.fp8_weights.get("weight") if in_fp8 else None,
            parallel=self.parallel,
            collective=collective,
            returns_input=collective == "enter" and self.lora is not None,
            regathers=self.regathers,
        )


class ColumnParallelLinear(ParallelLinear):
    """A linear layer that computes this rank's output features, for all tokens.

    A matrix that fuses several projections names its rank's rows of each in `pieces`.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        parallel: TensorParallel,
        bias: bool = True,
        pieces: Sequence[Piece] = (),
    ) -> None:
        super().__init__(parallel)
        rows = tuple(pieces) or (Piece(parallel.axis.share(output_size)),)
        self.declare("weight", ParamSpec((output_size, input_size), "input", rows, role="matrix"))
        self.declare(
            "bias", ParamSpec((output_size,), "zeros", rows, role="bias") if bias else None
        )

    def forward(self, x: Tensor, with_bias: bool = True) -> Tensor:
        bias, parallel = self.bias if with_bias else None, self.parallel
        if not (self.overlaps and self.training):
            return self.matmul(parallel.enter(x), bias)
        tokens = len(x) * (parallel.axis.size if parallel.sequence else 1)
        if self.lora is None:
            return self._linear(x, bias, tokens, "enter")
        output, entered = self._linear(x, bias, tokens, "enter")
        return self.lora(entered, output)


class RowParallelLinear(ParallelLinear):
    """A linear layer on this rank's input features, whose output is all-reduced."""

    def __init__(
        self, input_size: int, output_size: int, parallel: TensorParallel, bias: bool = True
    ) -> None:
        super().__init__(parallel)
        axis, shape = parallel.axis, (output_size, input_size)
        self.declare("weight", ParamSpec.split(shape, "output", axis, dim=1, role="matrix"))
        whole_bias = ParamSpec.replicated(shape[:1], "zeros", axis, parallel.sequence, role="bias")
        self.declare("bias", whole_bias if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.parallel.axis.size == 1:
            return self.matmul(x, self.bias)
        reduced = self.reduced_matmul(x)
        return reduced if self.bias is None else reduced + self.bias

    def reduced_matmul(self, x: Tensor, partial: Tensor | None = None) -> Tensor:
        """The output without the bias. Another layer's `partial` joins the same collective."""
        if not (self.overlaps and self.training):
            output = self.matmul(x)
            return self.parallel.leave(output if partial is None else partial + output)
        if self.lora is not None:
            partial = self.lora(x, partial)
        return self._linear(x, partial, len(x), "leave")


class VocabParallelEmbedding(WeightedLayer):
    """An embedding split by vocabulary. Shares may differ in length, so no row is padding."""

    weight: Tensor

    def __init__(
        self, vocab_size: int, width: int, parallel: TensorParallel, stages: Axis = ALONE
    ) -> None:
        super().__init__()
        self.parallel = parallel
        self.ids = parallel.axis.share(vocab_size)
        spec = ParamSpec.split((vocab_size, width), "input", parallel.axis, role="embedding")
        self.declare("weight", replace(spec, stages=stages))

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self._look_up(tokens)
        if torch.is_grad_enabled() and not rows.requires_grad:
            # Frozen. Still, each pipeline stage needs a backward pass, and all blocks one graph.
            rows = rows.detach().requires_grad_()
        return rows

    def _look_up(self, tokens: Tensor) -> Tensor:
        look_up = sink.embedding if (sink := self.active_sink) else F.embedding
        if self.parallel.axis.size == 1:
            return look_up(tokens, self.weight)
        own = tokens - backend_of(tokens.device.type).operand(self.ids.start, tokens.device)
        elsewhere = (own < 0) | (own >= len(self.ids))
        rows = look_up(own.masked_fill(elsewhere, 0), self.weight)
        return self.parallel.leave(rows.masked_fill(elsewhere.unsqueeze(-1), 0))


class Adapter(ShardedModule):
    """One adapter: `b @ a`, added to global `rows` of `matrix` that no piece may straddle.

    One factor is split as the matrix is, and every tensor rank holds the other. So a pass needs no
    collective for them: the other's gradient is all-reduced once a step.
    """

    a: Tensor
    b: Tensor

    def __init__(self, matrix: ParamSpec, rows: range, rank: int, axis: Axis) -> None:
        super().__init__()
        a_shape, b_shape = (rank, matrix.shape[1]), (len(rows), rank)
        rows_above = 0
        if matrix.dim == 0:
            pieces = tuple(
                replace(p, indices=range(p.indices.start - rows.start, p.indices.stop - rows.start))
                for p in matrix.pieces
                if p.indices.start in rows
            )
            a = ParamSpec.replicated(a_shape, "fan_in_uniform", axis, partial=True)
            b = ParamSpec(b_shape, "zeros", pieces)
            rows_above = sum(len(p.indices) for p in matrix.pieces if p.indices.start < rows.start)
        else:
            a = ParamSpec(a_shape, "fan_in_uniform", matrix.pieces, dim=1)
            b = ParamSpec.replicated(b_shape, "zeros", axis, partial=True)
        self.declare("a", replace(a, role="adapter"))
        self.declare("b", replace(b, role="adapter"))
        self.margins = (rows_above, matrix.local_shape[0] - rows_above - b.local_shape[0])
        """This rank's rows of the matrix above and below those of `b`."""

    def b_for_all_rows(self) -> Tensor:
        return F.pad(self.b, (0, 0, *self.margins)) if any(self.margins) else self.b


class Adapters(nn.Module):
    """A layer's adapters, by name. However many there are, they take two matmuls."""

    def __init__(self, adapters: Mapping[str, Adapter], scale: float) -> None:
        super().__init__()
        self.scale = scale
        self._in_order = list(adapters.values())
        for name, adapter in adapters.items():
            self.add_module(name, adapter)

    def forward(self, x: Tensor, output: Tensor | None) -> Tensor:
        """The adapters' result for `x`, added to `output` if there is one."""
        a = _joined([adapter.a for adapter in self._in_order], dim=0)
        b = _joined([adapter.b_for_all_rows() for adapter in self._in_order], dim=1)
        low_rank = F.linear(x, a) * self.scale
        return F.linear(low_rank, b) if output is None else torch.addmm(output, low_rank, b.T)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
