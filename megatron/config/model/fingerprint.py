"""The keys that define a model's function, which resuming and export compare."""

from typing import Any

from megatron.config.section import Section

NOT_IN_FINGERPRINT = "not in the fingerprint"
"""Marks a key that the trained weights do not depend on: `Annotated[float, NOT_IN_FINGERPRINT]`."""


def fingerprint_of(value: Any) -> Any:
    """A value as plain data, with each section as a dict of its keys that are not marked."""
    if isinstance(value, Section):
        fields = type(value).model_fields
        keys = [key for key in fields if NOT_IN_FINGERPRINT not in fields[key].metadata]
        return {key: fingerprint_of(getattr(value, key)) for key in keys}
    if isinstance(value, dict):
        return {key: fingerprint_of(entry) for key, entry in value.items()}
    return list(map(fingerprint_of, value)) if isinstance(value, list | tuple) else value


def without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
