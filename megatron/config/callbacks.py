"""The config keys that select callbacks, and those of the guards against bad steps."""

import re
from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, SerializeAsAny, model_validator

from megatron.config.registry import ALL_FEATURES, Spec
from megatron.config.section import Section, require


class CallbackSpec(Spec):
    """A callback's config keys. Subclass it, add typed fields, and `@register` it."""

    kind = "callback"
    registry: ClassVar[dict[str, type[Spec]]] = {}
    supports = ALL_FEATURES
    """Everything by default, since a callback runs outside the forward and backward passes."""

    name: str | None = None
    """The name of its state in checkpoints, by default `type`. Set it to use a type twice."""

    @property
    def state_name(self) -> str:
        return self.name or self.type

    @abstractmethod
    def build(self) -> Any:
        """Return a new `Callback`. Each rank calls this at every start, and after a rollback."""


class CallbackConfig(Section):
    """Callbacks"""

    callbacks: list[SerializeAsAny[CallbackSpec]] = []
    """The plugins' callbacks, in the order in which they run. Write each as `name` or `{type: name,
    key: value}`."""
    discard_callback_state: list[str] = []
    """Callbacks that were removed from the run, and whose saved state a resume may drop."""

    @model_validator(mode="after")
    def _check(self) -> "CallbackConfig":
        names = [spec.state_name for spec in self.callbacks]
        for name in names:
            require(
                re.fullmatch(r"[\w-]+", name),
                f"callbacks: the name {name!r} may have only letters, digits, _ and -",
            )
            require(names.count(name) == 1, f"callbacks has {name} twice. Give one another name.")
            require(
                name not in self.discard_callback_state,
                f"{name} is in both callbacks and discard_callback_state. Remove it from one.",
            )
        return self


class GuardConfig(Section):
    """Bad steps"""

    max_skipped_steps: PositiveInt = 50
    """Stop after this many steps in a row whose loss or gradients are not finite."""
    divergence_threshold: NonNegativeFloat = 0.5
    """A run has diverged if its last 10 losses are all this far above its baseline, which is the
    highest loss in its best 32 consecutive steps. The threshold grows in proportion for a baseline
    above 5. A data phase with another blend or length resets the baseline, and so does a resume
    with another dropout. Set 0 for a run whose loss is meant to rise."""
    spike_threshold: PositiveFloat | None = None
    """Roll back and skip batches when the loss is not finite, or stays this far above the running
    mean of about the last 20 good steps. With this key, the run also saves before its first step,
    so that it can always roll back."""
    spike_steps: PositiveInt = 3
    """How many losses in a row must exceed `spike_threshold` to make a spike."""
    spike_margin: PositiveInt = 20
    """A rollback also skips the batches of this many steps before and after the spike. It never
    reaches back past a data phase, an earlier rollback, or a resume that changed how the model is
    trained, such as its learning rate."""
    max_rollbacks: PositiveInt = 20
    """Stop at a spike once the run has rolled back this often. A run also stops where it would
    skip batches at the same step for the third time."""
