"""A LoRA run's adapters, as a folder that `peft` loads."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.huggingface.checkpoint import HuggingFaceCheckpoint
from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.family import SCORE, Family, Part
from megatron.checkpoint.huggingface.model_folder import write_json
from megatron.checkpoint.huggingface.weight_export import write_weights
from megatron.checkpoint.lora import MergedTensors
from megatron.config import Config, ModelConfig
from megatron.config.precision import DType
from megatron.errors import UserError
from megatron.model.lora import TASK_HEAD, sites, trained_in_full
from megatron.storage.paths import is_url

BASE_CONFIG_FILE = "base_config.json"
"""The base model's config. As config.json, `transformers` would take it for a whole model."""
_PREFIX = "base_model.model."
_TASK_TYPES = {"lm": "CAUSAL_LM", "classification": "SEQ_CLS", "embedding": "FEATURE_EXTRACTION"}


def write_adapter(
    folder: Path,
    tensors: MergedTensors,
    config: Config,
    family: Family,
    base: Keys,
    precision: DType | None,
) -> None:
    """Write the adapter's weights and config. `base` is what `base_of` returns."""
    lora, model, shapes = tensors.lora, config.model, tensors.stored.shapes
    parts: dict[str, list[Part]] = {}
    adapted: dict[str, Part] = {}
    for site in sites(lora, model):
        matrices = family.parts(model, site.weight, shapes[site.weight])
        [theirs] = [part for part in matrices if part.span == site.rows]
        adapted[site.target] = theirs
        module, (a, b) = _PREFIX + theirs.name.removesuffix(".weight"), site.factors
        runs = [range(r.start - site.rows.start, r.stop - site.rows.start) for r in theirs.runs]
        parts[a] = [Part(f"{module}.lora_A.weight", [range(lora.lora_rank)], False)]
        parts[b] = [Part(f"{module}.lora_B.weight", runs, False)]
    # `peft` stores a resized embedding and output layer under their plain names too.
    for name in sorted(trained_in_full(lora) & shapes.keys()):
        [whole] = family.parts(model, name, shapes[name])
        parts[name] = [Part(_PREFIX + whole.name, whole.runs, False)]
    write_weights(folder, tensors.stored, parts, precision, math.inf, "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES[config.task.objective.head],
        "r": lora.lora_rank,
        "lora_alpha": lora.alpha,
        "target_modules": [_target_name(part, family) for part in adapted.values()],
        "fan_in_fan_out": any(part.transposed for part in adapted.values()),
        "modules_to_save": [SCORE] if TASK_HEAD in shapes else None,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", settings | base)


def base_of(checkpoint: Checkpoint, model: ModelConfig) -> Keys:
    """The keys that name the Hugging Face model that the run froze. Empty if it was none."""
    load = checkpoint.settings.get("load")
    with suppress(UserError):
        if load and not is_url(load) and HuggingFaceCheckpoint.is_at(load):
            base = HuggingFaceCheckpoint(load)
            if base.model.fingerprint() == model.fingerprint():
                name, revision = base.folder.origin
                return {"base_model_name_or_path": name, "revision": revision}
    return {}


def _target_name(part: Part, family: Family) -> str:
    """The end of a module's name that `peft` matches, with its parent where two are alike."""
    *_, parent, name, _ = part.name.split(".")
    modules = (module for group in family.block_modules.values() for module in group.names)
    uses = Counter(module.rpartition(".")[2] for module in modules)
    return name if uses[name] == 1 else f"{parent}.{name}"
