"""What training tells the launcher, if `deepy.py` started it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

BACKGROUND_GROUP = "background"
"""The description of a process group that a thread uses all the time, also while training hangs."""


class Message:
    kinds: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.kinds[cls.__name__] = cls


@dataclass(frozen=True)
class Planned(Message):
    """What a restart needs to know of the run."""

    saves: bool
    step: int
    batch_size: int
    batch_factor: int
    """The largest number that divides the batch of every step that is left."""
    micro_batch: int | None
    """None for `auto`."""


@dataclass(frozen=True)
class Stepping(Message):
    """While they are, the ranks answer a signal by saving."""

    is_on: bool


@dataclass(frozen=True)
class Saved(Message):
    """A restart would now begin at this step."""

    step: int


@dataclass(frozen=True)
class Halted(Message):
    """Training was asked to stop short of its last step, and has."""

    status: int
    text: str
    wants_requeue: bool = False


@dataclass
class Activity:
    """What the watchdog may expect of this rank."""

    is_watched: bool = False
    step: int | None = None


activity = Activity()
listener: Callable[[Message], None] | None = None


def tell(message: Message) -> None:
    """Every rank may. The launcher hears rank 0."""
    if listener:
        listener(message)
