"""The `task` key, which selects the training objective, and the keys of example files."""

import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, ValidationError, field_serializer, model_validator

from megatron.config.registry import ALL_FEATURES, Spec, register
from megatron.config.section import require
from megatron.config.task.distill import DistillKeys
from megatron.config.task.preferences import (
    PREFERENCE_TASKS,
    PreferenceKeys,
    asked_task,
    with_neox_spellings,
)

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
HEAD_KEYS = ("task", "problem_type", "label_names")
"""The keys that say what the model's outputs mean, and so belong to its weights."""
REWARD_HEAD = {"problem_type": "regression", "label_names": ["reward"]}
"""The head of a reward model, by which an exported one is known again."""
DYNAMIC_FEATURES = ALL_FEATURES - {"xla", "neuron", "cuda_graphs"}
"""The features that do not trace or record the step, and so accept any PyTorch code."""


class Objective(Spec):
    """What a run trains for: the data that it reads, the model's head, and the loss.

    Most plugins subclass `TokenObjective` or `SequenceObjective` instead of this class.
    """

    kind = "task"
    registry: ClassVar[dict[str, type[Spec]]] = {}
    checked_features = ALL_FEATURES - {"decoding"}
    data_source: ClassVar[str] = "token_files"
    """The data source that it reads unless the config names another."""
    reads_examples: ClassVar[bool] = False
    """Whether micro-batches are examples packed into one row of any length, not token rows."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """The names of the metrics that the loss returns. All pipeline stages need them in advance."""
    training_metrics: ClassVar[tuple[str, ...]] = ()
    """Those of `metrics` that have no value on a held-out set of tokens."""
    callback: ClassVar[str | None] = None
    """The `module:Class` path of a `Callback` that runs before all others."""

    head: str = "lm"
    """The task that the trained model loads, predicts and exports as. The class sets it."""

    def loss(self, head: Any, hidden: Any, batch: Any) -> Any:
        """Return one micro-batch's `Loss`, summed over this rank's tokens or examples.

        `head` is a class of `megatron.model.head`, `hidden` the output of its final norm, and
        `batch` the micro-batch's `Context`. The default is the head's standard loss.
        """
        return head.loss(hidden, batch)

    def count(self, batch: Any) -> Any:
        """Return a data rank's part of what the step's summed loss and metrics are divided by."""
        return batch.loss_tokens()

    def build_callback(self) -> Any:
        """Return the objective's own `Callback`, such as for a pass before training, or None."""
        return pkgutil.resolve_name(self.callback)() if self.callback else None

    @property
    def label(self) -> str:
        return f"task: {self.type}"

    @property
    def metric_names(self) -> tuple[str, ...]:
        """`metrics`, and any that a base class adds."""
        return self.metrics

    @property
    def has_lm_head(self) -> bool:
        return self.head == "lm"

    def logit_columns(self, vocab_size: int) -> int:
        """The number of logits that the head computes for every token."""
        return vocab_size if self.has_lm_head else 0

    @model_validator(mode="after")
    def _check_head(self) -> "Objective":
        own = type(self).model_fields["head"]
        expected = own.get_default(call_default_factory=True, validated_data={"type": self.type})
        require(self.head == expected, f"task: {self.type} always has the head {expected}")
        return self


@register("lm")
class LanguageModeling(Objective):
    """Next-token prediction with cross-entropy, fused with the output layer."""

    supports = ALL_FEATURES


@register("distill")
class DistillObjective(Objective):
    """Next-token prediction beside the KL divergence from a teacher's distribution."""

    supports = DYNAMIC_FEATURES
    metrics, training_metrics = ("cross_entropy", "kl"), ("kl",)
    callback = "megatron.training.callbacks.same_teacher:SameTeacher"

    def loss(self, head: Any, hidden: Any, batch: Any) -> Any:
        loss = pkgutil.resolve_name("megatron.objectives.distill:distillation_loss")
        return loss(head, hidden, batch)


class ExampleObjective(Objective):
    """An objective on whole texts, whose loss and fields an `ExampleTask` defines."""

    reads_examples = True
    supports = DYNAMIC_FEATURES
    remedies = dict.fromkeys(("xla", "neuron"), "each new tensor shape would need a compilation")
    sequence_task: ClassVar[type | str]
    """The task's class, or its `module:Class` path."""


class SequenceObjective(ExampleObjective):
    """An objective on whole texts, whose head, loss and fields a `SequenceTask` defines.

    Set `sequence_task` to the task's class. To change only a classifier's loss, subclass
    `ClassificationObjective` and `Classification` instead: the result is a plain classifier.
    """

    data_source = "example_files"

    head: str = Field(default_factory=lambda keys: keys.get("type"))


@register("classification")
class ClassificationObjective(SequenceObjective):
    """One label, several labels or numbers for each text."""

    sequence_task: ClassVar[type | str] = "megatron.tasks.classification:Classification"

    head: str = "classification"


@register("embedding")
class EmbeddingObjective(SequenceObjective):
    """A vector for each text, trained with a contrastive loss."""

    sequence_task: ClassVar[type | str] = "megatron.tasks.embedding:Contrastive"

    head: str = "embedding"


