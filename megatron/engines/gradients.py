"""Gradient all-reduces over tensor and pipeline ranks, and the gradient norm."""

from collections import defaultdict

import torch
from torch import Tensor

from megatron.model.utils import reduce_weight_grads_from_model_parallel_region
from megatron.mpu import Axis, Piece, Shard


def gradient_of(shard: Shard) -> Tensor:
    assert shard.values.grad is not None
    return shard.values.grad


def all_reduce_copies(gradients: dict[Shard, Tensor]) -> None:
    """All-reduce the gradients of parameters that several tensor ranks or stages hold.

    Copies that each computed the whole gradient are averaged, as kernels may round differently.
    """
    copied: dict[Axis, list[Tensor]] = defaultdict(list)
    repeated: dict[Axis, list[Tensor]] = defaultdict(list)
    for shard, gradient in gradients.items():
        for piece, part in _copied_parts(shard, gradient):
            copied[piece.copies].append(part)
            if not piece.partial:
                repeated[piece.copies].append(part)
    for axis, parts in copied.items():
        flat = torch.cat([part.flatten() for part in parts])
        sums = reduce_weight_grads_from_model_parallel_region(flat, axis)
        pieces = sums.split([part.numel() for part in parts])
        torch._foreach_copy_(parts, list(map(Tensor.view_as, pieces, parts)))
    for axis, parts in repeated.items():
        torch._foreach_div_(parts, axis.size)
    for shard, gradient in gradients.items():
        if gradient.numel():
            shard.spec.stages.sum_(gradient)


def _copied_parts(shard: Shard, gradient: Tensor) -> list[tuple[Piece, Tensor]]:
    first, *others = shard.spec.pieces
    if others:
        copied = [region for region in shard.regions if region.piece.copies.size > 1]
        return [(region.piece, gradient[region.local]) for region in copied]
    # With any rows of padding, so that on XLA all replicas trace the same graph.
    return [(first, gradient)] if first.copies.size > 1 and gradient.numel() else []


def sum_of_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    """The sum of the squares of all values, as an fp64 scalar on `device`."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if tensors[0].is_cpu:
        # A CPU norm adds up in one fp32 sum, which is off by 1e-3 at the size of an embedding.
        norms = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
        return torch.cat(norms).double().square().sum().to(device)
    return torch.stack(torch._foreach_norm(tensors)).double().square().sum()
