"""A step's forward and backward passes. The only user of `torch.distributed.pipelining`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import P2POp
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from megatron.engines.sharded_model import ShardedModel
from megatron.model import Context


class _StageModule(nn.Module):
    """Finds each micro-batch's context.

    It also hides FSDP from the stage, which would keep whole weights and gradients all step.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.contexts: list[Context] = []

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        return self.model(x, context=self.contexts[int(index)])  # `index` is on the host


class _Stage(PipelineStage):
    """PyTorch keeps two receive buffers for every micro-batch. Here only live ones have memory."""

    def __init__(self, *args: Any, before_backward: Callable[[int], None], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._before_backward = before_backward
        self._buffers: dict[int, list[Tensor]] = defaultdict(list)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        return self._with_memory(fwd_chunk_id, super().get_fwd_recv_ops(fwd_chunk_id))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        return self._with_memory(bwd_chunk_id, super().get_bwd_recv_ops(bwd_chunk_id))

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self._before_backward(bwd_chunk_id)
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        for buffer in self._buffers.pop(bwd_chunk_id, ()):
            buffer.untyped_storage().resize_(0)

    def _with_memory(self, index: int, receives: list[P2POp]) -> list[P2POp]:
        for buffer in (receive.tensor for receive in receives):
            if buffer.untyped_storage().nbytes() == 0:
                buffer.untyped_storage().resize_(buffer.nbytes)
            self._buffers[index].append(buffer)
        return receives


class Pipeline:
    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self._module = _StageModule(model.module)
        self._shape: tuple[int, ...] = ()

    def run(self, contexts: list[Context]) -> None:
        tokens = torch.cat([context.tokens for context in contexts])
        # A stage receives into buffers of fixed shape, unchecked.
        if self._shape != (len(contexts), *tokens.shape):
            self._shape = (len(contexts), *tokens.shape)
            self._schedule = self._build_schedule(contexts[0].tokens, len(contexts))
        self._module.contexts = contexts
        scales = torch.stack([context.gradient_scale for context in contexts])  # type: ignore[misc]
        self._schedule.step(
            *([tokens] if self._model.mesh.is_first_stage else []),
            index=torch.arange(len(contexts)),
            target=scales,
            return_outputs=False,
        )
        self._module.contexts = []

    def _build_schedule(self, tokens: Tensor, count: int) -> Schedule1F1B | ScheduleGPipe:
        model, mesh = self._model, self._model.mesh
        states = torch.empty(
            model.state_shape(tokens), dtype=model.dtype, device="meta", requires_grad=True
        )
        loss = torch.empty((), device="meta", requires_grad=True)
        zero = model.zero
        assert zero is not None
        stage = _Stage(
            self._module,
            mesh.pipe.rank,
            mesh.pipe.size,
            model.device,
            # Without these, the stage finds the shapes by an extra forward pass.
            input_args=(tokens.to("meta") if mesh.is_first_stage else states,),
            output_args=(loss if mesh.is_last_stage else states,),
            group=mesh.pipe.group,
            before_backward=lambda index: zero.before_backward(index == count - 1),
        )
        # With fewer micro-batches than stages, 1F1B would be GPipe, and PyTorch refuses it.
        alternates = model.config.parallel.pipeline_schedule == "1f1b" and count >= mesh.pipe.size
        schedule = Schedule1F1B if alternates else ScheduleGPipe
        return schedule(stage, count, loss_fn=_scale_loss, scale_grads=False)


def _scale_loss(loss: Tensor, scale: Tensor) -> Tensor:
    return loss * scale[0]
