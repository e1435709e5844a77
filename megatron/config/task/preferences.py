"""The keys of `task: dpo`, `kto` and `reward`, and the data source that they read."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from megatron.config.data import SPLITS, DataSource, SplitName
from megatron.config.registry import register
from megatron.config.section import LocalPath, Section, require

PREFERENCE_TASKS = ("dpo", "kto", "reward")
_TASK_OF_TRAIN_IMPL = {"dpo": "dpo", "kto": "kto", "rm": "reward"}
_INERT_IN_NEOX = (
    *("dpo_beta", "dpo_reference_free", "precompute_model_name"),
    *("kto_beta", "kto_desirable_weight", "kto_undesirable_weight"),
)
"""Keys that GPT-NeoX's configs may carry under any `train_impl`."""
_ONLINE = "online reinforcement learning is not supported. Use task: dpo, kto or reward"


@register("preference_files")
class PreferenceFiles(DataSource):
    """Preference data: JSON Lines, Parquet, or GPT-NeoX's token files."""

    gives = "preferences"
    run_data = "megatron.training.preference_data.PreferenceData"


class PreferenceKeys(Section):
    """The preference keys of `TaskConfig`."""

    train_impl: Literal["normal", "dpo", "rm", "kto"] = Field("normal", exclude=True)
    """GPT-NeoX's name for `task`. `rm` means `reward`, and `normal` leaves the task as it is."""
    dataset_impl: Literal["gpt2", "pairwise"] = Field("gpt2", exclude=True)
    """GPT-NeoX's name for the kind of data. You need not set it, because `task: dpo` and `task:
    reward` imply `pairwise`."""
    prompt_key: str = "prompt"
    """The field or column that holds a preference record's prompt. Set it to `""` if the records
    have no prompt."""
    text_as_chat: bool = False
    """Put a plain-text prompt and its answers through the chat template, as a user's and an
    assistant's turn. Otherwise they are joined as they are, and end with the end-of-text token. An
    export does not record this key, so set it again to score with an exported reward model."""
    dpo_beta: PositiveFloat = 0.1
    """The factor on DPO's log-ratios, where a log-ratio is an answer's log-probability minus the
    reference model's. A larger value keeps the model nearer to the reference."""
    dpo_loss: Literal["sigmoid", "robust", "ipo"] = "sigmoid"
    """The loss on a pair's margin m, which is `dpo_beta` times the chosen minus the rejected
    log-ratio. `sigmoid` is -log sigmoid(m), `robust` is its unbiased form under
    `dpo_label_smoothing`, and `ipo` is ((m - 1/2) / `dpo_beta`) squared. The names are those of
    TRL's `loss_type`."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of pairs that DPO assumes to be labelled the wrong way round. The loss for the
    swapped pair gets this weight."""
    dpo_length_normalize: bool | None = None
    """Divide each answer's log-ratio by its number of tokens, as TRL's `sigmoid_norm` does. By
    default this is on only for `dpo_loss: ipo`."""
    dpo_reference_free: bool = False
    """Train DPO without a reference model, by taking the reference's log-probabilities as 0."""
    dpo_lm_loss_coeff: NonNegativeFloat = 0.0
    """Add this multiple of the chosen answers' mean cross-entropy to DPO's loss, as TRL's `sft`
    loss does. That cross-entropy is logged as `chosen_cross_entropy`."""
    kto_beta: PositiveFloat = 0.1
    """The factor on KTO's log-ratios. A larger value keeps the model nearer to the reference."""
    kto_desirable_weight: NonNegativeFloat = 1.0
    """The weight of KTO's loss on good answers, whose label is true or 1."""
    kto_undesirable_weight: NonNegativeFloat = 1.0
    """The weight of KTO's loss on bad answers, whose label is false, 0 or -1."""
    z_loss: NonNegativeFloat = 0.0
    """Add this multiple of a pair's two squared rewards to a reward model's loss, which keeps the
    rewards near 0. For a language model's z-loss, use `logit_z_loss`."""
    precompute_model_name: str | None = None
    """Read the log-probabilities of DPO's reference model from GPT-NeoX's files `<token file>_<this
    name>`, instead of computing them. KTO refuses this key."""
    pos_train_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's token files of the chosen training answers, used in place of `train_data_paths`.
    By default DPO cuts a document that is longer than `seq_length`. A reward model skips it,
    because a cut would remove its label."""
    neg_train_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's token files of the rejected training answers. They must match
    `pos_train_data_paths` document by document."""
    pos_valid_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's token files of the chosen validation answers, used in place of
    `valid_data_paths`."""
    neg_valid_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's token files of the rejected validation answers. They must match
    `pos_valid_data_paths` document by document."""
    pos_test_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's token files of the chosen test answers, used in place of `test_data_paths`."""
    neg_test_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's token files of the rejected test answers. They must match `pos_test_data_paths`
    document by document."""
    pos_train_label_data_paths: list[LocalPath] | None = None
    """A label file for each token file in `pos_train_data_paths`. A reward model reads its reward
    at the token that predicts a document's single label."""
    neg_train_label_data_paths: list[LocalPath] | None = None
    """A label file for each token file in `neg_train_data_paths`."""
    pos_valid_label_data_paths: list[LocalPath] | None = None
    """A label file for each token file in `pos_valid_data_paths`."""
    neg_valid_label_data_paths: list[LocalPath] | None = None
    """A label file for each token file in `neg_valid_data_paths`."""
    pos_test_label_data_paths: list[LocalPath] | None = None
    """A label file for each token file in `pos_test_data_paths`."""
    neg_test_label_data_paths: list[LocalPath] | None = None
    """A label file for each token file in `neg_test_data_paths`."""
    train_reward_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's reward files for KTO, one for each token file in `train_data_paths`. They hold 1
    for a good document and -1 for a bad one."""
    valid_reward_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's reward files for KTO, one for each token file in `valid_data_paths`."""
    test_reward_data_paths: list[LocalPath] | None = None
    """GPT-NeoX's reward files for KTO, one for each token file in `test_data_paths`."""

    def paired_paths(self, split: SplitName, kind: str = "") -> tuple[list[str], list[str]]:
        """The chosen and the rejected answers' token files, or with `_label` their label files."""
        pos, neg = (getattr(self, f"{side}_{split}{kind}_data_paths") for side in ("pos", "neg"))
        return pos or [], neg or []

    def reward_paths(self, split: SplitName) -> list[str]:
        return getattr(self, f"{split}_reward_data_paths") or []

    def check_preference_keys(self, task: str) -> None:
        for key, field in PreferenceKeys.model_fields.items():
            if getattr(self, key) != field.default and task not in (tasks := _tasks_of(key)):
                advice = "; for language models use logit_z_loss" * (key == "z_loss")
                raise ValueError(f"{key} needs task: {' or '.join(tasks)}{advice}")
        require(
            not (self.dpo_loss == "ipo" and self.dpo_label_smoothing),
            "dpo_loss: ipo has no dpo_label_smoothing. Remove one",
        )
        require(
            not self.precompute_model_name or self.pos_train_data_paths,
            "precompute_model_name needs task: dpo on pos_train_data_paths. Remove it, and the "
            "run computes the reference's log-probabilities itself",
        )
        for split in SPLITS:
            (pos, neg), labels = self.paired_paths(split), self.paired_paths(split, "_label")
            require(
                len(pos) == len(neg),
                f"pos_{split}_data_paths and neg_{split}_data_paths need equally many entries",
            )
            require(
                not any(labels) or {*map(len, labels)} == {len(pos)},
                f"pos_{split}_label_data_paths and neg_{split}_label_data_paths each need an "
                f"entry for each of pos_{split}_data_paths",
            )


