"""The base of every typed config section."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from megatron.storage.credentials import NO_CREDENTIALS, holds_credential


def _local_path(text: str) -> str:
    require("://" not in text, "this key takes a local path, not a URL")
    return os.path.expanduser(text)  # noqa: PTH111  (pathlib would also rewrite the rest)


def _data_path(text: str) -> str:
    require(not holds_credential(text), NO_CREDENTIALS)
    return text if "://" in text else _local_path(text)


def parse_count(value: Any) -> Any:
    """A number such as `300B` or `1.5M` as an integer. Any other value is returned as it is."""
    pattern = r"(\d{1,18}(?:\.\d+)?(?:e\d\d?)?) ?([kmbt]?)"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.lower())):
        return round(float(match[1]) * 1000 ** " kmbt".index(match[2] or " "))
    return value


Count = Annotated[
    int,
    Field(gt=0, le=10**18),
    BeforeValidator(parse_count),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string"}]}),
]
LocalPath = Annotated[str, AfterValidator(_local_path)]
DataPath = Annotated[str, AfterValidator(_data_path)]
"""A local path or a URL."""
Probability = Annotated[float, Field(ge=0, lt=1)]


def admitted(annotation: Any) -> list[Any]:
    """The plain types and literal values that an annotation admits."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) is Annotated:
        return admitted(get_args(annotation)[0])
    if get_origin(annotation) in (list, tuple, dict) or not get_args(annotation):
        return [annotation]
    return [member for argument in get_args(annotation) for member in admitted(argument)]


class Section(BaseModel):
    """Frozen settings whose fields carry GPT-NeoX's key names. Null means the default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    def components(self) -> Iterator[Any]:
        """Every `Spec` that this section selects. Override it to add those that flat keys imply."""
        values = [value for _, value in self]
        for value in values:
            if isinstance(value, Section):
                yield from value.components()
            elif isinstance(value, list | tuple | dict):
                values += value.values() if isinstance(value, dict) else value

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            return {key: value for key, value in values.items() if value is not None}
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        members = admitted(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and bool not in members and Any not in members:
            raise ValueError("this key does not take true or false")
        if isinstance(value, str):
            choices = {member.lower(): member for member in members if isinstance(member, str)}
            return choices.get(value.lower(), value)
        return value


class DeepSpeedBlock(Section):
    """A nested DeepSpeed block. Real files carry junk in these, so unknown keys are kept aside."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_typos(self) -> "DeepSpeedBlock":
        for key in self.model_extra or ():
            nearest = difflib.get_close_matches(key.lower(), type(self).model_fields, 1, 0.85)
            require(not nearest, f"unknown entry {key}; did you mean {''.join(nearest)}?")
        return self


def is_section(annotation: Any) -> bool:
    is_class = isinstance(annotation, type) and not get_args(annotation)
    return is_class and issubclass(annotation, Section)


def require(condition: object, message: str) -> None:
    """Raise `ValueError` unless the condition holds. `message` names the keys concerned."""
    if not condition:
        raise ValueError(message)
