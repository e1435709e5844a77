"""Writing a model's weights, or a LoRA run's adapters for `peft`, as safetensors files.

Tensors are written one at a time. The safetensors library would hold a whole file.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from megatron.backends import DTYPES
from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.checkpoint.huggingface.checkpoint import HuggingFaceCheckpoint
from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.family import SCORE, Family, Part
from megatron.checkpoint.huggingface.model_folder import INDEX_SUFFIX, SAFETENSORS_FILE, write_json
from megatron.checkpoint.lora import MergedTensors
from megatron.checkpoint.native.tensor_file import Entry, bytes_of, header_of
from megatron.config import Config, ModelConfig
from megatron.config.precision import DType
from megatron.errors import UserError
from megatron.model.lora import TASK_HEAD, sites, trained_in_full
from megatron.mpu.sharding import whole
from megatron.storage.paths import is_url

# A block's experts are one tensor here, which can be many times larger than any of theirs.
_VALUES_READ_AT_ONCE = 2**28
BASE_CONFIG_FILE = "base_config.json"
"""The base model's config. As config.json, `transformers` would take it for a whole model."""
_PREFIX = "base_model.model."
_TASK_TYPES = {"lm": "CAUSAL_LM", "classification": "SEQ_CLS", "embedding": "FEATURE_EXTRACTION"}


def write_weights(
    folder: Path,
    tensors: Tensors,
    parts: dict[str, list[Part]],
    precision: DType | None,
    max_shard_bytes: float,
    single_file: str = SAFETENSORS_FILE,
) -> torch.dtype:
    """Write the tensors, in their stored dtypes if `precision` is None. Returns the first dtype."""
    shapes = {name: tuple(tensors.shapes[name]) for name in parts}
    dtypes = {
        name: DTYPES[precision] if precision else tensors.read(name, whole((1,) * len(shape))).dtype
        for name, shape in shapes.items()
    }
    entries = [
        Entry(part.name, part.shape(shapes[name]), dtypes[name])
        for name in parts
        for part in parts[name]
    ]
    values = (
        value for name in parts for value in _part_values(tensors, name, dtypes[name], parts[name])
    )
    shards = _split(entries, max_shard_bytes)
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else [single_file], shards, strict=True))
    for name, shard in files.items():
        with (folder / name).open("wb") as file:
            file.write(header_of(shard, {"format": "pt"}))
            for _ in shard:
                file.write(bytes_of(next(values).contiguous()))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(entry.size for entry in entries)},
            "weight_map": {entry.name: name for name, shard in files.items() for entry in shard},
        }
        write_json(folder / (SAFETENSORS_FILE + INDEX_SUFFIX), index)
    return entries[0].dtype


def _part_values(
    tensors: Tensors, name: str, dtype: torch.dtype, parts: list[Part]
) -> Iterator[Tensor]:
    rows, *columns = tensors.shapes[name]
    held = range(0)
    for part in parts:
        if part.span.stop > held.stop:  # parts come in the order of our rows
            enough = part.span.start + _VALUES_READ_AT_ONCE // math.prod(columns)
            held = range(part.span.start, min(max(part.span.stop, enough), rows))
            box = (slice(held.start, held.stop), *whole(tuple(columns)))
            ours = tensors.read(name, box).to(dtype)
            if not all(extreme.isfinite() for extreme in ours.aminmax()):
                raise UserError(
                    f"{name} has values that are not finite in {dtype}. Choose a wider "
                    "--precision, or an earlier step if the run diverged."
                )
        yield part.cut_from(ours, held.start)


def _split(entries: list[Entry], limit: float) -> list[list[Entry]]:
    """Group the tensors into files. A tensor over the limit gets its own."""
    shards: list[list[Entry]] = []
    room = 0.0
    for entry in entries:
        if entry.size > room:
            shards.append([])
            room = limit
        shards[-1].append(entry)
        room -= entry.size
    return shards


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