def _tasks_of(key: str) -> tuple[str, ...]:
    if key == "precompute_model_name":
        return ("dpo", "kto")
    if key.startswith("dpo_"):
        return ("dpo",)
    if key.startswith("kto_") or key.endswith("_reward_data_paths"):
        return ("kto",)
    if key.startswith(("pos_", "neg_")) or key == "dataset_impl":
        return ("dpo", "reward")
    return ("reward",) if key == "z_loss" else PREFERENCE_TASKS


def asked_task(values: Mapping[str, Any]) -> Any:
    """The value of `task` in unchecked settings, or the one that `train_impl` stands for."""
    return values.get("task") or _TASK_OF_TRAIN_IMPL.get(str(values.get("train_impl")).lower())


def with_neox_spellings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Unchecked keys with `task` set from `train_impl`, and the defaults that follow from it."""
    for key, online in (("train_impl", "reinforce"), ("dataset_impl", "online")):
        require(str(values.get(key)).lower() != online, f"{key}: {_ONLINE}")
    task = asked_task(values)
    name = task.get("type") if isinstance(task, Mapping) else getattr(task, "type", task)
    name = str(name).lower()
    spelled = asked_task({"train_impl": values.get("train_impl")})
    require(spelled in (None, name), "train_impl and task name two objectives. Remove one")
    inert = [key for key in _INERT_IN_NEOX if name not in _tasks_of(key)]
    keys = {key: value for key, value in values.items() if key not in inert}
    if name in PREFERENCE_TASKS and not keys.get("long_examples"):
        has_token_files = keys.get("pos_train_data_paths") or keys.get("train_reward_data_paths")
        # As in GPT-NeoX, where a cut would take away the one label of a reward model's document.
        keys["long_examples"] = "cut" if has_token_files and name != "reward" else "skip"
    return keys | {"task": task} if task else keys
