"""Settings of what a run does about bad steps."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from megatron.config.section import Section


class GuardConfig(Section):
    """Bad steps"""

    max_skipped_steps: PositiveInt = 50
    """Stop after this many steps in a row whose loss or gradients are not finite."""
    divergence_threshold: NonNegativeFloat = 0.5
    """A run fails if it ends with its loss this far above its best. 0 turns this off."""
    spike_threshold: PositiveFloat | None = None
    """Roll back, and skip the batches, when the loss stays this far above its running mean."""
    spike_steps: PositiveInt = 3
    """How many such steps in a row make a spike."""
    spike_margin: PositiveInt = 20
    """The batches of this many steps before a spike, and after it, are skipped with its own."""
    max_rollbacks: PositiveInt = 20
    """Stop at a spike once the run has rolled back this often."""
