"""Reading YAML values as their writer meant them, which depends on the type of their key.

Text keeps its spelling, paths have their variables expanded, and `25,000` is refused.
"""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, get_args, get_origin

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from megatron.config.parsing.settings import as_block, entry_of, normalise
from megatron.config.registry import Spec
from megatron.config.schema import SECTION_OF_KEY, SECTIONS
from megatron.config.section import DataPath, LocalPath, Section, admitted, is_section
from megatron.errors import UserError

OVERRIDES = "overrides"
MERGE_TAG = "tag:yaml.org,2002:merge"
_TEXT_TAG = "tag:yaml.org,2002:str"
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
# These are not typed as `LocalPath`.
_LOCATION_KEYS = ("save", "load", "hf_config", "s3_path", "eval_results_prefix")
_VARIABLE = re.compile(r"\$(?:(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[A-Za-z_]\w*)\}|(?P<sign>[${(]))")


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


class Key(NamedTuple):
    """The key that a value belongs to. The items of a list belong to the list's key."""

    name: str = ""
    annotations: tuple[Any, ...] = ()
    """The key's type: none if it is unknown, several if its component is not known yet."""

    @classmethod
    def at(cls, path: Sequence[str], values: Any = None) -> "Key":
        """The key at a dotted path. `values` are the settings so far, which select components."""
        key = cls()
        for name in path:
            if not (key.name and name.isdecimal()):
                key = key.entry(name, as_block(values).get("type"))
            values = entry_of(values, name if "." in key.name or name.isdecimal() else key.name)
        return key

    def entry(self, name: str, component: object = None) -> "Key":
        """The key `name` in this block, whose `type` entry is `component`."""
        if self.name:
            sections, whole_name = self.blocks(component), f"{self.name}.{name}"
        elif "." in name:
            return Key.at(name.split("."))
        elif (name := normalise(name)) == OVERRIDES:
            return self
        else:
            sections = [SECTIONS[SECTION_OF_KEY[name]]] if name in SECTION_OF_KEY else []
            whole_name = name
        fields = [
            section.model_fields[name] for section in sections if name in section.model_fields
        ]
        return Key(whole_name, tuple(field.rebuild_annotation() for field in fields))

    def blocks(self, component: object = None) -> list[type[Section]]:
        """The sections that may hold this key's entries."""
        found: list[type[Section]] = []
        for section in filter(is_section, self._parts):
            registry = _registered(section) if issubclass(section, Spec) else {}
            chosen = registry.get(str(component).lower())
            found += [chosen] if chosen else [section, *registry.values()]
        return found

    @property
    def _parts(self) -> list[Any]:
        return [part for annotation in self.annotations for part in _parts(annotation)]

    @property
    def takes_raw_text(self) -> bool:
        return any(str in admitted(annotation) for annotation in self.annotations)

    @property
    def is_text(self) -> bool:
        parts = self._parts
        return str in parts and int not in parts and float not in parts

    @property
    def is_path(self) -> bool:
        return self.name in _LOCATION_KEYS or LocalPath in self._parts or DataPath in self._parts


def _registered(base: type[Spec]) -> dict[str, type[Spec]]:
    """A seam's specs. The base of several seams, as in `layer_pattern`, has those of them all."""
    seams = [base] if hasattr(base, "registry") else base.__subclasses__()
    return {name: spec for seam in seams for name, spec in getattr(seam, "registry", {}).items()}


def as_typed(node: Node, key: Key, source: str) -> Node:
    """A node tagged with its key's type. It is a copy, since YAML aliases share nodes."""
    if isinstance(node, ScalarNode):
        return _scalar(node, key, source)
    if isinstance(node, SequenceNode):
        if not key.is_text:
            _refuse_split_items(node.value, key, source)
        return SequenceNode(node.tag, [as_typed(item, key, source) for item in node.value])
    _refuse_split_entries(node.value, key, source)
    component = next((value.value for name, value in node.value if name.value == "type"), None)
    entries = []
    for name, value in node.value:
        inner = key if name.tag == MERGE_TAG else key.entry(str(name.value), component)
        entries.append((name, as_typed(value, inner, source)))
    return MappingNode(node.tag, entries)


