"""The registry of layers, objectives, optimizers, data sources and callbacks, by name.

Built-in components and plugins register alike. A config selects one as `name`, or with its own
keys as `{type: name, key: value}`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal, TypeVar, get_args

from pydantic import ValidatorFunctionWrapHandler, model_validator

from megatron.config.section import Section, require
from megatron.errors import UserError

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
ALL_FEATURES: frozenset[Feature] = frozenset(get_args(Feature))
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
    checked_features: ClassVar[frozenset[Feature]] = ALL_FEATURES
    """The features that matter to a seam's components. The others need no claim in `supports`."""
    remedies: ClassVar[Mapping[Feature, str]] = {}
    """What to tell a user who adds a feature that is not in `supports`."""

    type: str
    """The registered name."""

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("megatron.")

    @property
    def label(self) -> str:
        """How messages name the component."""
        return f"the {self.kind} {self.type}"

    def works_with(self, feature: Feature) -> bool:
        """Override this where the answer depends on the component's own keys."""
        return feature in self.supports or feature not in self.checked_features

    def components(self) -> Iterator[Any]:
        yield self
        yield from super().components()

    @model_validator(mode="wrap")
    @classmethod
    def _select_registered(cls, value: Any, build: ValidatorFunctionWrapHandler) -> Any:
        if "registry" not in vars(cls) or isinstance(value, Spec):
            return build(value)
        keys = dict(value) if isinstance(value, Mapping) else {"type": value}
        require(keys.get("type"), f"name the {cls.kind} in the entry type")
        name = str(keys.get("type")).lower()
        if name not in cls.registry:
            choices = f"Choose from {', '.join(sorted(cls.registry))}, or list"
            raise ValueError(
                f"unknown {cls.kind} {keys.get('type')}. {choices if cls.registry else 'List'} "
                "the file that defines it under plugins."
            )
        return cls.registry[name].model_validate(keys | {"type": name})


def register(name: str) -> Callable[[type[_SpecT]], type[_SpecT]]:
    """A class decorator that lets configs select a `Spec` by `name`."""

    def add(spec: type[_SpecT]) -> type[_SpecT]:
        if not hasattr(spec, "registry") or "registry" in vars(spec):
            raise UserError(f"{spec.__name__} must subclass one kind of spec, such as MixerSpec")
        if missing := sorted(spec.__abstractmethods__):
            raise UserError(f"{spec.__name__} must define {' and '.join(missing)}")
        if unknown := set(spec.supports) - ALL_FEATURES:
            raise UserError(
                f"{spec.__name__}.supports has {min(unknown)!r}. "
                f"Choose from {', '.join(get_args(Feature))}."
            )
        if not spec.is_built_in():
            spec.model_rebuild()  # a field of a type that no config can hold fails here
        taken = spec.registry.get(name.lower(), spec)
        # Running a notebook's cell again defines its class again.
        if taken is not spec and not taken.__module__ == spec.__module__ == "__main__":
            raise UserError(
                f"the {spec.kind} {name} is already registered, as "
                f"{taken.__module__}.{taken.__name__}. Choose another name."
            )
        spec.registry[name.lower()] = spec
        return spec

    return add


def registries() -> dict[str, dict[str, type[Spec]]]:
    """The registry of every seam that has been imported, by kind."""
    found, classes = {}, [Spec]
    for spec in classes:
        classes += spec.__subclasses__()
        if "registry" in vars(spec):
            found[spec.kind] = spec.registry
    return found
