"""What training tells the launcher, if `deepy.py` started it."""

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
    """What a restart needs to know of the run."""

    saves: bool
    step: int
    batch_size: int
    batch_factor: int
    """The largest number that divides the batch of every step that is left."""
    micro_batch: int | None
    """None for `auto`."""


class Stepping(Message):
    """While they are, the ranks answer a signal by saving."""

    is_on: bool


class Saved(Message):
    """A restart would now begin at this step."""

    step: int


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