def expanded(path: str, key: Key, origin: str) -> str:
    """The path with `$NAME` and `${NAME}` replaced from the environment, and `$$` by `$`."""
    if "$" not in path or _exists(path):  # a run of an earlier release made such folders
        return path
    end = path.find("/", path.rindex("$"))
    if end > 0 and os.path.isdir(path[:end]) and "/$" not in f"/{path}":  # noqa: PTH112
        return path  # The sign is part of a folder's name.

    def value(found: re.Match[str]) -> str:
        if found["sign"] == "$":
            return "$"
        name = found["bare"] or found["braced"]
        if not name:
            raise UserError(
                f"{origin}: {key.name}: only $NAME and ${{NAME}} are expanded. "
                "Write $$ for a dollar sign."
            )
        if content := os.environ.get(name):
            return content
        # Among words, as in `cost in $us`, it is prose.
        if found["bare"] and name.islower() and path[: found.start()].endswith(" "):
            return found[0]
        raise UserError(
            f"{origin}: {key.name} uses the variable {name}, which is unset or empty. "
            "Export it, or write $$ for a dollar sign."
        )

    return _VARIABLE.sub(value, path)


def _scalar(node: ScalarNode, key: Key, source: str) -> ScalarNode:
    text, origin = node.value, _origin(node, source)
    if not key.is_text or node.tag not in (_TEXT_TAG, *_NUMBER_TAGS):
        if key.annotations and not node.style and re.fullmatch(r"\d{1,3}(,\d{3})+", text):
            raise _comma_error(text, key, origin)
        return node
    if key.is_path and node.tag != _TEXT_TAG and not _exists(text):
        number = str(yaml.load(text, Loader))
        if _exists(number):
            raise UserError(
                f"{origin}: {key.name} is {text}, which earlier releases read as {number}, and "
                f"that exists. Write {number} to keep it, or put {text} in quotes."
            )
    return ScalarNode(_TEXT_TAG, expanded(text, key, origin) if key.is_path else text)


def _refuse_split_items(items: list[Node], key: Key, source: str) -> None:
    """Refuse separators of thousands, as in `[1,000]` or `[1,500, 2,500]` but not `[64,128]`."""
    pairs = list(pairwise(items))
    joined = [pair for pair in pairs if _are_joined(*pair)]
    split = [pair for pair in joined if len(pair[0].value) <= 3 and len(pair[1].value) == 3]
    is_spaced_elsewhere = len(split) == len(joined) < len(pairs)
    for left, right in split:
        if right.value.startswith("0") or is_spaced_elsewhere:
            raise _comma_error(f"{left.value},{right.value}", key, _origin(left, source))


def _refuse_split_entries(entries: list[tuple[Node, Node]], key: Key, source: str) -> None:
    """Refuse `{a: 25,000}`, which YAML reads as `a: 25` and a key `000` without a value."""
    for (name, left), (right, value) in pairwise(entries):
        if value.value == "" and _are_joined(left, right):
            text = f"{left.value},{right.value}"
            raise _comma_error(text, key.entry(str(name.value)), _origin(left, source))


def _are_joined(left: Node, right: Node) -> bool:
    """Whether two nodes are digits with nothing but a comma between them."""
    return (
        all(isinstance(n, ScalarNode) and not n.style and n.value.isdigit() for n in (left, right))
        and right.start_mark.index == left.end_mark.index + 1
    )


def _comma_error(text: str, key: Key, origin: str) -> UserError:
    return UserError(
        f"{origin}: {key.name} has {text}, but a number cannot hold a comma. Write 25000 or 25_000 "
        "for thousands, 0.5 for a fraction, and a space after a comma that separates two numbers."
    )


def _origin(node: Node, source: str) -> str:
    return f"{source}:{node.start_mark.line + 1}"


def _exists(path: str) -> bool:
    """Whether a path is a file, a folder, or the prefix of token files."""
    return os.path.lexists(path) or os.path.lexists(f"{path}.idx")


def _parts(annotation: Any) -> Iterator[Any]:
    """An annotation and those inside it, except a mapping's."""
    yield annotation
    if get_origin(annotation) is not dict:
        for argument in get_args(annotation):
            yield from _parts(argument)
