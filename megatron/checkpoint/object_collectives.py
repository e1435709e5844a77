"""Collectives on Python objects, with errors that are raised on all ranks or on none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from megatron.mpu.mesh import Axis

_T = TypeVar("_T")


@contextmanager
def failing_together(ranks: Axis, kind: type[Exception]) -> Iterator[None]:
    """Raise the lowest rank's error on all ranks, if the block raises that kind on any."""
    own = None
    try:
        yield
    except kind as error:
        own = error
    # Gathering costs more in a larger job, so it waits until some rank has failed.
    if ranks.sum_(torch.tensor(int(own is not None))):
        raise next(error for error in ranks.all_gather_object(own) if error is not None)


def from_first(ranks: Axis, action: Callable[[], _T]) -> _T:
    """Run `action` on rank 0, and broadcast its result or its error."""
    with failing_together(ranks, Exception):
        objects = [action() if ranks.rank == 0 else None]
    if ranks.size > 1:
        dist.broadcast_object_list(objects, group=ranks.group, group_src=0)
    return objects[0]  # type: ignore[return-value]


def gather_at_first(ranks: Axis, value: _T) -> list[_T]:
    """Gather the values on rank 0. The other ranks get an empty list."""
    values = [value] * (ranks.size if ranks.rank == 0 else 0)
    if ranks.size > 1:
        dist.gather_object(value, values or None, group=ranks.group, group_dst=0)
    return values
