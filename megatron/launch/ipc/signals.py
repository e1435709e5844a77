"""Stop signals, and signalling a whole process group."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from megatron.errors import SAVING_SIGNALS
from megatron.launch.ipc.messages import Failure

GRACE_SECONDS = 10
"""The time from SIGTERM to SIGKILL."""
STOP_SIGNALS = (*SAVING_SIGNALS, signal.SIGQUIT)


@contextmanager
def forward_signals(receiver: Callable[[Failure], object], agent: str = "") -> Iterator[None]:
    """Turn stop signals into failures for `receiver`. Ignored ones, as under `nohup`, stay so."""

    def handle(number: int, _: object) -> None:
        text = f"the agent on {agent} was " * bool(agent) + f"stopped by {signal_name(number)}"
        receiver(Failure(text, 128 + number, is_final=True, signal=number, is_relayed=bool(agent)))

    handled = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, handle) for number in handled}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
