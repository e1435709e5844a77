"""An entry of `param_groups`: some parameters, and how they are trained."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    PositiveFloat,
    WithJsonSchema,
    model_validator,
)

from megatron.config.optim.specs import SET_BY_DEEPY, OptimizerSpec
from megatron.config.section import Section, require

ParameterRole = Literal[
    "matrix",  # a hidden layer's 2-D weight, which Muon takes
    "embedding",  # the token embedding
    "position",  # a table of position embeddings or biases
    "output",  # the language model's output layer
    "head",  # an objective's own output layer, which LoRA trains in full
    "norm",
    "bias",
    "adapter",
    "other",
]
_T = TypeVar("_T")
OneOrMore = Annotated[
    list[_T],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array"}]}),
]


class ParamGroup(Section):
    """The parameters that have one of `roles` and one of `names`. Either may be left out."""

    roles: OneOrMore[Annotated[ParameterRole, BeforeValidator(lambda r: str(r).lower())]] = []
    """Select parameters by role: `matrix` (the blocks' weight matrices), `embedding`, `position`,
    `output` (an untied output layer), `head` (a task's output layer), `norm`, `bias`, `adapter` or
    `other`. A tied output layer counts as `embedding`."""
    names: OneOrMore[str] = []
    """Select parameters by shell patterns that match the whole name, such as `block[0-3].*`. If
    `roles` is also set, a parameter must match both."""
    lr: PositiveFloat | None = None
    """The group's peak learning rate. It follows the shape of the run's schedule."""
    lr_scale: PositiveFloat | None = None
    """The group's learning rate as a multiple of the run's. Set either this key or `lr`."""
    weight_decay: NonNegativeFloat | None = None
    """Weight decay of every parameter in the group, including its norms and biases."""
    optimizer: OptimizerSpec | None = None
    """The group's optimizer: a name, or a block like the top-level `optimizer`. In a Muon run, the
    bare name `adamw` uses the top-level `optimizer.params`."""
    frozen: bool | None = None
    """Do not train the group. It has no gradients, fp32 master weights or optimizer state, and is
    saved in the compute dtype. `false` makes an exception to an earlier entry."""

    @property
    def names_blocks(self) -> bool:
        """Whether a pattern picks blocks by number, and so suits only one depth."""
        return any(re.match(r"\*?(block)?[\d\[?]", name) for name in self.names)

    def matches(self, name: str, role: str) -> bool:
        has_name = not self.names or any(fnmatchcase(name, pattern) for pattern in self.names)
        return has_name and (not self.roles or role in self.roles)

    def changes(self, peak: float) -> dict[str, object]:
        """The keys that the entry sets, with `lr` as an `lr_scale` of the config's `peak`."""
        values = dict(self) | ({"lr_scale": self.lr / peak} if self.lr else {})
        keys = ("lr_scale", "weight_decay", "optimizer", "frozen")
        return {key: values[key] for key in keys if values[key] is not None}

    @model_validator(mode="after")
    def _check(self) -> "ParamGroup":
        require(self.roles or self.names, "select the group's parameters with roles or names")
        require(
            not (self.lr and self.lr_scale), "lr and lr_scale both set the learning rate; keep one"
        )
        changes = self.changes(peak=1)
        require(changes, "the group changes nothing; set lr, weight_decay, optimizer or frozen")
        require(
            not self.frozen or len(changes) == 1,
            "a frozen group cannot also set lr, lr_scale, weight_decay or optimizer",
        )
        for key in SET_BY_DEEPY if self.optimizer else ():
            assert self.optimizer
            require(key not in self.optimizer.params, f"move {key} out of the group's optimizer")
        return self