class AnswerObjective(ExampleObjective):
    """An objective on the log-probabilities of answers, under the model and its reference."""

    data_source = "preference_files"
    callback = "megatron.training.callbacks.reference:Reference"


@register("dpo")
class DpoObjective(AnswerObjective):
    """Direct preference optimization, on pairs of a chosen and a rejected answer."""

    sequence_task: ClassVar[type | str] = "megatron.tasks.preferences.dpo:Dpo"
    metrics = ("reward_chosen", "reward_rejected", "margin", "accuracy", "chosen_cross_entropy")


@register("kto")
class KtoObjective(AnswerObjective):
    """Kahneman-Tversky optimization, on single answers that are desirable or not."""

    sequence_task: ClassVar[type | str] = "megatron.tasks.preferences.kto:Kto"
    metrics = ("reward_chosen", "reward_rejected", "margin", "accuracy", "kl")


@register("reward")
class RewardObjective(SequenceObjective):
    """A reward model: a sequence classifier with one output, trained on pairs."""

    data_source = "preference_files"
    sequence_task: ClassVar[type | str] = "megatron.tasks.preferences.reward:Reward"
    metrics = ("reward_chosen", "reward_rejected", "margin", "accuracy")

    head: str = "classification"


class TaskConfig(DistillKeys, PreferenceKeys):
    """Task"""

    task: Objective = Field(default="lm", validate_default=True)
    """What the model is trained for: `lm`, `classification`, `embedding`, `dpo`, `kto`, `reward`,
    `distill`, or a plugin's objective. By default the task of the model in `load`."""
    problem_type: ProblemType | None = None
    """The kind of `classification`. By default it is inferred from the training labels."""
    label_names: Annotated[list[str], Field(min_length=1)] | None = None
    """A name for each output of `classification`. By default the training labels, sorted. Labels
    that are whole numbers index this list from 0, unless the names are numerals themselves."""
    text_key: str = "text"
    """The field or column that holds an example's text. Classification and embedding tasks add no
    end-of-text token to it."""
    label_key: str = "label"
    """The field or column that holds an example's label, for `classification` and `kto`."""
    positive_key: str = "positive"
    """The field or column that holds an example's matching text, for `embedding`. Pairs that share
    a matching text still count as each other's negatives, so remove such duplicates."""
    long_examples: Literal["cut", "skip", "refuse"] = "cut"
    """What to do with a text of over `seq_length` tokens: `cut` its end, or `refuse` it and stop.
    Preference tasks can also `skip` it, which is their default. Cuts and skips are counted."""
    embedding_temperature: PositiveFloat = 0.05
    """`embedding`'s contrastive loss divides the cosine similarities by this."""

    @property
    def objective(self) -> Objective:
        return self.task

    @property
    def head(self) -> dict[str, Any]:
        """The values of `HEAD_KEYS`. Objectives that train the same kind of model agree on them."""
        return {key: getattr(self, key) for key in HEAD_KEYS} | {"task": self.task.head}

    @field_serializer("task")
    def _as_stored(self, task: Objective) -> str | dict[str, Any]:
        """The name alone where that says everything, as every checkpoint format has stored it."""
        keys = task.model_dump(mode="json")
        return task.type if keys == {"type": task.type, "head": task.type} else keys

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, values: Any) -> Any:
        return with_neox_spellings(values) if isinstance(values, Mapping) else values

    @model_validator(mode="after")
    def _check(self) -> "TaskConfig":
        self.check_preference_keys(self.task.type)
        self.check_distill_keys(self.task.type)
        require(
            self.long_examples != "skip" or self.task.type in PREFERENCE_TASKS,
            "long_examples: skip needs task: dpo, kto or reward",
        )
        require(
            self.task.head == "classification" or not (self.problem_type or self.label_names),
            "problem_type and label_names need task: classification",
        )
        names = self.label_names or []
        require(len(set(names)) == len(names), "label_names lists a name twice")
        return self


def objective_in(values: Mapping[str, Any]) -> Objective:
    """The objective that unchecked settings select. Building the config reports an invalid one."""
    try:
        return TaskConfig.model_validate({"task": asked_task(values)}).objective
    except ValidationError:
        return TaskConfig().objective


def stored_head(stored: Mapping[str, Any]) -> dict[str, Any]:
    """`TaskConfig.head` of a checkpoint's settings. It does not need the objective's plugin."""
    task = stored.get("task") or "lm"
    name = task.get("head") if isinstance(task, Mapping) else task
    return {key: stored.get(key) for key in HEAD_KEYS} | {"task": name}


def head_defaults(given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that a config takes from a checkpoint's head: none, if it asks for another head."""
    head, task, asked = stored_head(stored), stored.get("task"), asked_task(given)
    if head["task"] == "lm" or (asked and objective_in(given).head != head["task"]):
        return {}
    # A plugin's own head may depend on its keys, and a reward model reads its texts differently.
    if isinstance(task, Mapping) and task.get("type") in (head["task"], "reward"):
        head["task"] = task
    elif asked and not given.get("task"):  # `train_impl`, which another `task` would contradict
        head["task"] = asked
    if stored.get("text_as_chat") and (not asked or objective_in(given).type == "reward"):
        head["text_as_chat"] = True
    return head
