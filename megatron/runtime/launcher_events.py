"""Events that training sends to the launcher, if `deepy.py` started it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Python 3.10 lacks it, and an agent has only the standard library
    dataclass_transform = lambda **_: lambda cls: cls  # noqa: E731

BACKGROUND_GROUP = "background"
"""The description of a process group that a thread uses all the time, also while training hangs."""


@dataclass_transform(frozen_default=True)
class Message:
    """A message between processes. Each subclass is a frozen dataclass, sent as JSON."""

    kinds: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.kinds[cls.__name__] = dataclass(frozen=True)(cls)


class Planned(Message):
    """The run's start and batch are known. A restart needs them."""

    saves: bool
    step: int
    batch_size: int
    batch_factor: int
    """The largest number that divides the batch of every step that is left."""
    micro_batch: int | None
    """The micro-batch size, or None for `auto`."""


class Stepping(Message):
    """The training loop has started or ended. Inside it, the ranks save on a stop signal."""

    is_on: bool


class Saved(Message):
    """A checkpoint is complete, so a restart would begin at this step."""

    step: int


class Halted(Message):
    """Training has stopped on request before its last step."""

    status: int
    text: str
    wants_requeue: bool = False


@dataclass
class Activity:
    """Whether the watchdog watches this rank, and the step that it is in."""

    is_watched: bool = False
    step: int | None = None


activity = Activity()
listener: Callable[[Message], None] | None = None


def tell(message: Message) -> None:
    """Send an event to the launcher. Any rank may call this; only rank 0's events arrive."""
    if listener:
        listener(message)
