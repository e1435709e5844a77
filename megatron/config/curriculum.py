"""DeepSpeed's `curriculum_learning` block."""

import math
from typing import Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from megatron.config.section import DeepSpeedBlock, Section, require


class CurriculumSchedule(Section):
    total_curriculum_step: PositiveInt | None = None
    """The step at which `max_difficulty` is reached."""
    difficulty_step: PositiveInt = 1
    """Lengths are rounded down to a multiple of this."""
    root_degree: PositiveFloat = 2
    """`fixed_root`: the length grows as this root of the step."""
    difficulty: list[PositiveInt] = []
    """`fixed_discrete`: the lengths, in order."""
    max_step: list[PositiveInt] = []
    """`fixed_discrete`: the last step of each length."""


class Curriculum(DeepSpeedBlock):
    enabled: bool = False
    """Train on the start of each sample only, on more of it as the run goes on."""
    curriculum_type: Literal["seqlen"] = "seqlen"
    """What grows."""
    min_difficulty: PositiveInt = 1
    """The first length."""
    max_difficulty: PositiveInt | None = None
    """The last length. By default `seq_length`."""
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete"] = "fixed_linear"
    """How the length grows."""
    schedule_config: CurriculumSchedule = CurriculumSchedule()
    """The numbers of that schedule."""

    def length(self, step: int, seq_length: int) -> int:
        """Tokens of each sample that step `step`, counted from 1, trains on."""
        schedule = self.schedule_config
        if not self.enabled:
            return seq_length
        if self.schedule_type == "fixed_discrete":
            passed = sum(step > last for last in schedule.max_step)
            return min(schedule.difficulty[min(passed, len(schedule.difficulty) - 1)], seq_length)
        longest = self.max_difficulty or seq_length
        degree = schedule.root_degree if self.schedule_type == "fixed_root" else 1
        grown = (step / (schedule.total_curriculum_step or 1)) ** (1 / degree)
        length = int(self.min_difficulty + (longest - self.min_difficulty) * grown)
        return min(length - length % schedule.difficulty_step, longest, seq_length)

    def common_factor(self, seq_length: int) -> int:
        """A number that divides every length of the curriculum, and `seq_length`."""
        schedule = self.schedule_config
        if not self.enabled:
            return seq_length
        if self.schedule_type == "fixed_discrete":
            return math.gcd(seq_length, *schedule.difficulty)
        return math.gcd(seq_length, schedule.difficulty_step, self.max_difficulty or 0)

    @model_validator(mode="after")
    def _check(self) -> "Curriculum":
        schedule = self.schedule_config
        if self.enabled and self.schedule_type == "fixed_discrete":
            require(
                schedule.difficulty
                and len(schedule.difficulty) - len(schedule.max_step) in (0, 1)
                and schedule.max_step == sorted(schedule.max_step),
                "fixed_discrete needs schedule_config.difficulty, and in max_step a rising "
                "step for each length but the last",
            )
        elif self.enabled:
            require(schedule.total_curriculum_step, "schedule_config needs total_curriculum_step")
            require(
                schedule.difficulty_step
                <= self.min_difficulty
                <= (self.max_difficulty or self.min_difficulty),
                "min_difficulty must lie between difficulty_step and max_difficulty",
            )
        return self
