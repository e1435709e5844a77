"""Tensor-parallel collectives that overlap the matmul before or after them.

The tokens are cut into pieces, and one piece is sent while another is multiplied. Each function is
a custom operator, so a compiled block runs it in the same order as an eager one.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from megatron.mpu import symmetric_memory
from megatron.mpu.matmul import Operand, matmul
from megatron.mpu.mesh import Axis, all_gather
from megatron.mpu.tensor_parallel import TensorParallel

MIN_GPU_ROWS = 256
"""A piece with fewer tokens would leave most of a GPU idle, so the matmul is then not cut."""
# An all-reduce is cut in two, or in four if each piece then still has this many tokens.
_LARGE_PIECE_ROWS = 1024


def _axis_named(group: str) -> Axis:
    return Axis.of(_resolve_process_group(group))  # type: ignore[arg-type]


def _is_worth_cutting(x: Tensor, piece_rows: int) -> bool:
    return piece_rows >= (MIN_GPU_ROWS if x.is_cuda else 1)


@torch.library.custom_op("deepy::all_gather_mm", mutates_args=())
def all_gather_mm(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    group: str,
    keeps_rows: bool,
) -> tuple[Tensor, Tensor]:
    """All ranks' rows of `x`, and `those @ weight + bias`. In FP8 they must share one scale.

    Without `keeps_rows` the first result is empty, so that selective checkpointing cannot keep it.
    """
    axis, right = _axis_named(group), Operand(weight, weight_scale)
    own = x.contiguous().view(torch.uint8) if x_scale is not None else x.contiguous()  # for gloo
    gathered = own.new_empty((len(x) * axis.size, x.shape[1]))
    result = x.new_empty((len(gathered), weight.shape[1]), dtype=dtype)
    results = result.chunk(axis.size)

    def multiply(piece: Tensor, rank: int) -> None:
        matmul(Operand(piece.view(x.dtype), x_scale), right, dtype, bias, out=results[rank])

    if not _is_worth_cutting(x, len(x)):
        all_gather(gathered, own, group=axis.group)
        matmul(Operand(gathered.view(x.dtype), x_scale), right, dtype, bias, out=result)
    elif symmetric_memory.is_enabled(group):
        symmetric_memory.all_gather_and_consume(own, multiply, gathered, group)
    else:
        _all_gather_and_consume(own, multiply, gathered, axis)
    return gathered.view(x.dtype) if keeps_rows else x.new_empty(0), result


@all_gather_mm.register_fake
def _(x, x_scale, weight, weight_scale, bias, dtype, group, keeps_rows):  # type: ignore[no-untyped-def]
    rows = x.shape[0] * _axis_named(group).size
    gathered = x.new_empty((rows, x.shape[1]) if keeps_rows else (0,))
    return gathered, x.new_empty((rows, weight.shape[1]), dtype=dtype)


@torch.library.custom_op("deepy::mm_reduce", mutates_args=())
def mm_reduce(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    addend: Tensor | None,
    dtype: torch.dtype,
    group: str,
    sequence: bool,
    in_fp32: bool,
) -> Tensor:
    """`TensorParallel.reduce` of `x @ weight + addend`."""
    axis, right = _axis_named(group), Operand(weight, weight_scale)
    pieces = axis.size if sequence else 4 if len(x) >= 4 * _LARGE_PIECE_ROWS else 2
    if not _is_worth_cutting(x, len(x) // pieces):
        partial = matmul(Operand(x, x_scale), right, dtype, addend)
        return TensorParallel(axis, sequence, in_fp32).reduce(partial)
    inputs = x.tensor_split(pieces)
    addends = [None] * pieces if addend is None else addend.tensor_split(pieces)

    def multiply(piece: int, out: Tensor) -> None:
        matmul(Operand(inputs[piece], x_scale), right, dtype, addends[piece], out=out)

    result = x.new_empty((len(x), weight.shape[1]), dtype=dtype)
    if not sequence:
        _produce_and_all_reduce(multiply, result, pieces, axis, torch.float32 if in_fp32 else dtype)
        return result
    if symmetric_memory.is_enabled(group):
        symmetric_memory.produce_and_all_to_all(multiply, result, group)
    else:
        _produce_and_all_to_all(multiply, result, axis)
    return result.unflatten(0, (axis.size, -1)).sum(0)  # adds in fp32, whatever the dtype


@mm_reduce.register_fake
def _(x, x_scale, weight, weight_scale, addend, dtype, group, sequence, in_fp32):  # type: ignore[no-untyped-def]
    rows = x.shape[0] // (_axis_named(group).size if sequence else 1)
    return x.new_empty((rows, weight.shape[1]), dtype=dtype)


def _all_gather_and_consume(
    own: Tensor, consume: Callable[[Tensor, int], None], gathered: Tensor, axis: Axis
) -> None:
    """Consumes this rank's piece while the others' are on their way, and each as it arrives."""
    pieces = gathered.chunk(axis.size)
    transfers = [_start_shift(own, pieces, distance, axis) for distance in range(1, axis.size)]
    consume(own, axis.rank)
    pieces[axis.rank].copy_(own)
    for source, work in transfers:
        work.wait()
        consume(pieces[source], source)


def _produce_and_all_to_all(
    produce: Callable[[int, Tensor], None], received: Tensor, axis: Axis
) -> None:
    """Sends each rank its piece while the next is produced. This rank's own comes last."""
    pieces, transfers = received.chunk(axis.size), []
    for distance in range(1, axis.size):
        outgoing = torch.empty_like(pieces[0])
        produce((axis.rank + distance) % axis.size, outgoing)
        transfers.append(_start_shift(outgoing, pieces, distance, axis))
    produce(axis.rank, pieces[axis.rank])
    for _, work in transfers:
        work.wait()


def _produce_and_all_reduce(
    produce: Callable[[int, Tensor], None],
    result: Tensor,
    pieces: int,
    axis: Axis,
    dtype: torch.dtype,
) -> None:
    """Reduces each piece, in `dtype`, while the next is produced."""
    transfers = []
    for index, piece in enumerate(result.tensor_split(pieces)):
        produce(index, piece)
        reduced = piece.to(dtype)
        transfers.append(
            (piece, reduced, dist.all_reduce(reduced, group=axis.group, async_op=True))
        )
    for piece, reduced, work in transfers:
        work.wait()
        if reduced is not piece:
            piece.copy_(reduced)


def _start_shift(
    outgoing: Tensor, by_source: tuple[Tensor, ...], distance: int, axis: Axis
) -> tuple[int, dist.Work]:
    """Send to the rank `distance` ahead, receive from the one as far behind, and return that rank.

    As an all-to-all, this is one operation on the group's own communicator, on NCCL and gloo alike.
    """
    source, target = (axis.rank - distance) % axis.size, (axis.rank + distance) % axis.size
    received, sent = (
        [len(outgoing) * (rank == peer) for rank in range(axis.size)] for peer in (source, target)
    )
    work = dist.all_to_all_single(
        by_source[source], outgoing, received, sent, group=axis.group, async_op=True
    )
    return source, work
