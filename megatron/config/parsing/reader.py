"""YAML files and `--set` overrides, merged into one flat mapping that remembers its sources."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megatron.errors import UserError

MAX_FILE_BYTES = 4 * 2**20
MAX_EXPANDED_BYTES = 16 * MAX_FILE_BYTES
MAX_VALUE_CHARACTERS = 65_536
MAX_NESTING = 32
MAX_VALUES = 1_000_000
OVERRIDES = "overrides"
MERGE_TAG = "tag:yaml.org,2002:merge"
_NULL_OR_QUOTED = re.compile(r"|null|None|\".*\"|'.*'")


class Loader(yaml.CSafeLoader):
    """YAML 1.1 as its writers mean it: `1e-4` is a number, `010` ten, `None` null, a date text."""

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_integer)
Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])


@dataclass(frozen=True)
class Settings:
    """Top-level keys as the user wrote them, before any check."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    """Where each key was set, for messages: a file and line, or a flag."""

    @property
    def describes_model(self) -> bool:
        """If not, the model is taken from the checkpoint."""
        return self.values.get("num_layers") is not None

    def updated(self, values: Mapping[str, Any], origin: str) -> "Settings":
        changes = {normalise(key): value for key, value in values.items()}
        return Settings(self.values | changes, self.origins | dict.fromkeys(changes, origin))

    def with_defaults(self, values: Mapping[str, Any], origin: str) -> "Settings":
        unset = {key: value for key, value in values.items() if self.values.get(key) is None}
        return self.updated(unset, origin)

    def with_assignments(self, assignments: Iterable[str], text_keys: Container[str]) -> "Settings":
        """Apply `key=value` texts. A dotted key changes one entry of a nested block.

        Values are YAML, but those of `text_keys` are taken as typed, unless null or quoted.
        """
        from megatron.config.parsing.as_typed import (  # it needs the sections, and they this
            Key,
            expanded,
        )

        settings = self
        for number, assignment in enumerate(assignments, 1):
            path, equals, text = assignment.partition("=")
            if not equals or not path.strip():
                # After another, it may be the rest of an unquoted command that holds a token.
                word = assignment.partition(" ")[0] if number == 1 else f"(word {number})"
                raise UserError(f"--set {word}: write it as key=value, in quotes if it has spaces")
            names = path.strip().split(".")
            key = Key.at(names[:MAX_NESTING])
            if normalise(names[0]) in text_keys and not _NULL_OR_QUOTED.fullmatch(text):
                value = expanded(text, key, "--set") if key.is_path else text
            else:
                value = _parse(text, f"--set {path}", names[:MAX_NESTING])[0]
            settings = settings.with_entry(names, value, "--set")
        return settings

    def with_entry(self, path: list[str], value: Any, origin: str) -> "Settings":
        """Change a key, or with a longer `path` one entry of its block."""
        if len(path) > MAX_NESTING:
            raise UserError(f"{origin}: {path[0]} nests deeper than {MAX_NESTING} levels")
        block = self.values.get(normalise(path[0]))
        return self.updated({path[0]: _with_entry(block, path[1:], value)}, origin)


def read_files(paths: Iterable[str | Path], as_neox: bool = False) -> Settings:
    """Merge the top-level keys of config files. No key may be set twice.

    The keys in one file's `overrides` block replace those of all the files. `as_neox` reads what
    GPT-NeoX has run as it did: a file's last setting of a key wins, and nothing is expanded.
    """
    merged = Settings()
    for path in paths:
        settings = _read_file(Path(path), as_neox)
        for key in settings.values:
            if key in merged.values:
                raise _set_twice(key, merged.origins[key], settings.origins[key])
        merged = Settings(merged.values | settings.values, merged.origins | settings.origins)
    overrides, origin = merged.values.pop(OVERRIDES, None) or {}, merged.origins.pop(OVERRIDES, "")
    if not isinstance(overrides, dict):
        raise UserError(f"{origin}: {OVERRIDES} must hold `key: value` pairs")
    for key, value in overrides.items():
        merged = merged.with_entry(str(key).split("."), value, origin)
    return merged


def normalise(key: object) -> str:
    return str(key).replace("-", "_").lower()


def _set_twice(key: str, first: str, second: str) -> UserError:
    return UserError(
        f"{key} is set twice, in {first} and in {second}. "
        f"Remove one, or override it with --set {key}=VALUE."
    )


def _refuse_repeated_keys(node: yaml.Node, path: Sequence[str], source: str) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_repeated_keys(item, path, source)
    if not isinstance(node, yaml.MappingNode):
        return
    origins: dict[str, str] = {}
    for key, value in node.value:
        name = str(key.value) if path else normalise(key.value)
        origin = f"{source}:{key.start_mark.line + 1}"
        if name in origins and key.tag != MERGE_TAG:
            raise _set_twice(".".join([*path, name]), origins[name], origin)
        origins[name] = origin
        is_top = not path and name == OVERRIDES
        _refuse_repeated_keys(value, path if is_top else [*path, name], source)


def _with_entry(block: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    block = block if isinstance(block, dict) else {}
    return block | {path[0]: _with_entry(block.get(path[0]), path[1:], value)}


def _read_file(path: Path, as_neox: bool) -> Settings:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, too big for a config file")
    values, root = _parse(content, str(path), None if as_neox else ())
    if values is None:
        return Settings()
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` pairs at its top level")
    lines = {normalise(key.value): key.start_mark.line + 1 for key, _ in root.value}
    values = {normalise(key): value for key, value in values.items()}
    return Settings(values, {key: f"{path}:{lines.get(key, 1)}" for key in values})


def _parse(content: str | bytes, source: str, path: Sequence[str] | None) -> tuple[Any, Any]:
    """A YAML document's value and its root node. It is the value of the key at `path`, if any."""
    from megatron.config.parsing.as_typed import Key, as_typed

    try:
        _check_size(content, source)
        loader = Loader(content)
        root = loader.get_single_node()
        if root is None:
            return None, None
        if path is not None:
            written, root = root, as_typed(root, Key.at(path), source)
            _refuse_repeated_keys(written, path, source)
        return loader.construct_document(root), root
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{source}{line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None


class _Extent(NamedTuple):
    """Of a node, with its aliases expanded."""

    values: int = 1
    characters: int = 0
    depth: int = 0


def _check_size(content: str | bytes, source: str) -> None:
    """Bound the nesting, and the size that aliases expand to, before anything is built."""
    opened: list[tuple[str | None, _Extent]] = [(None, _Extent())]
    anchors: dict[str | None, _Extent] = {}
    for event in yaml.parse(content, Loader):
        anchor, node = None, _Extent(values=0)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, _Extent()))
            anchors[event.anchor] = _Extent(MAX_VALUES)  # an alias inside it would never end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, node = opened.pop()
            node = node._replace(depth=node.depth + 1)
        elif isinstance(event, yaml.AliasEvent):
            node = anchors.get(event.anchor, node)
        elif isinstance(event, yaml.ScalarEvent):
            anchor, node = event.anchor, _Extent(characters=len(event.value))
            if node.characters > MAX_VALUE_CHARACTERS:
                raise UserError(f"{source} has a value of over {MAX_VALUE_CHARACTERS:,} characters")
        anchors[anchor] = node
        name, (values, characters, depth) = opened[-1]
        parent = _Extent(values + node.values, characters + node.characters, max(depth, node.depth))
        opened[-1] = name, parent
        if len(opened) - 1 + node.depth > MAX_NESTING:
            raise UserError(f"{source} nests deeper than {MAX_NESTING} levels")
        if parent.values > MAX_VALUES:
            raise UserError(f"{source} expands to more than {MAX_VALUES:,} values")
        if parent.characters > MAX_EXPANDED_BYTES:
            raise UserError(f"{source} expands to more than {MAX_EXPANDED_BYTES // 2**20} MiB")
