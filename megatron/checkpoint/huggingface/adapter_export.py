"""Writing a LoRA run's adapters in the form that `peft` loads.

An adapter leaves out the layers of multi-token prediction. An embedding model's adapter belongs on
`AutoModel`.
"""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.checkpoint.huggingface.checkpoint import HuggingFaceCheckpoint
from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.family import SCORE, Family
from megatron.checkpoint.huggingface.model_folder import write_json
from megatron.checkpoint.huggingface.parts import Part
from megatron.checkpoint.huggingface.weight_export import write_weights
from megatron.checkpoint.lora import MergedTensors
from megatron.config import Config, ModelConfig
from megatron.config.precision import DType
from megatron.errors import UserError
from megatron.model.lora import TASK_HEAD, Site, sites, trained_in_full
from megatron.mpu import Box
from megatron.mpu.sharding import whole
from megatron.storage.paths import is_url

BASE_CONFIG_FILE = "base_config.json"
"""The base model's config. As config.json, `transformers` would take it for a whole model."""
_PREFIX = "base_model.model."
_TASK_TYPES = {"lm": "CAUSAL_LM", "classification": "SEQ_CLS", "embedding": "FEATURE_EXTRACTION"}
_Adapters = list[tuple[Site, Part]]
"""Our adapters on one matrix of theirs, each with the place of its rows in that matrix."""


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
    if refused := ", ".join(sorted({*lora.targets(model)} & {*family.refused_by_peft})):
        raise UserError(
            f"--lora adapter: peft loads no adapter on {refused} of a {family.model_type} model. "
            "Export with --lora merged, or train with lora_targets that leave it out."
        )
    adapted: dict[str, _Adapters] = defaultdict(list)
    for site in sites(lora, model):
        for part in family.parts(model, site.weight, shapes[site.weight]):
            if part.match(slice(site.rows.start, site.rows.stop)):
                adapted[part.name.removesuffix(".weight")].append((site, part))
    factors = _Factors(tensors.stored, adapted, lora.lora_rank)
    parts = {name: [Part(name, [range(factors.shapes[name][0])])] for name in factors.names}
    # `peft` stores a resized embedding and output layer under their plain names too.
    for name in sorted(trained_in_full(lora) & shapes.keys()):
        [theirs] = family.parts(model, name, shapes[name])
        parts[name] = [Part(_PREFIX + theirs.name, theirs.runs)]
    write_weights(folder, factors, parts, precision, math.inf, "adapter_model.safetensors")
    counts = {_target_name(module, family): len(own) for module, own in adapted.items()}
    fused = {target: count for target, count in counts.items() if count > 1}
    settings = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES[config.task.objective.head],
        "r": lora.lora_rank,
        "lora_alpha": lora.alpha,
        "rank_pattern": {target: count * lora.lora_rank for target, count in fused.items()},
        "alpha_pattern": {target: count * lora.alpha for target, count in fused.items()},
        "target_modules": list(counts),
        "fan_in_fan_out": any(part.transposed for own in adapted.values() for _, part in own),
        "modules_to_save": [SCORE] if TASK_HEAD in shapes else None,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", settings | base)


class _Factors:
    """Stored tensors, and `peft`'s two factors for each adapted module, under its names.

    Several of our adapters on one fused matrix of theirs become one adapter of their summed ranks.
    """

    def __init__(self, stored: Tensors, adapted: dict[str, _Adapters], rank: int) -> None:
        self._stored, self._rank = stored, rank
        self.shapes = dict(stored.shapes)
        self.names: dict[str, _Adapters] = {}
        for module, own in adapted.items():
            (site, part), ranks = own[0], rank * len(own)
            a, b = (f"{_PREFIX}{module}.lora_{letter}.weight" for letter in "AB")
            self.names |= {a: own, b: own}
            self.shapes |= {a: (ranks, stored.shapes[site.weight][1]), b: (part.length, ranks)}

    def read(self, name: str, box: Box) -> Tensor:
        if name not in self.names:
            return self._stored.read(name, box)
        if name.endswith("lora_A.weight"):
            return torch.cat([self._whole(site.factors[0]) for site, _ in self.names[name]])[box]
        return torch.cat([self._placed(site, part) for site, part in self.names[name]], 1)[box]

    def _placed(self, site: Site, part: Part) -> Tensor:
        """An adapter's second factor, in the rows of their matrix, with zeros in the others."""
        ours = self._whole(site.factors[1])
        theirs = ours.new_zeros(part.length, self._rank)
        if rows := part.match(slice(site.rows.start, site.rows.stop)):
            theirs[rows[0]] = ours[rows[1]]
        return theirs

    def _whole(self, name: str) -> Tensor:
        return self._stored.read(name, whole(self._stored.shapes[name]))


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


def _target_name(module: str, family: Family) -> str:
    """The end of a module's name that `peft` matches, with its parent where two are alike."""
    *_, parent, name = module.split(".")
    known = {each for group in family.block_modules.values() for each in group.names}
    uses = Counter(each.rpartition(".")[2] for each in known)
    return name if uses[name] == 1 else f"{parent}.{name}"
