"""Detecting that a run's loss has risen or diverged, from the training loss of each step.

The baseline is the highest loss in the run's best 32 consecutive steps. It grows with the noise
of the batches, so no distribution needs to be assumed.

A run has diverged while its last 10 losses are one margin above the baseline, or three margins
above the highest loss of its first steps. It has also diverged while its last 3 losses are three
margins above both its first loss and a uniform guess.
"""

import math
import statistics
from typing import NamedTuple

from megatron.checkpoint.base import Counters, Health

_BASELINE_STEPS = 32
_RECENT_STEPS = 10
_STEPS_WORSE_THAN_CHANCE = 3
_EARLY_STEPS, _EARLY_SAMPLES = 5, 32
"""The steps or the samples that are enough for a first baseline."""
_EARLY_MARGINS = 3
_RISE_IN_MARGINS = 0.1
_LOSS_OF_FULL_MARGIN = 5.0
"""The margin grows in proportion above this loss, since a regression's has any scale."""
_NOT_FINITE = 1e300
"""The stand-in for a loss that is not finite, which JSON cannot hold."""


class Rules(NamedTuple):
    """The thresholds for a risen and a diverged loss."""

    threshold: float
    """`divergence_threshold`. With 0, no loss counts as diverged."""
    chance_loss: float | None
    """The loss of a uniform guess, or more. None for a regression."""

    def above(self, loss: float | None, margins: float) -> float:
        if loss is None or not self.threshold:
            return math.inf
        return loss + margins * self.threshold * max(loss / _LOSS_OF_FULL_MARGIN, 1)

    def limit(self, health: Health) -> float:
        """The loss above which the run diverges."""
        return min(
            self.above(health.baseline, 1),
            self.above(health.early_baseline, _EARLY_MARGINS),
            self.above(health.chance_loss, _EARLY_MARGINS),
        )

    def has_diverged(self, health: Health | None) -> bool:
        if health is None:
            return False
        ceiling = self.above(health.chance_loss, _EARLY_MARGINS)
        return _all_above(health, _RECENT_STEPS, self.limit(health)) or _all_above(
            health, _STEPS_WORSE_THAN_CHANCE, ceiling
        )

    def after_step(
        self, before: Counters, loss: float, batch_size: int, has_new_data: bool
    ) -> Health:
        """The health after one more step, whose loss is that of the weights of `before.step`."""
        health = before.health or _first_health(before)
        if has_new_data and not self.has_diverged(health):
            health = Health(before_rise=health.before_rise, before_limit=health.before_limit)
        loss = loss if math.isfinite(loss) else _NOT_FINITE
        losses = (*health.losses, loss)[-_BASELINE_STEPS:]
        baseline, early, chance = health.baseline, health.early_baseline, health.chance_loss
        if chance is None and self.chance_loss is not None and loss != _NOT_FINITE:
            chance = max(loss, self.chance_loss)  # large initial weights start above it
        is_enough = len(losses) >= _EARLY_STEPS or len(losses) * batch_size >= _EARLY_SAMPLES
        if (highest := max(losses)) != _NOT_FINITE:
            if early is None and is_enough:
                early = highest
            if len(losses) == _BASELINE_STEPS:
                baseline = highest if baseline is None else min(baseline, highest)
        level = statistics.median_low(losses[-_RECENT_STEPS:])
        is_within_limit = max(loss, level) <= min(self.limit(health), _NOT_FINITE / 2)
        has_risen = not is_within_limit or level > self.above(baseline, _RISE_IN_MARGINS)
        return Health(
            losses=losses,
            baseline=baseline,
            early_baseline=early,
            chance_loss=chance,
            before_rise=health.before_rise if has_risen else before.step,
            before_limit=before.step if is_within_limit else health.before_limit,
        )


def describe(health: Health) -> str:
    """Describe the losses of a run that has diverged."""
    level = statistics.median_low(health.losses[-_STEPS_WORSE_THAN_CHANCE:])
    marks = (health.baseline, health.early_baseline, health.chance_loss)
    best = min(mark for mark in marks if mark is not None)
    now = "not finite" if level == _NOT_FINITE else f"{level:.4g}"
    return f"the loss is {now}, and was {best:.4g} or less before step {health.before_limit + 1}"


def _first_health(before: Counters) -> Health:
    """The first record of a new run, or of one whose checkpoint has none."""
    step = max(before.step - before.bad_losses_in_a_row - 1, 0)
    has_settled = before.step >= _BASELINE_STEPS
    early = before.usual_loss if has_settled else None
    return Health(early_baseline=early, before_rise=step, before_limit=step)


def _all_above(health: Health, count: int, limit: float) -> bool:
    return len(health.losses) >= count and min(health.losses[-count:]) > limit
