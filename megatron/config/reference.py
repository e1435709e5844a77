"""The key reference and the JSON schema, made from the sections' types.

`make reference` rewrites both.
"""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from megatron.config.data import DataConfig, DataPhase
from megatron.config.model import MixerSpec, ModelConfig
from megatron.config.optim import OptimConfig, ParamGroup
from megatron.config.parsing.as_typed import OVERRIDES
from megatron.config.parsing.neox_keys import REFUSED, SHADOWS, WITHOUT_EFFECT
from megatron.config.schema import SECTIONS
from megatron.config.section import Section


class _WithDocstrings(GenerateJsonSchema):
    """Describes each key by the docstring below its field.

    Pydantic's `use_attribute_docstrings` would parse the source at the start of every command.
    """

    def model_schema(self, schema: Any) -> dict[str, Any]:
        result = super().model_schema(schema)
        for base in reversed(schema["cls"].__mro__):
            for key, text in _docstrings(base) if issubclass(base, Section) else ():
                if key in result["properties"]:
                    result["properties"][key]["description"] = inspect.cleandoc(text)
        return result


def _docstrings(section: type) -> Iterator[tuple[str, str]]:
    for pair in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(section)).body[0])):
        match pair:
            case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                yield key, text


def json_schema() -> dict[str, Any]:
    """The schema of one config file. No key is required, since files are merged."""
    properties: dict[str, Any] = {}
    definitions: dict[str, Any] = {}
    for section in SECTIONS.values():
        schema = section.model_json_schema(schema_generator=_WithDocstrings)
        properties |= schema["properties"]
        definitions |= schema.get("$defs", {})
    properties[OVERRIDES] = {"type": "object", "description": "Keys that replace other files'."}
    properties |= {key: {"description": "Has no effect."} for key in sorted(WITHOUT_EFFECT)}
    properties |= {
        key: {"description": f"Refused when on: {why}."} for key, (_, why) in REFUSED.items()
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "deepy config",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        "$defs": definitions,
    }


def markdown() -> str:
    lines = [
        "# Config keys",
        "",
        "Generated from `megatron/config/` by `make reference`.",
        "[Configuration](config.md) explains how files are read and merged.",
    ]
    listed: dict[str, str] = {}
    for heading, section in _tables():
        schema = section.model_json_schema(schema_generator=_WithDocstrings)
        if issubclass(section, MixerSpec):
            del schema["properties"]["type"]  # The heading names it.
        lines += ["", heading, ""]
        lines += _entries(schema, schema.get("$defs", {}), listed, prefix="")
    lines += ["", "## Refused when switched on", "", "| Keys | Why |", "|---|---|"]
    for reason in dict.fromkeys(why for _, why in REFUSED.values()):
        keys = ", ".join(f"`{key}`" for key, (_, why) in REFUSED.items() if why == reason)
        lines.append(f"| {keys} | {reason} |")
    idle = ", ".join(f"`{key}`" for key in sorted(WITHOUT_EFFECT))
    lines += ["", "## Accepted without effect", "", *textwrap.wrap(f"{idle}.", 100), ""]
    shadows = ", ".join(f"`{key}` (`{real}`)" for key, (_, real) in SHADOWS.items())
    note = (
        "Some of these look like real settings. Each is refused if it has a value other than its "
        f"default while the key in brackets is unset: {shadows}."
    )
    return "\n".join([*lines, *textwrap.wrap(note, 100), ""])


def _tables() -> Iterator[tuple[str, type[Section]]]:
    """Each section under its heading, followed by the entries that its lists can hold."""
    for section in SECTIONS.values():
        yield f"## {section.__doc__}", section
        if section is ModelConfig:
            for name, spec in sorted(MixerSpec.registry.items()):
                if spec.is_built_in() and len(spec.model_fields) > 1:
                    yield f"### Mixer `{name}`", spec
        if section is DataConfig:
            yield "### An entry of `data_phases`", DataPhase
        if section is OptimConfig:
            yield "### An entry of `param_groups`", ParamGroup


def _entries(
    schema: dict[str, Any], definitions: dict[str, Any], listed: dict[str, str], prefix: str
) -> Iterator[str]:
    """A list item for each key. `listed` has the key under which each block was first listed."""
    for key, field in schema["properties"].items():
        options = [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]
        block = definitions.get(options[0].get("$ref", "").rpartition("/")[2])
        default = field.get("default")
        shown = "" if block or default is None else f"; default `{json.dumps(default)}`"
        if key in schema.get("required", ()):
            shown = "; required"
        kind = "block" if block else " or ".join(map(_type_name, options))
        if block and block["title"] in listed:
            kind, block = f"block, as for `{listed[block['title']]}` above", None
        yield f"- **`{prefix}{key}`** ({kind}{shown}): {' '.join(field['description'].split())}"
        if block:
            listed[block["title"]] = prefix + key
            yield from _entries(block, definitions, listed, f"{prefix}{key}.")


def _type_name(option: dict[str, Any]) -> str:
    choices = option.get("enum") or ([option["const"]] if "const" in option else [])
    return ", ".join(f"`{choice}`" for choice in choices) or option.get("type", "any")


def generated_files() -> dict[str, str]:
    return {
        "docs/reference/config-keys.md": markdown(),
        "configs/schema.json": json.dumps(json_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for name, content in generated_files().items():
        Path(name).write_text(content)
