"""Retrying calls to an object store, and waiting for them with messages that name the store."""

import itertools
import logging
import math
import random
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from megatron.errors import UserError
from megatron.runtime import heartbeat
from megatron.storage.credentials import without_credentials

RETRY_SECONDS = 60.0
QUIET_SECONDS = 10.0
"""How long a wait may last without a message."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_SECONDS_BETWEEN_WARNINGS = 30.0
_T = TypeVar("_T")

logger = logging.getLogger(__name__)
_last_warning = -math.inf


def retrying(url: str, call: Callable[[], _T], outlasts_outages: bool = False) -> _T:
    """Repeat a failing call for `RETRY_SECONDS`, and then raise `UserError`.

    A missing object (`FileNotFoundError`) and refused credentials are not retried. A run that is
    training sets `outlasts_outages`: then those two get that time, and other errors have no limit.
    """
    began, pause, was_refusal = time.monotonic(), _FIRST_PAUSE, False
    while True:
        try:
            return call()
        except UserError:
            raise
        except Exception as caught:  # each store's client has errors of its own
            error = _real_cause(caught)
            if isinstance(error, FileNotFoundError) and not outlasts_outages:
                raise
            reason = without_credentials(f"{type(error).__name__}: {error}")
            limits = (RETRY_SECONDS, math.inf) if outlasts_outages else (0, RETRY_SECONDS)
            if (is_refusal := _is_refusal(error)) and not was_refusal:
                began = time.monotonic()  # a store that is coming back may refuse at first
            was_refusal = is_refusal
            if time.monotonic() - began >= limits[0 if is_refusal else 1]:
                raise UserError(
                    f"cannot read {url} ({reason}). Check the URL, the network and the credentials"
                ) from None
            _warn(f"warning: a request for {url} failed ({reason}); trying again")
        time.sleep(pause * (1 + random.SystemRandom().random()) / 2)  # so that ranks drift apart
        pause = min(2 * pause, _LONGEST_PAUSE)


def _real_cause(error: Exception) -> BaseException:
    """fsspec's HTTP client reports any failed look-up as a missing file, even an outage."""
    is_hidden = isinstance(error, FileNotFoundError) and str(error).startswith("http")
    cause = error.__cause__ if is_hidden else None
    return cause if cause and getattr(cause, "status", None) != 404 else error


def _is_refusal(error: BaseException) -> bool:
    names = type(error).__name__, type(error.__cause__).__name__
    is_about_login = any("Credentials" in name or "ParamValidation" in name for name in names)
    is_about_login |= getattr(error, "status", None) in (401, 403)
    return isinstance(error, FileNotFoundError | PermissionError) or is_about_login


def wait_for(url: str, future: futures.Future[_T]) -> _T:
    """The result of a read from `url`. Meanwhile the watchdog sees a wait for storage."""
    with heartbeat.phase("storage"):
        for waits in itertools.count(1):
            if futures.wait([future], QUIET_SECONDS).done:
                break
            _warn(f"still waiting for {url} after {waits * QUIET_SECONDS:g} s")
    return future.result()


def _warn(text: str) -> None:
    global _last_warning
    if time.monotonic() - _last_warning >= _SECONDS_BETWEEN_WARNINGS:
        _last_warning = time.monotonic()
        logger.warning(text)
