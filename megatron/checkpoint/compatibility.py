"""The keys that a config takes from a checkpoint, and the check that the two agree."""

from collections.abc import Iterator
from typing import Any

from megatron.checkpoint.base import Checkpoint, is_weight
from megatron.config import Config, ModelConfig, Settings, TokenizerConfig, build_section
from megatron.config.plugins import require_plugins
from megatron.config.task import head_defaults, objective_in
from megatron.errors import UserError
from megatron.model import parameter_shapes
from megatron.model.mtp import MTP_PREFIX
from megatron.tokenizer import build_tokenizer

# The keys that fine-tuning for longer contexts changes.
_CONTEXT_KEYS = ("rotary_emb_base", "rope_scaling", "sliding_window_width")
_UNSET = "not set"


def config_of_checkpoint(settings: Settings, checkpoint: Checkpoint) -> Config:
    """Build the config, with the checkpoint's model or tokenizer where the settings have none."""
    origin = checkpoint.location
    settings.load_plugins()
    require_plugins(checkpoint.plugins.get("model", {}), origin)
    head = head_defaults(settings.values, checkpoint.settings)
    if head.get("task") == checkpoint.settings.get("task"):  # as a plugin's own head is
        require_plugins(checkpoint.plugins.get("task", {}), origin)
    family = {"export_architecture": checkpoint.settings.get("export_architecture")}
    settings = settings.with_defaults(head | family, origin)
    if settings.values.get("num_layers") is None:
        stored = {k: v for k, v in checkpoint.settings.items() if k in ModelConfig.model_fields}
        if objective_in(settings.values).reads_examples:  # which train without router losses
            stored |= {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": 0.0}
        settings = settings.with_defaults(stored, origin)
    names_tokenizer = any(settings.values.get(key) for key in TokenizerConfig.model_fields)
    if checkpoint.tokenizer and not names_tokenizer:
        settings = settings.with_defaults(checkpoint.tokenizer.model_dump(), origin)
    config = Config.from_settings(settings)
    settings = settings.with_defaults(_pattern_keys(config, checkpoint), origin)
    return Config.from_settings(settings.updated(checkpoint.inherited(config.model), origin))


def _pattern_keys(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """The stored sparse patterns' keys, so that a new `seed` or length does not redraw them."""
    stored = checkpoint.settings
    keys = ("seed", "seq_length") if config.model.is_sparse else ()
    return {f"sparsity_{key}": stored.get(f"sparsity_{key}") or stored.get(key) for key in keys}


def check_same_model(
    config: Config, checkpoint: Checkpoint, tokenizer_size: int, weights_only: bool
) -> None:
    """Refuse a config of another model. With `weights_only` it may extend the context."""
    if tokenizer_size > checkpoint.vocab_size and not _is_published_so(config, checkpoint):
        raise UserError(
            f"the tokenizer has {tokenizer_size} tokens, but the embedding in "
            f"{checkpoint.location} has {checkpoint.vocab_size} rows. Check vocab_file."
        )
    differences = _key_differences(config, checkpoint, weights_only)
    differences = differences or _shape_differences(config, checkpoint)
    if differences:
        raise UserError(
            f"the config describes another model than {checkpoint.location} holds: "
            f"{'; '.join(differences)}. Correct the config, or use another save or load folder."
        )


def describe_differences(wanted: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    return [f"{key} is {new}, but {old} there" for key, new, old in changed_entries(wanted, stored)]


def changed_entries(
    wanted: dict[str, Any], stored: dict[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """The path and both values of each innermost entry that differs, under the keys of both."""
    for key, new in wanted.items():
        if key not in stored or (old := stored[key]) == new:
            continue
        if isinstance(new, dict) and isinstance(old, dict):
            sides = ({f"{key}.{k}": side.get(k, _UNSET) for k in new | old} for side in (new, old))
            yield from changed_entries(*sides)
        elif _holds_mappings(new) and _holds_mappings(old) and len(new) == len(old):
            sides = ({f"{key}[{i}]": each for i, each in enumerate(side)} for side in (new, old))
            yield from changed_entries(*sides)
        else:
            yield key, new, old


def _holds_mappings(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def _is_published_so(config: Config, checkpoint: Checkpoint) -> bool:
    """Whether the tokenizer is the model's own, and only tokens added to it have no rows.

    Gemma 3's text models share the tokenizer of those that see images, with its image token.
    """
    if checkpoint.progress or checkpoint.tokenizer != config.tokenizer:
        return False
    tokenizer = build_tokenizer(config.tokenizer)
    return tokenizer.added_ids.issuperset(range(checkpoint.vocab_size, tokenizer.vocab_size))


def _key_differences(config: Config, checkpoint: Checkpoint, weights_only: bool) -> list[str]:
    if "num_layers" not in checkpoint.settings:
        return []
    values = checkpoint.settings | _pattern_keys(config, checkpoint)
    values |= checkpoint.inherited(config.model)
    stored = build_section(ModelConfig, Settings().updated(values, checkpoint.location))
    given = config.settings.values.keys() | config.model.keys_set_by_layers
    asked = [key for key in _CONTEXT_KEYS if weights_only and key in given]
    free = [*checkpoint.free_keys, *asked]
    wanted = {key: value for key, value in config.model.fingerprint().items() if key not in free}
    return describe_differences(wanted, stored.fingerprint())


def _shape_differences(config: Config, checkpoint: Checkpoint) -> list[str]:
    wanted = parameter_shapes(config, checkpoint.vocab_size)
    stored = checkpoint.tensors(config.model).shapes
    names = (name for name in stored if is_weight(name) and not name.startswith(MTP_PREFIX))
    weights = {name: tuple(stored[name]) for name in names}
    differences = [
        *describe_differences(wanted, weights),
        *(f"{name} is not there" for name in wanted if name not in weights),
        *(f"{name} is there, but not in the config" for name in weights if name not in wanted),
    ]
    return differences[:4]
