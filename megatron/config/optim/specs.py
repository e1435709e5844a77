"""The optimizer seam, and the built-in optimizers' specs."""

import math
import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import NonNegativeFloat, ValidatorFunctionWrapHandler, model_validator

from megatron.config.registry import Feature, Spec, register
from megatron.config.section import require
from megatron.errors import UserError

SET_BY_DEEPY = ("lr", "weight_decay")
_ADAMW_NAMES = ("adam", "cpu_adam", "cpu_torch_adam")
_ALTERNATIVES = {
    "onebitadam": "Adam; more gradient_accumulation_steps also lessen the traffic",
    "sm3": "Adam8bit or Lion, which also keep less state",
    "madgrad_wd": "Adam, or a MADGRAD package's class by its dotted path",
}


class MupScaling(NamedTuple):
    """A parameter's sizes as multiples of the base model's. Without muP all are 1."""

    fan_in: float = 1
    """The number of inputs of a hidden matrix. 1 for an embedding or a vector."""
    rank: float = 1
    """The shorter side of a hidden matrix."""
    gradient: float = 1
    """The size of an entry of the gradient, which Adam's epsilon follows."""


class OptimizerSpec(Spec):
    """An optimizer. Subclass it with typed fields for its keys, and define `build`.

    A config gives the keys beside `type` or, as GPT-NeoX does, under `params`.
    """

    kind = "optimizer"
    registry: ClassVar[dict[str, type[Spec]]] = {}
    checked_features = frozenset({"xla", "neuron", "deepspeed", "offload", "lora"})
    supports = checked_features - {"xla"}
    """Every feature but XLA, where a new learning rate would compile a new graph."""
    remedies: ClassVar[Mapping[Feature, str]] = dict.fromkeys(checked_features, "use Adam")
    is_elementwise: ClassVar[bool] = False
    """True skips the start-up check that sharding a weight does not change its update."""
    is_quantized: ClassVar[bool] = False
    """The state is rounded in blocks, which depend on the layout, and is decoded to be saved."""
    gathers_matrices: ClassVar[bool] = False
    """Whether it needs whole matrices, and so defines `build_distributed` and not `build`."""
    update_copies: ClassVar[int] = 0
    """The temporary fp32 copies of one parameter that a step makes, for the planner."""
    has_untyped_keys: ClassVar[bool] = False
    """`params` may hold keys that are not fields, for a constructor that checks them."""

    type: str = "adamw"
    """`Adam` (which means AdamW, as do `cpu_adam` and `cpu_torch_adam`), `Adam8bit`, `SGD`, `Lion`,
    `Muon`, a plugin, or the dotted path of a `torch.optim.Optimizer` class."""
    params: dict[str, Any] = {}
    """The optimizer's arguments, such as `betas` and `eps`. `lr` is the peak learning rate."""

    def build(self, groups: list[dict[str, Any]], lr: float) -> Any:
        """A `torch.optim.Optimizer` over `groups`, which hold this rank's fp32 shards.

        deepy sets each group's `lr` and `weight_decay`, clips the gradients, and saves `state`.
        """
        raise UserError(f"{self.label} must define build")

    def build_distributed(self, shards: list[Any], config: Any, mesh: Any, dtype: Any) -> Any:
        """An `optim.Updater` of `shards`. All ranks call this together, with the `OptimConfig`."""
        raise UserError(f"{self.label} must define build_distributed")

    def takes(self, role: str) -> bool:
        """Whether it updates the parameters of a `ParamSpec.role`. `fallback` gets the others."""
        return True

    def mup_rate(self, scaling: MupScaling) -> float:
        """muP's factor on a parameter's rate. The default suits steps of a fixed size an entry."""
        return 1 / scaling.fan_in

    @property
    def fallback(self) -> "OptimizerSpec":
        return AdamWSpec()

    def for_role(self, role: str) -> "OptimizerSpec":
        return self if self.takes(role) else self.fallback

    @property
    def state_bytes(self) -> float:
        """The state's size for each weight, for the planner. By default as much as Adam's."""
        return 8

    @property
    def state_kind(self) -> str:
        """Optimizers of one kind can resume from each other's state."""
        return self.type

    @property
    def label(self) -> str:
        return f"optimizer.type {self.type}"

    @model_validator(mode="wrap")
    @classmethod
    def _read_neox_names(cls, value: Any, build: ValidatorFunctionWrapHandler) -> Any:
        if cls is not OptimizerSpec or isinstance(value, Spec):
            return build(value)
        keys = dict(value) if isinstance(value, Mapping) else {"type": value}
        name = str(keys.get("type") or "adamw").lower()
        require(name not in _ALTERNATIVES, f"not supported; use {_ALTERNATIVES.get(name)}")
        if "." in name:
            return OptimizerClassSpec.model_validate(keys)
        return build(keys | {"type": "adamw" if name in _ADAMW_NAMES else name})

    @model_validator(mode="before")
    @classmethod
    def _join_spellings(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """`params` gets every key, which is how checkpoints store them."""
        keys = {key: value for key, value in values.items() if value is not None}
        name = {"type": keys.pop("type")} if "type" in keys else {}
        nested = keys.pop("params", {})
        require(isinstance(nested, Mapping), "params takes a block of keys, such as {lr: 1.0e-3}")
        twice = ", ".join(key for key in keys if key in nested)
        require(not twice, f"{twice} is given both beside type and under params; keep one")
        known = (*cls.model_fields, *SET_BY_DEEPY, "betas", "eps")
        params = _checked_numbers({**nested, **{k: keys.pop(k) for k in known if k in keys}})
        untyped = params if cls.has_untyped_keys else SET_BY_DEEPY
        typed = {k: v for k, v in params.items() if k in cls.model_fields or k not in untyped}
        return keys | typed | name | {"params": params}


class OptimizerClassSpec(OptimizerSpec):
    """A `torch.optim.Optimizer` by its dotted path, whose constructor gets `params`."""

    has_untyped_keys = True
    path: ClassVar[str] = ""
    """By default, `type`."""
    defaults: ClassVar[dict[str, Any]] = {}

    def build(self, groups: list[dict[str, Any]], lr: float) -> Any:
        path, base = self.path or self.type, pkgutil.resolve_name("torch.optim.Optimizer")
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"optimizer.type: cannot import {path} ({error}). Install its package, or use Adam."
            ) from None
        if not (isinstance(found, type) and issubclass(found, base)):
            raise UserError(f"optimizer.type: {path} is not a subclass of torch.optim.Optimizer")
        given = {key: value for key, value in self.params.items() if key not in SET_BY_DEEPY}
        return found(groups, lr=lr, **self.defaults | given)


