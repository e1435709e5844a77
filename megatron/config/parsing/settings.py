"""`Settings`: the top-level keys as the user wrote them, with the place where each was set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron.config.optim.specs import SET_BY_DEEPY
from megatron.config.parsing.neox_keys import NESTED_ALIASES
from megatron.config.plugins import PLUGINS, load_plugins
from megatron.config.training import LENGTH_KEYS
from megatron.errors import UserError

MAX_NESTING = 32
_ALTERNATIVES = (LENGTH_KEYS, ("warmup", "warmup_steps"))


@dataclass(frozen=True)
class Settings:
    """Unchecked keys and values. An alias in a DeepSpeed block moves to its top-level key."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    """Where each key was set, for messages: a file and line, or a flag."""

    @property
    def describes_model(self) -> bool:
        """Whether the keys define a model. If not, `hf_config` or the checkpoint completes it."""
        return self.values.get("num_layers") is not None and not self.values.get("hf_config")

    def updated(self, values: Mapping[str, Any], origin: str) -> "Settings":
        changes = {normalise(key): value for key, value in values.items()}
        return self.overridden(Settings(changes, dict.fromkeys(changes, origin)))

    def overridden(self, other: "Settings") -> "Settings":
        """These settings with those of `other` on top. A key also replaces its alternatives."""
        values, origins = self.values | other.values, self.origins | other.origins
        for keys in _ALTERNATIVES:
            if places := {origins[key] for key in keys if other.values.get(key) is not None}:
                replaced = (key for key in keys if key in values and key not in other.values)
                values |= {key: None for key in replaced if origins[key] not in places}
        for (block, entry), key in NESTED_ALIASES.items():
            if isinstance(values.get(block), dict) and entry in values[block]:
                values[block] = dict(values[block])
                values[key], origins[key] = values[block].pop(entry), origins[block]
        return Settings(values, origins)

    def with_defaults(self, stored: Mapping[str, Any], origin: str) -> "Settings":
        """Fill unset keys from a checkpoint, which may never add a plugin."""
        unset = {key: value for key, value in stored.items() if self.values.get(key) is None}
        return self.updated({k: v for k, v in unset.items() if normalise(k) != PLUGINS}, origin)

    def full_key(self, key: str) -> str:
        """The dotted key where the config has `lr` or `weight_decay`, which have two places."""
        params = entry_of(self.values.get("optimizer"), "params")
        is_nested = key in SET_BY_DEEPY and isinstance(params, dict) and key in params
        return f"optimizer.params.{key}" if is_nested else key

    def with_entry(self, path: Sequence[str], value: Any, origin: str) -> "Settings":
        """Change a key, or with a longer `path` one entry of its block."""
        if len(path) > MAX_NESTING:
            raise UserError(f"{origin}: {path[0]} nests deeper than {MAX_NESTING} levels")
        key, *rest = normalise(path[0]), *path[1:]
        if not rest and value is not None and (nested := self.full_key(key)) != key:
            changed = self.with_entry(nested.split("."), value, origin)
            return changed.updated({key: value}, origin) if key in self.values else changed
        if rest and (key, rest[0]) in NESTED_ALIASES:
            key = NESTED_ALIASES[key, rest.pop(0)]
        try:
            return self.updated({key: _with_entry(self.values.get(key), rest, value)}, origin)
        except IndexError:
            raise UserError(
                f"{origin}: {'.'.join(path)} does not name an item of the list in {key}. Give the "
                "item's number, counted from 0, as in callbacks.0.name."
            ) from None

    def load_plugins(self) -> None:
        if self.values.get(PLUGINS) is not None:
            load_plugins(self.values[PLUGINS], self.origins[PLUGINS])


def normalise(key: object) -> str:
    return str(key).replace("-", "_").lower()


def as_block(value: Any) -> dict[str, Any]:
    """A key's value as a block of entries. A component's bare name means `{type: name}`."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, dict) else {"type": value} if isinstance(value, str) else {}


def entry_of(block: Any, name: str) -> Any:
    """One step along a dotted key, or None."""
    if isinstance(block, list) and name.isdecimal():
        return block[int(name)] if int(name) < len(block) else None
    return as_block(block).get(name)


def _with_entry(block: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    if isinstance(block, list) and (path[0].isdecimal() or len(block) > 1):
        index = int(path[0]) if path[0].isdecimal() else len(block)
        return [*block[:index], _with_entry(block[index], path[1:], value), *block[index + 1 :]]
    changed = as_block(block) | {path[0]: _with_entry(entry_of(block, path[0]), path[1:], value)}
    return [changed] if isinstance(block, list) else changed
