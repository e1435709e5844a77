"""A config as groups of keys, each under the comment that explains it."""

import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

import yaml

HEADING = "A starting point from `deepy init`."
_WIDTH = 100


class KeyGroup(NamedTuple):
    comment: str
    keys: dict[str, Any]


def values_of(groups: Iterable[KeyGroup]) -> dict[str, Any]:
    return {key: value for group in groups for key, value in group.keys.items()}


def as_yaml(groups: Iterable[KeyGroup]) -> str:
    return "\n".join(map(_paragraph, groups))


def _paragraph(group: KeyGroup) -> str:
    comment = textwrap.fill(group.comment, _WIDTH, initial_indent="# ", subsequent_indent="# ")
    keys = yaml.safe_dump(group.keys, sort_keys=False, allow_unicode=True, width=2**16)
    return f"{comment}\n{keys if group.keys else ''}"
