"""Settings of the optimizer and of the learning-rate schedule."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    model_validator,
)

from megatron.config.optim.groups import OneOrMore, ParameterRole, ParamGroup
from megatron.config.optim.specs import SET_BY_DEEPY, Adam8bitSpec, AdamWSpec, OptimizerSpec
from megatron.config.section import Probability, Section, require

DecayStyle = Literal["linear", "cosine", "exponential", "constant", "wsd"]
Share = Annotated[float, Field(ge=0, le=1)]
_ROLES = get_args(ParameterRole)
_MOST_INDEPENDENT_DECAY = 0.05


class Schedule(Section):
    """The learning-rate schedule in absolute steps, as checkpoints store it."""

    lr: float
    min_lr: float
    lr_decay_style: DecayStyle
    lr_decay_iters: int
    warmup_iters: float
    wsd_decay_iters: float = 0


class OptimConfig(Section):
    """Optimizer and schedule"""

    optimizer: OptimizerSpec = AdamWSpec()
    """The optimizer and its arguments."""
    use_bnb_optimizer: bool = False
    """Store Adam's moments in 8 bits. This is the same as `optimizer.type: Adam8bit`."""
    lr: NonNegativeFloat = 0.001
    """The peak learning rate. It may also be given as `optimizer.params.lr`."""
    weight_decay: NonNegativeFloat = 0.1
    """Weight decay of the matrices and embeddings; norms and biases have none. It is decoupled from
    the gradient except under SGD, and may also be given in `optimizer.params`."""
    independent_weight_decay: bool = False
    """Do not multiply `weight_decay` by the peak learning rate. A step at the peak then removes the
    fraction `weight_decay` of each weight, which must be below 0.05. The decay still follows the
    shape of the schedule."""
    param_groups: OneOrMore[ParamGroup] = []
    """Groups of parameters that have their own learning rate, weight decay or optimizer, or are
    frozen. Where groups overlap, a later entry overrides the keys that it sets. `deepy plan` and
    MFU count every group as if the top-level optimizer trained it."""
    muon_momentum: Probability = 0.95
    """Muon's momentum. With Muon, `optimizer.params` configures the AdamW that updates the
    remaining parameters."""
    muon_steps: PositiveInt = 5
    """Number of Newton-Schulz iterations with which Muon orthogonalises an update. They run in bf16
    unless the run is in fp32."""
    qk_clip: PositiveFloat | None = None
    """After each update, scale down the query and key weights of any head whose largest attention
    logit exceeded this threshold. Kimi K2's MuonClip uses 100. It does not work with a QK norm or
    with LoRA, and leaves frozen weights alone."""
    gradient_clipping: NonNegativeFloat = 1.0
    """Clip the gradients to this global norm. 0 turns clipping off."""
    lr_decay_style: DecayStyle = "linear"
    """How the learning rate changes after the warm-up. `linear` falls towards 0 and stops at
    `min_lr`, `cosine` falls to `min_lr`, and `exponential` halves over the schedule. `wsd` holds
    the peak, and then falls linearly to `min_lr`."""
    lr_decay_iters: PositiveInt | None = None
    """Length of the learning-rate schedule in steps, including the warm-up. By default
    `train_iters`."""
    lr_decay_fraction: PositiveFloat | None = None
    """Length of the schedule as a fraction of `train_iters`. `lr_decay_iters` takes precedence."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate never decays below this value."""
    warmup: Share = 0.01
    """The fraction of the schedule over which the learning rate rises linearly to its peak."""
    warmup_steps: NonNegativeInt | None = None
    """Length of the warm-up in steps. Set either this key or `warmup`."""
    wsd_decay_fraction: Annotated[Share, Field(gt=0)] = 0.2
    """With `lr_decay_style: wsd`, the final fraction of the schedule, over which the learning rate
    falls."""
    override_lr_scheduler: bool = False
    """On resume, follow this config's learning-rate schedule even if the checkpoint's differs."""
    use_checkpoint_lr_scheduler: bool = False
    """On resume, follow the checkpoint's learning-rate schedule even if this config's differs."""

    @property
    def optimizer_spec(self) -> OptimizerSpec:
        """The optimizer in effect, which `use_bnb_optimizer` may have changed."""
        if self.use_bnb_optimizer:
            return Adam8bitSpec(type="adam8bit", params=self.optimizer.params)
        return self.optimizer

    def optimizer_for(self, role: str, named: OptimizerSpec | None = None) -> OptimizerSpec:
        """The optimizer of a parameter of this role, whose group may have `named` one."""
        own = self.optimizer_spec
        if named is None or not (named.params or named.takes(role)):
            return own.for_role(role)
        same = [spec for spec in (own, own.for_role("other")) if spec.type == named.type]
        return (same[0] if same and not named.params else named).for_role(role)

    @property
    def optimizer_specs(self) -> list[OptimizerSpec]:
        """Each distinct optimizer that some parameter may get."""
        named = [None, *(group.optimizer for group in self.param_groups if group.optimizer)]
        specs = [self.optimizer_for(role, spec) for spec in named for role in _ROLES]
        return [spec for index, spec in enumerate(specs) if spec not in specs[:index]]

    @property
    def groups_name_blocks(self) -> bool:
        return any(group.names_blocks for group in self.param_groups)

    @property
    def has_quantized_state(self) -> bool:
        return any(spec.is_quantized for spec in self.optimizer_specs)

    @property
    def state_kind(self) -> str:
        named = (group.optimizer for group in self.param_groups if group.optimizer)
        return " and ".join(spec.state_kind for spec in (self.optimizer_spec, *named))

    @property
    def optimizer_name(self) -> str:
        return self.optimizer_spec.type

    def components(self) -> Iterator[Any]:
        yield self.optimizer_spec
        yield from (group.optimizer for group in self.param_groups if group.optimizer)

    def schedule(self, train_iters: int) -> Schedule:
        length = self.lr_decay_iters or max(int(train_iters * (self.lr_decay_fraction or 1)), 1)
        warmup, fall = self.warmup * length, self.wsd_decay_fraction * length
        if self.warmup_steps is not None:
            warmup = self.warmup_steps
            # A fall that began during the warm-up would make the rate jump at its end.
            fall = min(fall, max(length - warmup, 1))
        return Schedule(
            lr=self.lr,
            min_lr=self.min_lr,
            lr_decay_style=self.lr_decay_style,
            lr_decay_iters=length,
            warmup_iters=warmup,
            wsd_decay_iters=fall * (self.lr_decay_style == "wsd"),
        )

    @field_serializer("warmup")
    def _unless_replaced(self, share: float) -> float | None:
        return share if self.warmup_steps is None else None

    @model_validator(mode="before")
    @classmethod
    def _lift_from_params(cls, values: dict[str, Any]) -> dict[str, Any]:
        try:
            params = OptimizerSpec.model_validate(values.get("optimizer") or {}).params
        except ValueError:
            return values  # the field's own validation reports it
        lifted = {key: params[key] for key in SET_BY_DEEPY if key in params}
        for key, nested in lifted.items():
            require(
                values.get(key) in (None, nested),
                f"{key} is {values.get(key)} but optimizer.params.{key} is {nested}; keep one",
            )
        return values | lifted

    @model_validator(mode="after")
    def _check(self) -> "OptimConfig":
        require(
            self.warmup_steps is None or "warmup" not in self.model_fields_set,
            "warmup and warmup_steps exclude each other; keep one",
        )
        require(
            self.min_lr <= self.lr,
            f"min_lr ({self.min_lr}) exceeds the peak rate, optimizer.params.lr ({self.lr})",
        )
        require(
            not (self.override_lr_scheduler and self.use_checkpoint_lr_scheduler),
            "override_lr_scheduler and use_checkpoint_lr_scheduler contradict each other",
        )
        require(
            not self.use_bnb_optimizer or self.optimizer.type in ("adamw", "adam8bit"),
            "use_bnb_optimizer works only with optimizer.type: Adam",
        )
        decays = [self.weight_decay, *(group.weight_decay or 0 for group in self.param_groups)]
        require(
            not self.independent_weight_decay or max(decays) < _MOST_INDEPENDENT_DECAY,
            f"with independent_weight_decay, a weight_decay of {max(decays)} would remove that "
            "fraction of each weight in every step. Multiply your usual weight_decay by the "
            "learning rate, which gives a value near 1.0e-4",
        )
        require(
            self.lr or not any(group.lr for group in self.param_groups),
            "an lr in param_groups needs a top-level lr above 0. To train only some parameters, "
            "put the others in a group with frozen: true",
        )
        require(
            self.lr_decay_style != "wsd"
            or self.warmup_steps is not None
            or self.warmup + self.wsd_decay_fraction <= 1,
            "warmup and wsd_decay_fraction add up to more than the whole schedule",
        )
        return self
