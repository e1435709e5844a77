"""The registry of layers, objectives, optimizers, data sources and callbacks, by name.

Built-in components and plugins register alike. A config selects one as `name`, or with its own
keys as `{type: name, key: value}`.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import ValidatorFunctionWrapHandler, model_validator

from megatron.config.section import Section, require

Feature = Literal[
    "tensor",
    "sequence",
    "context",
    "pipeline",
    "expert",
    "documents",
    "decoding",
    "xla",
    "neuron",
    "cuda_graphs",
    "fp8",
    "deepspeed",
    "offload",
    "lora",
]
_SpecT = TypeVar("_SpecT", bound="Spec")


class Spec(Section):
    """A component's config keys, as typed fields, and the facts that deepy asks of it.

    Each seam has a base class that sets `kind` and an empty `registry`. Type a key as
    `SerializeAsAny[Base]`, and it parses to the registered subclass that the value names.
    """

    kind: ClassVar[str]
    """The seam's name in messages, such as `mixer`."""
    registry: ClassVar[dict[str, type["Spec"]]]
    supports: ClassVar[frozenset[Feature]] = frozenset()
    """The features that the component works with. A config that adds any other is refused."""

    type: str
    """The registered name."""

    @model_validator(mode="wrap")
    @classmethod
    def _select_registered(cls, value: Any, build: ValidatorFunctionWrapHandler) -> Any:
        if "registry" not in vars(cls) or isinstance(value, Spec):
            return build(value)
        keys = dict(value) if isinstance(value, Mapping) else {"type": value}
        name = str(keys.get("type")).lower()
        require(
            name in cls.registry,
            f"unknown {cls.kind} {keys.get('type')}. Choose from {', '.join(sorted(cls.registry))}"
            ", or list the file that defines it under plugins.",
        )
        return cls.registry[name].model_validate(keys | {"type": name})


def register(name: str) -> Callable[[type[_SpecT]], type[_SpecT]]:
    """A class decorator that lets configs select a `Spec` by `name`."""

    def add(spec: type[_SpecT]) -> type[_SpecT]:
        taken = spec.registry.setdefault(name.lower(), spec)
        require(taken is spec, f"{taken.__module__} has already registered the {spec.kind} {name}")
        return spec

    return add
