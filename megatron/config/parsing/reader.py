"""Reading YAML files and `--set` overrides into one `Settings`."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megatron.config.parsing.as_typed import MERGE_TAG, OVERRIDES, Key, Loader, as_typed, expanded
from megatron.config.parsing.settings import MAX_NESTING, Settings, normalise
from megatron.config.plugins import PLUGINS
from megatron.errors import UserError

MAX_FILE_BYTES = 4 * 2**20
MAX_EXPANDED_BYTES = 16 * MAX_FILE_BYTES
MAX_VALUE_CHARACTERS = 65_536
MAX_VALUES = 1_000_000
_NULL_OR_QUOTED = re.compile(r"|null|None|\".*\"|'.*'")


def read_files(
    paths: Iterable[str | Path],
    as_neox: bool = False,
    overriding: Settings | None = None,
    before_plugins: Callable[[Settings], None] = lambda _: None,
) -> Settings:
    """Merge the top-level keys of config files, and import their plugins. No key may be set twice.

    The files' `overrides` blocks, in their order, replace the keys of all the files, and
    `overriding` replaces both. `as_neox` reads a GPT-NeoX checkpoint's files as it did: a file's
    last setting of a key wins, and nothing is expanded or imported.
    """
    files = [(str(path), _read_bytes(Path(path))) for path in paths]
    overriding = overriding or Settings()
    settings = _merged(files, as_neox).overridden(overriding)
    if as_neox or not settings.values.get(PLUGINS):
        return settings
    before_plugins(settings)
    settings.load_plugins()
    return _merged(files, as_neox).overridden(overriding)  # the plugins' keys have types now


def with_assignments(settings: Settings, assignments: Iterable[str]) -> Settings:
    """Apply the `key=value` words of `--set`. A dotted key changes one entry of a block.

    Values are YAML, but a top-level key that takes text gets it as typed, unless null or quoted.
    """
    for number, assignment in enumerate(assignments, 1):
        path, equals, text = assignment.partition("=")
        if not equals or not path.strip():
            # After another, it may be the rest of an unquoted command that holds a token.
            word = assignment.partition(" ")[0] if number == 1 else f"(word {number})"
            raise UserError(f"--set {word}: write it as key=value, in quotes if it has spaces")
        names = path.strip().split(".")
        key = Key.at(names[:MAX_NESTING], settings.values)
        if Key.at(names[:1]).takes_raw_text and not _NULL_OR_QUOTED.fullmatch(text):
            value = expanded(text, key, "--set") if key.is_path else text
        else:
            value = _parse(text, f"--set {path}", key)[0]
        settings = settings.with_entry(names, value, "--set")
    return settings


def _merged(files: list[tuple[str, bytes]], as_neox: bool) -> Settings:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    blocks = []
    for path, content in files:
        keys = _top_level(path, content, as_neox)
        blocks.append(keys.pop(OVERRIDES, (None, "")))
        for key, (value, origin) in keys.items():
            if key in values:
                raise _set_twice(key, origins[key], origin)
            values[key], origins[key] = value, origin
    merged = Settings().overridden(Settings(values, origins))
    for overrides, origin in blocks:
        if not isinstance(overrides or {}, dict):
            raise UserError(f"{origin}: {OVERRIDES} must hold `key: value` pairs")
        for key, value in (overrides or {}).items():
            merged = merged.with_entry(str(key).split("."), value, origin)
    return merged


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


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, too big for a config file")
    return content


def _top_level(path: str, content: bytes, as_neox: bool) -> dict[str, tuple[Any, str]]:
    """A file's keys, each with its value and its place."""
    if not as_neox and _is_hf_config(path, content):
        return {"hf_config": (path, f"{path}:1")}
    values, root = _parse(content, path, None if as_neox else Key())
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` pairs at its top level")
    lines = {normalise(key.value): key.start_mark.line + 1 for key, _ in root.value}
    values = {normalise(key): value for key, value in values.items()}
    return {key: (value, f"{path}:{lines.get(key, 1)}") for key, value in values.items()}


def _is_hf_config(path: str, content: bytes) -> bool:
    """Whether the file is a Hugging Face model's config.json."""
    if not path.lower().endswith(".json"):
        return False
    try:
        values = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(values, dict) and "model_type" in values


def _parse(content: str | bytes, source: str, key: Key | None) -> tuple[Any, Any]:
    """A YAML document's value and root node, read as the type of `key` if there is one."""
    try:
        _check_size(content, source)
        loader = Loader(content)
        root = loader.get_single_node()
        if root is None:
            return None, None
        if key is not None:
            written, root = root, as_typed(root, key, source)
            _refuse_repeated_keys(written, [key.name] if key.name else [], source)
        return loader.construct_document(root), root
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{source}{line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None


class _Extent(NamedTuple):
    """A node's size, with its aliases expanded."""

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
