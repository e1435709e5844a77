"""Steps that the ranks take together, and that fail on all of them or on none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from megatron.mpu.mesh import Axis

_T = TypeVar("_T")


@contextmanager
def failing_together(ranks: Axis, kind: type[Exception]) -> Iterator[None]:
    """If the block raises that kind of error on any rank, all raise the lowest rank's."""
    own = None
    try:
        yield
    except kind as error:
        own = error
    # Gathering costs more in a larger job, so it waits until there is something to tell.
    if ranks.sum_(torch.tensor(int(own is not None))):
        raise next(error for error in ranks.all_gather_object(own) if error is not None)


def from_first(ranks: Axis, action: Callable[[], _T]) -> _T:
    """Rank 0 does it, and all get its result or its error."""
    with failing_together(ranks, Exception):
        parcel = [action() if ranks.rank == 0 else None]
    if ranks.size > 1:
        dist.broadcast_object_list(parcel, group=ranks.group, group_src=0)
    return parcel[0]  # type: ignore[return-value]


def gather_at_first(ranks: Axis, value: _T) -> list[_T]:
    """Empty on the other ranks."""
    values = [value] * (ranks.size if ranks.rank == 0 else 0)
    if ranks.size > 1:
        dist.gather_object(value, values or None, group=ranks.group, group_dst=0)
    return values
