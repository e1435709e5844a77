"""Keeping credentials that a config holds out of whatever repeats it."""

import re
from typing import Any

from megatron.credentials import HIDDEN, SECRET_NAME, without_credentials

_ENTRY = re.compile(rf"(?:.*[\W_])?{SECRET_NAME}(?:[\W_](?:id|key|token))*", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(--set=)?[^=]*=")
FREE_FORM_KEYS = ("on_failure", "on_finish", "comet_others")
"""Their values may hold anything under any name, so they are never stored or shown."""


def without_assigned_values(words: list[str]) -> list[str]:
    """A command line without the values of `--set`, for trackers, which record it."""
    return [match[0] + HIDDEN if (match := _ASSIGNMENT.match(word)) else word for word in words]


def without_secrets(value: Any) -> Any:
    """Hides a URL's login and signature, and a block's texts under names such as `api_key`."""
    if isinstance(value, str) and "://" in value:
        return without_credentials(value)
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if isinstance(value, dict):
        return {
            name: HIDDEN
            if isinstance(entry, str) and _ENTRY.fullmatch(str(name))
            else without_secrets(entry)
            for name, entry in value.items()
        }
    return value
