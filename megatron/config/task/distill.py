"""The keys of `task: distill`."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from megatron.config.checkpoint import PathOrUrl
from megatron.config.data import TokenizerConfig
from megatron.config.model import ModelConfig
from megatron.config.section import LocalPath, Section, require

_OWN_LAYOUT_KEYS = ("expert_parallel_size", "zero_optimization", "pipeline_blocks")
"""The keys in which a teacher's layout may differ from the student's."""


class DistillKeys(Section):
    """The distillation keys of `TaskConfig`."""

    teacher: PathOrUrl | None = None
    """The model that `task: distill` learns from, written like `load`. It runs in the student's
    precision and needs as many positions as the student. Embedding rows that the student lacks are
    left out of its distribution. If its own run is still training, name one step's folder. Unless
    `teacher_log_probs` is set, a micro-batch size of `auto` needs `memory_per_rank_gib`, and a
    pipeline's last stage holds the teacher's final hidden states for a whole step."""
    teacher_settings: dict[str, Any] | None = None
    """Model and tokenizer keys that the teacher's checkpoint lacks, and its own
    `expert_parallel_size`, `zero_optimization` or `pipeline_blocks`."""
    teacher_log_probs: LocalPath | None = None
    """A folder in which the teacher's top-k log-probabilities are stored before training. All hosts
    must share it, and it cannot be a URL. A run that finds all its samples there needs no
    `teacher`, unless `spike_threshold` skips batches. `deepy bench` and `deepy verify` use
    synthetic values instead."""
    teacher_top_k: PositiveInt | None = None
    """How many tokens' log-probabilities are stored. By default as many as in the folder, or 32."""
    distill_temperature: PositiveFloat = 1.0
    """The teacher's and the student's logits are divided by this in the KL divergence, which is
    then multiplied by its square. TRL's `GKDTrainer` leaves that factor out."""
    distill_weight: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The weight of the KL divergence. The next-token loss gets 1 minus this. The two terms are
    logged as `kl` and `cross_entropy`."""

    @property
    def runs_teacher(self) -> bool:
        """Whether a teacher stays in memory beside the student. The planner does not count it."""
        return bool(self.teacher and not self.teacher_log_probs)

    def check_distill_keys(self, task: str) -> None:
        if task != "distill":
            for key, field in DistillKeys.model_fields.items():
                require(getattr(self, key) == field.default, f"{key} needs task: distill")
            return
        require(
            self.teacher or self.teacher_log_probs,
            "task: distill needs teacher, or teacher_log_probs that a run has stored",
        )
        require(
            self.teacher_log_probs or not self.teacher_top_k,
            "teacher_top_k needs teacher_log_probs. Without it, the whole distribution is used",
        )
        allowed = {*ModelConfig.model_fields, *TokenizerConfig.model_fields, *_OWN_LAYOUT_KEYS}
        for key in self.teacher_settings or ():
            require(
                key in allowed,
                f"teacher_settings has {key}. It takes the keys of a model and its tokenizer, "
                f"and {', '.join(_OWN_LAYOUT_KEYS)}",
            )
