"""Settings of saving and loading."""

import math
import os
from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megatron.config.section import Section, require
from megatron.storage.credentials import NO_CREDENTIALS, holds_credential

PathOrUrl = Annotated[str, AfterValidator(os.path.expanduser)]


class CheckpointConfig(Section):
    """Checkpoints"""

    save: PathOrUrl | None = None
    """The folder or URL for checkpoints. If it holds a checkpoint of this run, the run resumes."""
    load: PathOrUrl | None = None
    """What to start from: a deepy or GPT-NeoX checkpoint, or a Hugging Face folder or name."""
    hf_config: PathOrUrl | None = None
    """A Hugging Face `config.json`, folder or name, whose model keys fill in those that you do not
    set. A smaller `num_layers` keeps the first layers, and the vocabulary size always comes from
    the tokenizer. It also supplies the folder's tokenizer, a `seq_length` of up to 4,096, and an
    `init_method_std` from `initializer_range`, capped at the larger of 0.02 and 1 /
    sqrt(`hidden_size`). Experts without a balancing bias get a balancing loss of 0.01 if the file's
    is 0 or above 0.1."""
    export_architecture: str | None = None
    """The family that `deepy export` tries first. By default that of `hf_config` or of `load`."""
    iteration: NonNegativeInt | None = None
    """Load this step instead of the latest: from `load`, or from `save` if `load` is unset."""
    finetune: bool = False
    """Load only the weights from `load`, and start at step 0 with a new optimizer."""
    checkpoint_factor: PositiveFloat | None = None
    """The number of steps between checkpoints. The last step is always saved. If no interval is
    set, in steps or in minutes, a job saves after 1, 2, 4, ... hours."""
    checkpoint_scale: Literal["linear", "log"] = "linear"
    """`log` saves at the powers of `checkpoint_factor` instead of its multiples."""
    extra_save_iters: list[NonNegativeInt] = []
    """More steps at which to save, where step 0 is the initial weights. These checkpoints are never
    deleted."""
    keep_last_n_checkpoints: PositiveInt | None = None
    """Delete this run's older checkpoints once there are more than this many. Allow disk space for
    a few more: one that is being written, and those that deepy keeps from before the loss went bad.
    GPT-NeoX's own checkpoints are never deleted."""
    milestone_factor: PositiveInt | None = None
    """Also save at the multiples of this step, and keep those weights forever in
    `<save>/milestones`. You can `load` that folder like a run, but it has no optimizer state."""
    max_failed_saves: NonNegativeInt = 2
    """How many saves in a row may fail with only a warning. The next failure stops the run."""
    no_save_optim: bool = False
    """Leave the optimizer's state out of checkpoints. Such a run resumes only with `no_load_optim`,
    which gives it a new optimizer at its place in the learning rate schedule."""
    no_load_optim: bool = False
    """Keep the step and the data position of `load`, but start a new optimizer and a new learning
    rate schedule."""
    checkpoint_validation_with_forward_pass: bool = False
    """Store the loss on a fixed input, and check after loading that the model still gives it."""
    s3_path: str | None = None
    """Also upload each checkpoint under this URL, such as `s3://bucket/run`. If an upload fails,
    deepy warns and deletes no intact checkpoint."""

    @property
    def has_interval(self) -> bool:
        return bool(self.checkpoint_factor or self.milestone_factor)

    def is_milestone(self, step: int) -> bool:
        return bool(self.milestone_factor and step and step % self.milestone_factor == 0)

    def is_due(self, step: int) -> bool:
        factor = self.checkpoint_factor
        if step in self.extra_save_iters or self.is_milestone(step):
            return True
        if not factor or step == 0:
            return False
        if self.checkpoint_scale == "linear":
            return step % factor == 0
        power = math.floor(math.log(step, factor))
        return step in (int(factor**power), int(factor ** (power + 1)))

    @model_validator(mode="after")
    def _check(self) -> "CheckpointConfig":
        factor = self.checkpoint_factor or 2
        require(
            factor > 1 if self.checkpoint_scale == "log" else factor == int(factor),
            "checkpoint_factor must be a whole number, or above 1 with checkpoint_scale: log",
        )
        require(self.iteration is None or self.load or self.save, "iteration needs load or save")
        require(not self.s3_path or self.save, "s3_path needs save")
        require(not self.save or self.s3_path != self.save, "s3_path must differ from save")
        # Not a check of the field, whose message would repeat the value.
        for key in ("save", "load", "hf_config", "s3_path"):
            require(not holds_credential(getattr(self, key) or ""), f"{key}: {NO_CREDENTIALS}")
        return self
