"""Settings of the run's length, batches and objective."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megatron.config.section import Block, Section, require
from megatron.errors import UserError


@dataclass(frozen=True)
class Batching:
    """How a step's samples are dealt out: size = micro x accumulation x data ranks."""

    size: int
    micro: int
    accumulation: int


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


class Curriculum(Block):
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


class TrainingConfig(Section):
    """Training"""

    task: Literal["lm"] = "lm"
    """What the model learns: to predict the next token."""
    seed: Annotated[int, Field(gt=0, lt=2**32)] = 1234
    """Fixes the initial weights, the order of the data and dropout."""
    seq_length: PositiveInt | None = None
    """Tokens in a sample. By default `max_position_embeddings`."""
    train_iters: PositiveInt | None = None
    """Number of optimizer steps."""
    train_epochs: PositiveInt | None = None
    """Number of passes over the data, in place of `train_iters`."""
    train_batch_size: PositiveInt | None = None
    """Samples in a step, over all ranks."""
    train_micro_batch_size_per_gpu: PositiveInt | None = None
    """Samples in one forward pass of one data rank."""
    gradient_accumulation_steps: PositiveInt | None = None
    """Micro-batches in a step. Derived where the two batch sizes are given, else 1."""
    curriculum_learning: Curriculum = Curriculum()
    """Shorter sequences early in the run."""
    logit_z_loss: NonNegativeFloat = 0.0
    """Weight of a penalty on the squared log of the softmax's sum. Logged losses leave it out."""
    eval_interval: NonNegativeInt = 1000
    """Steps between validations. 0 validates at the end only."""
    eval_iters: NonNegativeInt = 100
    """Global batches in a validation or test. 0 turns both off."""
    exit_interval: PositiveInt | None = None
    """Save and stop at the next step that is a multiple of this."""

    def exits_after(self, step: int) -> bool:
        return self.exit_interval is not None and step % self.exit_interval == 0

    def batching(self, data_ranks: int, kept_size: int | None = None) -> Batching:
        """Derive the missing batch keys. `kept_size` is the batch of the run that is resumed."""
        size, accumulation = self.train_batch_size, self.gradient_accumulation_steps
        micro = self.train_micro_batch_size_per_gpu
        if kept_size:
            if size not in (None, kept_size):
                raise UserError(
                    f"train_batch_size is {size}, but the run being resumed has {kept_size}. "
                    "Restore it, or start a new run from these weights with finetune: true."
                )
            size, accumulation = kept_size, None if micro else accumulation
        if not size:
            if not micro:
                raise UserError("set train_micro_batch_size_per_gpu, train_batch_size or both")
            size = micro * (accumulation or 1) * data_ranks
        per_rank = size // data_ranks
        micro = micro or max(per_rank // (accumulation or 1), 1)
        accumulation = accumulation or max(per_rank // micro, 1)
        if micro * accumulation * data_ranks == size:
            return Batching(size, micro, accumulation)
        whose = "the resumed run's batch" if kept_size else "train_batch_size"
        remedy = (
            f"The number of data ranks must be one of {_divisors(size)}."
            if size % data_ranks
            else f"Micro-batch sizes that fit, with the accumulation left to be derived: "
            f"{_divisors(per_rank)}."
        )
        raise UserError(
            f"{whose} ({size}) is not train_micro_batch_size_per_gpu ({micro}) x "
            f"gradient_accumulation_steps ({accumulation}) x {data_ranks} data ranks. {remedy}"
        )

    @model_validator(mode="after")
    def _check(self) -> "TrainingConfig":
        require(
            not (self.train_iters and self.train_epochs),
            "train_iters and train_epochs exclude each other; remove one",
        )
        return self


def _divisors(number: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
