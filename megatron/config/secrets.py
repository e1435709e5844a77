"""Keeping credentials that a config holds out of whatever repeats it."""

import re
import sys
from typing import Any

from megatron.credentials import HIDDEN, SECRET_NAME, without_credentials

_ENTRY = re.compile(rf"(?:.*[\W_])?{SECRET_NAME}(?:[\W_](?:id|key|token))*", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(--set=)?[^=]*=")
FREE_FORM_KEYS = ("on_failure", "on_finish", "comet_others")
"""Their values may hold anything under any name, so they are never stored or shown."""


def hide_command_line() -> None:
    """Take the values of `--set` out of `sys.argv`, which W&B and Comet record.

    They are given the config anyway, without its secrets.
    """
    for index, word in enumerate(sys.argv[1:], 1):
        if assignment := _ASSIGNMENT.match(word):
            sys.argv[index] = assignment[0] + HIDDEN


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
