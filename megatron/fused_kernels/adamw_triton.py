"""Unscaling, clipping, AdamW and the low-precision copy of many tensors, in one launch.

Its reference is `torch.optim.AdamW`, followed by a cast.
"""

import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Four values for each thread: one wide load of each operand, in few registers.
_BLOCK = 1024
_WARPS = 8
_COPY_TYPES = {
    None: None,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
}


class Operands(NamedTuple):
    """Contiguous tensors of one size. All but the copy are fp32."""

    weight: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    copy: Tensor | None


@triton.jit
def _pointers(
    address: tl.tensor, TYPE: tl.constexpr, at: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    start = address.to(tl.pointer_type(TYPE))
    if WIDE:
        start = tl.multiple_of(start, 16)
    return start + at


@triton.jit
def _update(
    addresses: tl.tuple,
    factors: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    COPY: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    divisor, decay, step_size, correction, share1, beta2, share2, epsilon = factors
    weights = _pointers(addresses[0], tl.float32, at, WIDE)
    firsts = _pointers(addresses[2], tl.float32, at, WIDE)
    seconds = _pointers(addresses[3], tl.float32, at, WIDE)
    gradient = tl.load(_pointers(addresses[1], tl.float32, at, WIDE), inside) / divisor
    weight = tl.load(weights, inside)
    first = tl.load(firsts, inside)
    second = tl.load(seconds, inside)
    first += share1 * (gradient - first)
    second = beta2 * second + share2 * gradient * gradient
    weight = decay * weight - step_size * first / (tl.sqrt_rn(second) * correction + epsilon)
    tl.store(weights, weight, inside)
    tl.store(firsts, first, inside)
    tl.store(seconds, second, inside)
    if COPY is not None:
        tl.store(_pointers(addresses[4], COPY, at, WIDE), weight, inside)


@triton.jit
def adamw_kernel(
    table: tl.tensor,
    tensor_of_block: tl.tensor,
    scalars: tl.tensor,
    skip: tl.tensor,
    share1: tl.tensor,
    beta2: tl.tensor,
    share2: tl.tensor,
    epsilon: tl.tensor,
    COPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `table` is the addresses of some `Operands`, their size and their first block."""
    row = table + 7 * tl.load(tensor_of_block + tl.program_id(0))
    addresses = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    size, start = tl.load(row + 5), (tl.program_id(0) - tl.load(row + 6)) * BLOCK
    factors = (
        tl.load(scalars),
        tl.load(scalars + 1),
        tl.load(scalars + 2),
        tl.load(scalars + 3),
        share1,
        beta2,
        share2,
        epsilon,
    )
    at = start + tl.arange(0, BLOCK)
    low_bits = (addresses[0] | addresses[1] | addresses[2] | addresses[3] | addresses[4]) & 15
    if tl.load(skip) == 0:
        # Whole, aligned blocks move 16 bytes at a time.
        if (low_bits == 0) & (start + BLOCK <= size):
            _update(addresses, factors, at, None, COPY, WIDE=True)
        else:
            _update(addresses, factors, at, at < size, COPY, WIDE=False)


class AdamWLaunch:
    """The kernel's launcher, for tensors of fixed sizes whose copies have one dtype."""

    def __init__(self, sizes: list[int], copy_dtype: torch.dtype | None, device: torch.device):
        blocks = [triton.cdiv(size, _BLOCK) for size in sizes]
        self._extents = list(zip(sizes, itertools.accumulate(blocks, initial=0), strict=False))
        self._tensor_of_block = torch.repeat_interleave(torch.tensor(blocks).int()).to(device)
        self._copy_type = _COPY_TYPES[copy_dtype]
        self._table = torch.empty((len(sizes), 7), dtype=torch.int64, device=device)
        self._addresses: list[list[int]] = []

    def __call__(
        self,
        operands: list[Operands],
        group: dict[str, Any],
        rate: Tensor,
        step: Tensor,
        divisor: Tensor,
        skip: Tensor,
    ) -> None:
        """`group` has AdamW's settings. `step` counts from 1, and `rate` is in fp64."""
        self._locate(operands)
        (beta1, beta2), step = group["betas"], step.double()
        decay = 1 - rate * group["weight_decay"]
        scalars = [divisor.double(), decay, rate / (1 - beta1**step), (1 - beta2**step).rsqrt()]
        adamw_kernel[(len(self._tensor_of_block),)](
            *(self._table, self._tensor_of_block, torch.stack(scalars).float(), skip),
            *map(float, (1 - beta1, beta2, 1 - beta2, group["eps"])),
            *(self._copy_type, _BLOCK),
            num_warps=_WARPS,
        )

    def _locate(self, operands: list[Operands]) -> None:
        """Send the table again if a tensor has moved, without waiting for the device."""
        addresses = [[0 if x is None else x.data_ptr() for x in each] for each in operands]
        if addresses == self._addresses:
            return
        for each, (size, _) in zip(operands, self._extents, strict=True):
            _check(each, size, self._table.device)
        rows = [[*row, *extent] for row, extent in zip(addresses, self._extents, strict=True)]
        table = torch.tensor(rows, dtype=torch.int64, pin_memory=self._table.is_cuda)
        self._table.copy_(table, non_blocking=True)
        self._addresses = addresses


def _check(operands: Operands, size: int, device: torch.device) -> None:
    """Refuse a wrong dtype, size, device or layout. The kernel sees only addresses."""
    for name, x in operands._asdict().items():
        if name == "copy" and x is None:
            continue
        wrong_type = name != "copy" and x.dtype != torch.float32
        if wrong_type or x.numel() != size or x.device != device or not x.is_contiguous():
            raise ValueError(
                f"AdamW cannot use a {name} of {x.dtype} on {x.device} with shape "
                f"{tuple(x.shape)} and strides {x.stride()}"
            )
