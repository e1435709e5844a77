"""ZeRO 0 and 1 on fixed buffers, with collectives that work in place."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.config import Config
from megatron.engines.zero.base import Zero, rows_per_rank
from megatron.model import Transformer
from megatron.model.embedding import Embedding
from megatron.mpu import ALONE, Axis, Mesh, ParamSpec, Shard, declared_parameters
from megatron.mpu.gradient_sink import GradientSink
from megatron.mpu.layers import WeightedLayer
from megatron.mpu.mesh import all_gather, reduce_scatter
from megatron.mpu.parameters import Declared

# Reductions that may be in flight before the oldest is waited for: about two blocks' worth.
_REDUCTIONS_IN_FLIGHT = 8


class _Buffer:
    """Unsharded weights and gradients, padded to split evenly over `within`."""

    def __init__(self, weights: Tensor, dtype: torch.dtype, within: Axis, across: Axis) -> None:
        self.weights = weights
        self.gradients = torch.zeros_like(weights, dtype=dtype)
        self.within, self.across = within, across
        self._work: dist.Work | None = None

    def own(self, whole: Tensor) -> Tensor:
        rows = self.within.share(len(whole))  # `chunk` would make a view for every rank
        return whole[rows.start : rows.stop]

    def start_all_gather(self) -> None:
        self._start(all_gather, self.within, self.weights, self.own(self.weights))

    def start_reduce_scatter(self) -> None:
        self._start(reduce_scatter, self.within, self.own(self.gradients), self.gradients)

    def start_all_reduce(self) -> None:
        self._start(dist.all_reduce, self.across, self.own(self.gradients))

    def _start(self, collective: Callable[..., Any], axis: Axis, *tensors: Tensor) -> None:
        self.wait()
        if axis.size > 1:
            self._work = collective(*tensors, group=axis.group, async_op=True)

    def wait(self) -> None:
        if self._work:
            self._work.wait()
        self._work = None


class ResidentZero(Zero):
    """ZeRO 0 and 1 with overlapped collectives.

    A weight's reduction starts once its gradient is complete. A layer waits only for its weights.
    """

    def __init__(
        self, model: Transformer, config: Config, mesh: Mesh, device: torch.device
    ) -> None:
        super().__init__(config, device)
        self._splits = config.parallel.zero_optimization.stage > 0
        self._mesh = mesh
        self._buffers: list[_Buffer] = []
        self._own_gradients: dict[Shard, Tensor] = {}
        self._unreduced: dict[_Buffer, None] = {}
        self._reducing: deque[_Buffer] = deque()
        self._is_last = False
        self._is_stale = True

        layer_of = {module: layer for layer in model.sequential for module in layer.modules()}
        needs: dict[nn.Module, list[_Buffer]] = {layer: [] for layer in model.sequential}
        trained = []
        for declared in declared_parameters(model):
            if declared.tensor.requires_grad:
                trained.append(declared)
                continue
            zeros = torch.zeros(declared.spec.local_shape, dtype=self._compute_dtype, device=device)
            setattr(declared.owner, declared.attribute, nn.Parameter(zeros, requires_grad=False))
            self.parameters[declared.unsharded(mesh)] = declared.tensor
        places = self._allocate([declared.spec for declared in trained])
        for declared, (buffer, rows) in zip(trained, places, strict=True):
            layer = layer_of.get(declared.owner)
            for user in [layer] if layer is not None else needs:
                needs[user].append(buffer)
            # Other layers, or other parameters, may still add to these buffers.
            is_shared = layer is None or isinstance(layer, Embedding) or _is_vector(declared.spec)
            self._install(declared, buffer, rows, overlaps=not is_shared)
        for layer, buffers in needs.items():
            layer.register_forward_pre_hook(lambda *_, needed=buffers: self.await_weights(needed))

    def after_update(self) -> None:
        self._is_stale = True

    def await_weights(self, buffers: list[_Buffer] | None = None) -> None:
        """Wait for the all-gather of `buffers`, by default of all."""
        if self._is_stale:
            self._is_stale = False
            self._copy_first_masters()
            for buffer in self._buffers:
                buffer.start_all_gather()
        for buffer in self._buffers if buffers is None else buffers:
            buffer.wait()

    def begin_step(self) -> None:
        if self._buffers:  # a pipeline rank may have frozen weights only
            torch._foreach_zero_([buffer.gradients for buffer in self._buffers])
        self._unreduced = dict.fromkeys(self._buffers)
        self._is_last = False

    def before_backward(self, is_last: bool) -> None:
        self._is_last = is_last

    def finish_backward(self) -> dict[Shard, Tensor]:
        for buffer in reversed([*self._unreduced]):
            self._start_reduction(buffer)
        while self._reducing:
            self._reducing.popleft().start_all_reduce()
        for buffer in self._buffers:
            buffer.wait()
        return {shard: gradient.float() for shard, gradient in self._own_gradients.items()}

    def _allocate(self, specs: list[ParamSpec]) -> list[tuple[_Buffer, slice]]:
        """Each parameter's buffer and its rows there. Vectors are too small to send one by one."""
        # Compiled kernels want each vector to start on a multiple of 16 bytes.
        room = [8 * math.ceil(s.local_shape[0] / 8) * _is_vector(s) for s in specs]
        if any(map(_is_vector, specs)):
            vectors = self._new_buffer((sum(room),), ALONE, self._mesh.replicas.all)
        places, start = [], 0
        for spec, length in zip(specs, room, strict=True):
            rows, *columns = spec.local_shape
            if _is_vector(spec):
                places.append((vectors, slice(start, start + rows)))
                start += length
                continue
            replicas = self._mesh.replicas_of(spec.is_expert)
            within, across = replicas.within, replicas.across
            if not self._splits:
                within, across = ALONE, replicas.all
            shape = (rows_per_rank(spec, within) * within.size, *columns)
            places.append((self._new_buffer(shape, within, across), slice(0, rows)))
        return places

    def _new_buffer(self, shape: tuple[int, ...], within: Axis, across: Axis) -> _Buffer:
        weights = torch.zeros(shape, dtype=self._compute_dtype, device=self._device)
        self._buffers.append(_Buffer(weights, self._gradient_dtype, within, across))
        return self._buffers[-1]

    def _install(self, declared: Declared, buffer: _Buffer, rows: slice, overlaps: bool) -> None:
        _, owner, attribute, spec = declared
        weights, total = buffer.weights[rows].data, buffer.gradients[rows].data
        parameter = nn.Parameter(weights)
        owner.register_parameter(attribute, parameter)
        count = rows_per_rank(spec, buffer.within)
        own = slice(count * buffer.within.rank, count * (buffer.within.rank + 1))
        shard = self._add_shard(declared, weights[own], buffer.within, buffer.across)
        self._own_gradients[shard] = total[own]

        when_whole = buffer if overlaps else None
        parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, when_whole, total))
        # In half precision, adding a token or a chunk of tokens at a time would round too often.
        if (
            isinstance(owner, WeightedLayer)
            and attribute in owner.MATRICES
            and total.dtype == torch.float32
            and backend_of(self._device.type).compiles_own_operators
        ):
            sink = owner.sinks[attribute] = GradientSink(total)
            hook = partial(self._on_gradient, when_whole, None)
            sink.anchor.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, buffer: _Buffer | None, total: Tensor | None, leaf: Tensor) -> None:
        if leaf.grad is None:  # a compiled graph calls the hooks of all its inputs
            return
        if total is not None:
            total.add_(leaf.grad)
        leaf.grad = None
        if buffer and self._is_last:
            self._start_reduction(buffer)

    def _start_reduction(self, buffer: _Buffer) -> None:
        del self._unreduced[buffer]
        buffer.start_reduce_scatter()
        self._reducing.append(buffer)
        if len(self._reducing) > _REDUCTIONS_IN_FLIGHT * (buffer.within.size > 1):
            self._reducing.popleft().start_all_reduce()


def _is_vector(spec: ParamSpec) -> bool:
    return len(spec.shape) == 1 and not spec.is_expert
