"""A sweep's best.yml: the keys that turn the sweep's configs into its best run."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import yaml

from megatron.config import Settings
from megatron.config.parsing.as_typed import OVERRIDES
from megatron.config.parsing.reader import read_assignment
from megatron.config.parsing.secrets import as_stored
from megatron.config.parsing.settings import entry_of, normalise
from megatron.config.schema import SECTION_OF_KEY, SECTIONS
from megatron.sweep.space import may_be_secret


def best_config(settings: Settings, assignments: Sequence[str], swept: dict[str, Any]) -> str:
    """The file's text. `assignments` are the words of the sweep's `--set`."""
    swept = {settings.full_key(key): value for key, value in swept.items()}
    given: dict[str, Any] = {}
    secret: list[str] = []
    for word in assignments:
        (first, *rest), value = read_assignment(settings, word)
        names = [normalise(first), *rest]
        key = settings.full_key(".".join(names))
        given.pop(key, None)  # the order counts where one key is an entry of another
        if may_be_secret(names, value) or _is_hidden_when_stored(settings, names, value):
            secret.append(key)
        elif key not in swept:
            given[key] = value
    lines = [f"{OVERRIDES}:"]
    if given:
        lines += ["  # From the sweep's --set:", *_entries(given), "  # The best values:"]
    lines += _entries(swept)
    lines += [f"# Left out, because it may hold a secret: --set {key!r}" for key in secret]
    return "\n".join(lines)


def _is_hidden_when_stored(settings: Settings, names: Sequence[str], value: Any) -> bool:
    """Whether a checkpoint would hide it, as it does an entry that deepy does not know."""
    key, *rest = names
    whole = settings.with_entry(names, value, "--set").values.get(key)
    if key not in SECTION_OF_KEY or not isinstance(whole, dict | list):
        return False
    if key == "param_groups" and isinstance(whole, dict):  # one group needs no list
        whole = [whole]
    stored = as_stored(SECTIONS[SECTION_OF_KEY[key]], key, whole)
    return bool(reduce(entry_of, rest, stored) != reduce(entry_of, rest, whole))


def _entries(keys: dict[str, Any]) -> list[str]:
    return yaml.safe_dump({OVERRIDES: keys}, sort_keys=False).splitlines()[1:]
