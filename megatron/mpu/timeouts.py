"""The timeout of collectives."""

from datetime import timedelta

from megatron.config import LaunchConfig
from megatron.runtime import launcher_events

# Three times NCCL's own: a pipeline's last stage waits while all the others compile in turn.
_UNWATCHED = timedelta(minutes=30)
# The watchdog tells a hang from long work, which a timeout cannot.
_WATCHED = timedelta(hours=4)
_timeout = _UNWATCHED


def collective_timeout() -> timedelta:
    return _timeout


def set_collective_timeout(launch: LaunchConfig) -> None:
    """Set the timeout of the groups that are created from now on."""
    global _timeout
    if launch.collective_timeout:
        _timeout = timedelta(seconds=launch.collective_timeout)
    elif launcher_events.listener and launcher_events.activity.is_watched and launch.hang_timeout:
        _timeout = _WATCHED
    else:
        _timeout = _UNWATCHED
