"""The config keys that may differ between a run and its checkpoint.

A key that is not listed here must keep its value. So a new key counts until it is listed.
"""

from collections.abc import Iterable
from typing import Any

from pydantic_core import to_jsonable_python

from megatron.checkpoint import Checkpoint, NativeCheckpoint
from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.origin import loads_another_model, stored_origin
from megatron.config import CheckpointConfig, Config
from megatron.config.parsing.secrets import as_stored
from megatron.config.root import SECTION_OF_KEY, SECTIONS
from megatron.errors import UserError


def _keys_of(*sections: str) -> tuple[str, ...]:
    return tuple(key for name in sections for key in SECTIONS[name].model_fields)


FREE_KEYS = (
    *_keys_of("parallel", "kernels", "checkpoint", "guards", "reporting"),
    *_keys_of("inference", "bench", "launch"),
    *("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "memory_per_rank_gib"),
    *("eval_interval", "eval_iters", "eval_iters_per_dataset", "exit_interval"),
    *("override_lr_scheduler", "use_checkpoint_lr_scheduler", "use_shared_fs", "data_cache_path"),
)
"""They do not change what a step learns."""

ADJUSTABLE_KEYS = (
    *("optimizer", "use_bnb_optimizer", "weight_decay", "muon_momentum", "muon_steps"),
    *("gradient_clipping", "logit_z_loss", "embedding_temperature"),
    *("hidden_dropout", "attention_dropout"),
    *("moe_jitter_eps", "moe_aux_loss_coeff", "moe_z_loss_coeff"),
    *_keys_of("precision"),
)
"""They may change for the steps that are left."""

_SCHEDULE_KEYS = (
    *("lr", "min_lr", "warmup", "lr_decay_style"),
    *("lr_decay_iters", "lr_decay_fraction", "wsd_decay_fraction"),
)

COMPARED_ELSEWHERE = (
    *_SCHEDULE_KEYS,
    *("tokenizer_type", "vocab_file", "merge_file"),
    *("lora_rank", "lora_alpha", "lora_targets", "lora_train_embeddings"),
    # The task's head, and the data plan, which knows files by their content.
    *("task", "problem_type", "label_names"),
    *("seed", "seq_length", "train_iters", "train_epochs", "train_batch_size"),
    *(key for key in _keys_of("data") if key.endswith(("_data_paths", "_data_weights"))),
    *("data_path", "split", "data_phases", "instruction_tuning", "pack_impl", "allow_chopped"),
    *("weight_by_num_documents", "weighted_sampler_alpha", "sample_order"),
    # `ModelConfig.function`, in which two spellings of one model are equal.
    *("num_layers", "hidden_size", "num_attention_heads", "num_kv_heads", "head_dim"),
    *("no_weight_tying", "activation", "bias_gelu_fusion", "use_bias_in_mlp"),
    *("mlp_width", "intermediate_size", "expansion_factor", "mlp_multiple_of"),
    *("moe_num_experts", "moe_expert_interval", "moe_dense_layers", "moe_expert_width"),
    *("moe_gated_experts", "moe_top_k", "moe_router_type", "moe_normalize_top_k"),
    *("norm", "layernorm_epsilon", "rms_norm_epsilon", "scalenorm_epsilon", "use_bias_in_norms"),
    *("use_qk_layernorm", "qk_layernorm_groups", "use_qk_head_norm"),
    *("gpt_j_residual", "gpt_j_tied", "use_bias_in_attn_linear", "use_bias_in_qkv"),
    *("pos_emb", "max_position_embeddings", "opt_pos_emb_offset"),
    *("rotary_pct", "rotary_emb_base", "rope_scaling", "rpe_num_buckets", "rpe_max_distance"),
    *("attention_config", "sparsity_config", "sparsity_seed", "sparsity_seq_length"),
    "sliding_window_width",
)
"""Other checks compare what these keys mean, and not how they are written."""

_INITIAL_KEYS = (
    *("init_method", "output_layer_init_method", "init_method_std"),
    "make_vocab_size_divisible_by",
)
"""They shape the initial weights, which a run that `load`s another's does not draw."""


def changes_since(checkpoint: Checkpoint, config: Config, keys: Iterable[str]) -> list[str]:
    """Only our own checkpoints store every key's resolved value."""
    if not isinstance(checkpoint, NativeCheckpoint):
        return []
    resolved = config.resolved()
    wanted = {key: resolved[key] for key in keys if key in resolved}
    return describe_differences(wanted, {key: _stored(checkpoint, key) for key in wanted})


def check_fixed_keys(source: Checkpoint, config: Config, is_rerun: bool) -> None:
    listed = {*FREE_KEYS, *ADJUSTABLE_KEYS, *COMPARED_ELSEWHERE, *_INITIAL_KEYS * (not is_rerun)}
    if changes := changes_since(source, config, (k for k in SECTION_OF_KEY if k not in listed)):
        raise UserError(
            f"the config differs from that of {source.location}: {'; '.join(changes)}. Restore "
            "that, or start a new run from those weights with finetune and a new save folder."
        )


def check_load(own: NativeCheckpoint, saving: CheckpointConfig) -> None:
    if loads_another_model(saving, own):
        raise UserError(
            f"load is {saving.load}, but the run in save ({own.location}) started from "
            f"{stored_origin(own).load or 'scratch'}. To carry it on, restore or remove load. To "
            "start from load, set a new save folder."
        )


def check_steps_are_left(own: NativeCheckpoint, config: Config, train_iters: int) -> None:
    """A finished run trains no step, so its results would pass for those of the changed config."""
    step = own.manifest.step
    if step < train_iters:
        return
    switched_on = [key for key in ("finetune", "no_load_optim") if getattr(config.checkpoint, key)]
    keys = [*ADJUSTABLE_KEYS, *_SCHEDULE_KEYS, *switched_on]
    if step > train_iters:
        keys += ["train_iters", "train_epochs"]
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
            f"{own.location} was saved with no_save_optim, so the run cannot carry on as it was. "
            "Set no_load_optim: true to go on with a fresh optimizer, or a new save folder to "
            "start again."
        )


def _stored(checkpoint: NativeCheckpoint, key: str) -> Any:
    """A key that is newer than the checkpoint had its default."""
    section = SECTIONS[SECTION_OF_KEY[key]]
    if key in checkpoint.settings:
        return as_stored(section, key, checkpoint.settings[key])
    return to_jsonable_python(section.model_fields[key].default)
