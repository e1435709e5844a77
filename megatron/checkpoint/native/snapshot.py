"""The copy in host memory that a save is written from, while training goes on."""

import math
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.backends import backend_of
from megatron.checkpoint.native.format import block_key
from megatron.checkpoint.native.tensor_file import Entry
from megatron.checkpoint.state import OwnedBlock

_FEWEST_VALUES_IN_A_PIECE = 2**16


class HostBlock(NamedTuple):
    """A block of a global tensor, copied to host memory."""

    name: str
    whole_shape: tuple[int, ...]
    offsets: list[int]
    entry: Entry
    pieces: list[Tensor]
    """The block's values, as consecutive flat tensors."""

    @classmethod
    def like(cls, block: OwnedBlock, pieces: list[Tensor]) -> "HostBlock":
        key, values = block_key(block.name, block.offsets), block.values
        entry = Entry(key, tuple(values.shape), values.dtype)
        return cls(block.name, block.shape, block.offsets, entry, pieces)

    def is_finite(self) -> bool:
        extremes = (bound for piece in self.pieces if len(piece) for bound in piece.aminmax())
        return all(map(math.isfinite, extremes))


class Snapshot:
    """Host buffers that every save reuses: fresh pages cost several times more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._backend = backend_of(device.type)
        # PyTorch reuses streams from a pool. Those of a CUDA graph's capture have priority 0.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._memory: dict[Entry, list[Tensor]] = {}

    def reserve(self, blocks: Iterable[OwnedBlock]) -> None:
        for block in blocks:
            self._buffer_for(block)

    def touch(self) -> None:
        """Make the system allocate the pages now. This overwrites the last copy."""
        for pieces in self._memory.values():
            for piece in pieces:
                piece.zero_()

    def start(self, blocks: Iterable[OwnedBlock], thread: Executor) -> Future[list[HostBlock]]:
        """Copy `blocks` after the work queued so far, overlapping later work if possible."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            return thread.submit(self._take_on_own_stream, blocks)
        if self._backend.name == "cpu":
            return thread.submit(self.take, blocks)
        copy: Future[list[HostBlock]] = Future()
        copy.set_result(self.take(blocks))
        self._backend.synchronize()
        return copy

    def take(self, blocks: Iterable[OwnedBlock]) -> list[HostBlock]:
        copies = []
        for block in blocks:
            copies.append(copy := self._buffer_for(block))
            parts = [block.values]
            if len(copy.pieces) > 1:
                parts = [*block.values.reshape(-1).split([len(piece) for piece in copy.pieces])]
            for piece, part in zip(copy.pieces, parts, strict=True):
                # Blocking, so that no memory is freed while another stream still reads it.
                piece.view(part.shape).copy_(part)
        return copies

    def _take_on_own_stream(self, blocks: Iterable[OwnedBlock]) -> list[HostBlock]:
        assert self._stream is not None
        torch.cuda.set_device(self._stream.device)  # a new thread would open a context on GPU 0
        with torch.cuda.stream(self._stream):
            return self.take(blocks)

    def _buffer_for(self, block: OwnedBlock) -> HostBlock:
        buffer = HostBlock.like(block, [])
        if buffer.entry not in self._memory:
            pins, count = self._backend.pins_memory, block.values.numel()
            self._memory[buffer.entry] = [
                torch.empty(length, dtype=buffer.entry.dtype, device="cpu", pin_memory=pins)
                for length in (powers_of_two_in(count) if pins else [count])
            ]
        return buffer._replace(pieces=self._memory[buffer.entry])


def powers_of_two_in(count: int) -> list[int]:
    """Split `count` into powers of two and a rest: PyTorch rounds pinned allocations up to one."""
    rest = count % _FEWEST_VALUES_IN_A_PIECE
    powers = [1 << bit for bit in reversed(range(count.bit_length())) if (count - rest) >> bit & 1]
    return powers + [rest] * bool(rest or not powers)
