"""The config keys that may differ between a run and its checkpoint.

A key that is not listed here must keep its value. So a new key counts until it is listed.
"""

from collections.abc import Iterable
from typing import Any

from pydantic_core import to_jsonable_python

from megatron.checkpoint import Checkpoint, NativeCheckpoint
from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.native.callback_state import BUILT_IN
from megatron.checkpoint.origin import loads_another_model, stored_origin
from megatron.config import CheckpointConfig, Config, ModelConfig
from megatron.config.model import NOT_IN_FINGERPRINT
from megatron.config.parsing.secrets import as_stored
from megatron.config.schema import SECTION_OF_KEY, SECTIONS
from megatron.config.training import LENGTH_KEYS
from megatron.errors import UserError


def _keys_of(*sections: str) -> tuple[str, ...]:
    return tuple(key for name in sections for key in SECTIONS[name].model_fields)


FREE_KEYS = (
    *_keys_of("parallel", "kernels", "checkpoint", "guards", "reporting"),
    *_keys_of("inference", "bench", "launch"),
    *("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "memory_per_rank_gib"),
    *("eval_interval", "eval_iters", "eval_iters_per_dataset", "exit_interval"),
    *("valid_tokens", "valid_data_names", "cooldown_from", "cooldown_steps"),
    *("override_lr_scheduler", "use_checkpoint_lr_scheduler", "use_shared_fs", "data_cache_path"),
    *("object_cache_path", "object_cache_gib"),
    *("plugins", "discard_callback_state"),
)
"""Keys that do not change what a step learns."""

ADJUSTABLE_KEYS = (
    *("optimizer", "use_bnb_optimizer", "weight_decay", "muon_momentum", "muon_steps"),
    "qk_clip",
    *("gradient_clipping", "logit_z_loss", "mtp_loss_weight", "embedding_temperature"),
    *("hidden_dropout", "attention_dropout"),
    *("moe_jitter_eps", "moe_aux_loss_coeff", "moe_z_loss_coeff", "moe_balancing_rate"),
    *_keys_of("precision"),
    "callbacks",
    # The teacher may move. `SameTeacher` compares its weights.
    *("teacher", "teacher_log_probs", "teacher_top_k", "distill_temperature", "distill_weight"),
    "teacher_settings",
)
"""Keys that may change for the remaining steps. A resume prints the change."""

_SCHEDULE_KEYS = (
    *("lr", "min_lr", "warmup", "warmup_steps", "lr_decay_style"),
    *("lr_decay_iters", "lr_decay_fraction", "wsd_decay_fraction"),
)

COMPARED_ELSEWHERE = (
    *_SCHEDULE_KEYS,
    *("tokenizer_type", "vocab_file", "merge_file"),
    *("lora_rank", "lora_alpha", "lora_targets", "lora_train_embeddings"),
    # The task's head, and the data plan, which knows files by their content.
    *("data_source", "problem_type", "label_names"),
    *("seed", "seq_length", *LENGTH_KEYS, "train_batch_size"),
    *(key for key in _keys_of("data", "task") if key.endswith(("_data_paths", "_data_weights"))),
    *("data_path", "split", "data_phases", "instruction_tuning", "pack_impl", "allow_chopped"),
    *("weight_by_num_documents", "weighted_sampler_alpha", "sample_order"),
    # The model's fingerprint, in which two spellings of one model are equal.
    *(k for k, f in ModelConfig.model_fields.items() if NOT_IN_FINGERPRINT not in f.metadata),
)
"""Keys whose meaning other checks compare, however they are written."""

_INITIAL_KEYS = (
    *("init_method", "output_layer_init_method", "init_method_std"),
    "make_vocab_size_divisible_by",
)
"""Keys that shape the initial weights, which a run that `load`s another's does not draw."""


def changes_since(checkpoint: Checkpoint, config: Config, keys: Iterable[str]) -> list[str]:
    return describe_differences(*values_now_and_stored(checkpoint, config, keys))


def values_now_and_stored(
    checkpoint: Checkpoint, config: Config, keys: Iterable[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of `keys` on both sides. Only native checkpoints store every resolved value."""
    if not isinstance(checkpoint, NativeCheckpoint):
        return {}, {}
    resolved = config.resolved()
    wanted = {key: resolved[key] for key in keys if key in resolved}
    return wanted, {key: _stored(checkpoint, key) for key in wanted}


def check_fixed_keys(source: Checkpoint, config: Config, is_rerun: bool) -> None:
    listed = {*FREE_KEYS, *ADJUSTABLE_KEYS, *COMPARED_ELSEWHERE, *_INITIAL_KEYS * (not is_rerun)}
    if changes := changes_since(source, config, (k for k in SECTION_OF_KEY if k not in listed)):
        raise UserError(
            f"the config differs from that of {source.location}: {'; '.join(changes)}. Restore "
            "that, or start a new run from those weights with finetune and a new save folder."
        )
    if is_rerun and source.progress:
        named = {spec.state_name for spec in config.callbacks.callbacks}
        named.update(config.callbacks.discard_callback_state)
        removed = source.progress.callbacks.keys() - named
        if names := ", ".join(sorted(name for name in removed if not name.startswith(BUILT_IN))):
            raise UserError(
                f"{source.location} has the state of a callback that the config lacks: {names}. "
                f"Restore it under callbacks, or set discard_callback_state: [{names}]."
            )


def check_load(own: NativeCheckpoint, saving: CheckpointConfig) -> None:
    if loads_another_model(saving, own):
        raise UserError(
            f"load is {saving.load}, but the run in save ({own.location}) started from "
            f"{stored_origin(own).load or 'scratch'}. To resume it, restore or remove load. To "
            "start from load, set a new save folder."
        )


def check_steps_are_left(own: NativeCheckpoint, config: Config, train_iters: int) -> None:
    """Refuse a changed config for a finished run, whose old results would pass for new ones."""
    step = own.manifest.step
    if step < train_iters:
        return
    switched_on = [key for key in ("finetune", "no_load_optim") if getattr(config.checkpoint, key)]
    keys = [*ADJUSTABLE_KEYS, *_SCHEDULE_KEYS, *switched_on]
    if step > train_iters:
        keys += LENGTH_KEYS
    if changes := changes_since(own, config, keys):
        raise UserError(
            f"{own.location} leaves no step to train, and was trained with another config: "
            f"{'; '.join(changes)}. Restore that, raise train_iters, or set a new save folder."
        )


def check_optimizer_was_saved(own: NativeCheckpoint, config: Config, train_iters: int) -> None:
    counters = own.manifest.progress.counters
    was_dropped = own.settings["no_save_optim"] and counters.updates
    if was_dropped and counters.step < train_iters and not config.checkpoint.no_load_optim:
        raise UserError(
            f"{own.location} was saved with no_save_optim, so the run cannot resume as it was. "
            "Set no_load_optim: true to continue with a fresh optimizer, or a new save folder to "
            "start again."
        )


def _stored(checkpoint: NativeCheckpoint, key: str) -> Any:
    """A key's value in the checkpoint, or its default if the key is newer."""
    section = SECTIONS[SECTION_OF_KEY[key]]
    if key in checkpoint.settings:
        return as_stored(section, key, checkpoint.settings[key])
    return to_jsonable_python(section.model_fields[key].default)
