"""Settings of the run's length, batches and curriculum."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from megatron.config.section import Count, DeepSpeedBlock, Section, require
from megatron.errors import UserError

LENGTH_KEYS = ("train_iters", "train_tokens", "tokens_per_parameter", "train_epochs")
"""The keys that each set a run's length."""
_MOST_RAMP_SIZES = 4096


@dataclass(frozen=True)
class Batching:
    """How a step's samples are split: size = micro x accumulation x data ranks."""

    size: int
    micro: int
    accumulation: int

    def resized(self, size: int, growth: float) -> "Batching":
        """The batching of `size` samples `growth` times as long, with no larger micro-batch."""
        ranks = self.size // (self.micro * self.accumulation)
        if size % ranks:
            raise UserError(
                f"train_batch_size ({size}) must be a multiple of the {ranks} data ranks"
            )
        most = max(int(self.micro / growth), 1)
        micro = next(rows for rows in range(most, 0, -1) if size // ranks % rows == 0)
        return Batching(size, micro, size // ranks // micro)


class BatchRamp(Section):
    start: PositiveInt
    """The first batch size, in samples."""
    tokens: Count
    """The number of tokens after which the batch size is `train_batch_size`. Each smaller size
    trains on an equal share of them."""
    increment: PositiveInt | None = None
    """The number of samples by which the batch size grows each time. By default it doubles."""

    def sizes(self, last: int) -> list[int]:
        """The batch sizes below `last`."""
        if self.start >= last:
            raise UserError(
                f"train_batch_ramp.start ({self.start}) must be below the batch size ({last})"
            )
        if self.increment is None:
            return [self.start << n for n in range(((last - 1) // self.start).bit_length())]
        if len(sizes := range(self.start, last, self.increment)) > _MOST_RAMP_SIZES:
            raise UserError(f"train_batch_ramp has over {_MOST_RAMP_SIZES} sizes; raise increment")
        return list(sizes)


class CurriculumSchedule(Section):
    total_curriculum_step: PositiveInt | None = None
    """The step at which `max_difficulty` is reached."""
    difficulty_step: PositiveInt = 1
    """Lengths are rounded down to a multiple of this."""
    root_degree: PositiveFloat = 2
    """With `fixed_root`, the length grows as this root of the step number."""
    difficulty: list[PositiveInt] = []
    """With `fixed_discrete`, the sequence lengths, in order."""
    max_step: list[PositiveInt] = []
    """With `fixed_discrete`, the last step that uses each length."""


class Curriculum(DeepSpeedBlock):
    """DeepSpeed's `curriculum_learning` block."""

    enabled: bool = False
    """Train on only the start of each sample, and lengthen that part as the run goes on. The rest
    of the sample is not used."""
    curriculum_type: Literal["seqlen"] = "seqlen"
    """The quantity that grows. Only the sequence length is supported."""
    min_difficulty: PositiveInt = 1
    """The first sequence length."""
    max_difficulty: PositiveInt | None = None
    """The final sequence length. By default `seq_length`."""
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete"] = "fixed_linear"
    """How the length grows."""
    schedule_config: CurriculumSchedule = CurriculumSchedule()
    """The settings of `schedule_type`."""

    @property
    def steps(self) -> int:
        """The step after which the length no longer grows."""
        schedule = self.schedule_config
        return max([schedule.total_curriculum_step or 0, *schedule.max_step]) * self.enabled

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

    seed: Annotated[int, Field(gt=0, lt=2**32)] = 1234
    """The random seed for the initial weights, the order of the data and dropout."""
    seq_length: PositiveInt | None = None
    """Tokens in a sample. By default `max_position_embeddings`."""
    train_iters: PositiveInt | None = None
    """The number of optimizer steps. Set only one of `train_iters`, `train_tokens`,
    `tokens_per_parameter` and `train_epochs`. One given with `--set` replaces the one in a file."""
    train_tokens: Count | None = None
    """The number of tokens to train on, such as `300B`, rounded up to a whole step. Padding counts,
    and so do changes of the batch size and the sequence length."""
    tokens_per_parameter: Annotated[PositiveFloat, Field(le=1e9)] | None = None
    """The tokens to train on, as a multiple of the number of parameters. The embeddings and all
    experts count as parameters."""
    train_epochs: PositiveInt | None = None
    """The number of passes over the data. For token files it needs `pack_impl: packed` or
    `best_fit`, and no unequal `train_data_weights`."""
    cooldown_from: PositiveInt | None = None
    """Start a new run from this step in `save`, with a linear learning rate decay to `min_lr`."""
    cooldown_steps: PositiveInt | None = None
    """The number of steps in that cool-down. By default a quarter of `cooldown_from`."""
    train_batch_size: PositiveInt | None = None
    """The global batch size: the number of samples in a step, over all ranks."""
    train_batch_ramp: BatchRamp | None = None
    """Begin with smaller batches, which grow to `train_batch_size`. Each size must be a multiple of
    the number of data-parallel ranks. A resumed run cannot change the ramp."""
    train_micro_batch_size_per_gpu: PositiveInt | Literal["auto"] | None = None
    """The number of samples in one forward pass on one data-parallel rank. `auto` chooses the
    largest number that is estimated to fit in memory, and needs `train_batch_size`."""
    memory_per_rank_gib: PositiveFloat | None = None
    """The memory of one rank that `deepy plan` and a micro-batch size of `auto` assume. By default
    the device's."""
    gradient_accumulation_steps: PositiveInt | None = None
    """The number of micro-batches in a step. By default it follows from the two batch sizes, or is
    1 if only one of them is set."""
    curriculum_learning: Curriculum = Curriculum()
    """DeepSpeed's block for training on shorter sequences early in the run."""
    logit_z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, which is the squared log-sum-exp of the output logits. Logged
    losses leave it out."""
    mtp_num_layers: NonNegativeInt = 0
    """The number of extra layers for multi-token prediction. Each is a block of the last layer's
    kind, and shares the embedding and the output layer. Under LoRA they train in full. `finetune`
    from a checkpoint without them initialises them."""
    mtp_loss_weight: PositiveFloat = 0.3
    """The weight of the multi-token prediction loss, which is logged as `mtp_loss`. That loss is
    divided by the number of next-token labels, so it reads a little low on short documents."""
    eval_interval: NonNegativeInt = 1000
    """Steps between validations. 0 validates at the end only."""
    eval_iters: NonNegativeInt = 100
    """Global batches in a validation or test, unless `valid_tokens` is set. 0 turns both off.
    Tasks on examples, such as classification, always score every example."""
    valid_tokens: Count | None = None
    """The number of tokens in the validation set and in the test set, rounded up to whole samples.
    A smaller corpus is repeated. The default is `eval_iters` of the first step's batches, and stays
    fixed on resume; set this key to compare runs with different batch sizes."""
    eval_iters_per_dataset: NonNegativeInt = 0
    """Also score each validation or test corpus separately, on this many global batches. Without
    `valid_data_names`, a corpus is logged under its path, less the folders that all share."""
    exit_interval: PositiveInt | None = None
    """Save and stop at the next step that is a multiple of this."""

    def exits_after(self, step: int) -> bool:
        return self.exit_interval is not None and step % self.exit_interval == 0

    def batching(
        self, data_ranks: int, kept_size: int | None = None, phase_size: int | None = None
    ) -> Batching:
        """Derive the missing batch keys.

        `kept_size` is the batch with which a resumed run began, and `phase_size` the one that it
        has come to. The first need not suit the ranks once the run is past it.
        """
        size, accumulation = self.train_batch_size, self.gradient_accumulation_steps
        asked = self.train_micro_batch_size_per_gpu
        micro = 1 if asked == "auto" else asked  # until the ranks have met, and know their memory
        if kept_size:
            if size not in (None, kept_size):
                raise UserError(
                    f"train_batch_size is {size}, but the run being resumed has {kept_size}. "
                    "Restore it. To change the batch from here on, give the new train_batch_size "
                    "in an entry of data_phases."
                )
            size, accumulation = kept_size, None if micro else accumulation
            if phase_size and size % ((micro or accumulation or 1) * data_ranks):
                size = phase_size
        if not size:
            if not micro:
                raise UserError("set train_micro_batch_size_per_gpu, train_batch_size or both")
            size = micro * (accumulation or 1) * data_ranks
        per_rank = size // data_ranks
        micro = micro or max(per_rank // (accumulation or 1), 1)
        accumulation = accumulation or max(per_rank // micro, 1)
        if micro * accumulation * data_ranks == size:
            return Batching(size, micro, accumulation)
        stated = self.gradient_accumulation_steps and not kept_size
        whose = "the resumed run's batch" if kept_size else "train_batch_size"
        remedy = (
            f"The number of data ranks must be one of {_listed_divisors(size)}."
            if size % data_ranks
            else f"Set train_micro_batch_size_per_gpu to one of {_listed_divisors(per_rank)}"
            + (", and remove gradient_accumulation_steps." if stated else ".")
        )
        raise UserError(
            f"{whose} ({size}) is not train_micro_batch_size_per_gpu ({micro}) x "
            f"gradient_accumulation_steps ({accumulation}) x {data_ranks} data ranks. {remedy}"
        )

    @field_validator("train_micro_batch_size_per_gpu", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("write a whole number above 0, or auto") from None

    @model_validator(mode="after")
    def _check(self) -> "TrainingConfig":
        require(
            self.train_micro_batch_size_per_gpu != "auto"
            or (self.train_batch_size and not self.gradient_accumulation_steps),
            "train_micro_batch_size_per_gpu: auto needs train_batch_size, so that the batch does "
            "not depend on the device, and no gradient_accumulation_steps",
        )
        given = [key for key in LENGTH_KEYS if getattr(self, key)]
        require(len(given) < 2, f"{' and '.join(given)} exclude each other; keep one")
        require(self.cooldown_from or not self.cooldown_steps, "cooldown_steps needs cooldown_from")
        require(
            self.eval_iters or not self.eval_iters_per_dataset,
            "eval_iters_per_dataset needs eval_iters above 0",
        )
        return self


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _listed_divisors(number: int) -> str:
    return ", ".join(map(str, divisors(number)))