@register("adamw")
class AdamWSpec(OptimizerClassSpec):
    path, is_elementwise = "torch.optim.AdamW", True
    defaults: ClassVar[dict[str, Any]] = {"fused": True}
    supports = OptimizerSpec.checked_features


@register("adam8bit")
class Adam8bitSpec(OptimizerClassSpec):
    path, is_elementwise = "megatron.optim.low_memory.Adam8bit", True
    is_quantized, update_copies = True, 6
    supports = OptimizerSpec.supports - {"neuron"}

    @property
    def state_bytes(self) -> float:
        return 2 + 1 / 32

    @property
    def state_kind(self) -> str:
        return "adamw"


@register("sgd")
class SgdSpec(OptimizerClassSpec):
    path, is_elementwise = "torch.optim.SGD", True
    momentum: NonNegativeFloat = 0.0

    def mup_rate(self, scaling: MupScaling) -> float:
        return 1 / (scaling.fan_in * scaling.gradient)

    @property
    def state_bytes(self) -> float:
        return 4 if self.momentum else 0


@register("lion")
class LionSpec(OptimizerClassSpec):
    path, is_elementwise, update_copies = "megatron.optim.low_memory.Lion", True, 1

    @property
    def state_bytes(self) -> float:
        return 4


@register("muon")
class MuonSpec(OptimizerSpec):
    """Muon on the hidden matrices. `params` are those of the AdamW that takes the rest."""

    gathers_matrices, update_copies, has_untyped_keys = True, 3, True
    supports = frozenset({"neuron"})

    def build_distributed(self, shards: list[Any], config: Any, mesh: Any, dtype: Any) -> Any:
        return pkgutil.resolve_name("megatron.optim.muon.Muon")(shards, config, mesh, dtype)

    def takes(self, role: str) -> bool:
        return role == "matrix"

    def mup_rate(self, scaling: MupScaling) -> float:
        """An orthogonal step has Adam's size, but spread over all its singular values.

        So a matrix with a side shorter than `hidden_size`, such as a router, gets a lower rate.
        """
        return math.sqrt(scaling.rank) / scaling.fan_in

    @property
    def fallback(self) -> OptimizerSpec:
        return AdamWSpec(params=self.params)

    @property
    def state_bytes(self) -> float:
        return 4


def _checked_numbers(params: dict[str, Any]) -> dict[str, Any]:
    for key in ("lr", "eps", "weight_decay"):
        value = params.get(key, 0)
        numeric = type(value) in (int, float) and 0 <= value < math.inf
        require(
            numeric or (key == "eps" and isinstance(value, list)),
            f"{key} is {value!r}, which is not a number of at least 0 (such as 1.0e-8)",
        )
    betas = params.get("betas", [])
    require(
        isinstance(betas, list | tuple)
        and all(type(beta) in (int, float) and 0 <= beta < 1 for beta in betas),
        f"betas is {betas!r}; write numbers from 0 to below 1, such as [0.9, 0.95]",
    )
    return params | ({"betas": tuple(map(float, betas))} if betas else {})
