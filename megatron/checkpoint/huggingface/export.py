"""Any checkpoint that we open, written as a folder that `transformers` loads."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron.backends import DTYPES
from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.checkpoint.compatibility import check_same_model, config_with
from megatron.checkpoint.finite import require_finite_losses
from megatron.checkpoint.huggingface.checkpoint import HuggingFaceCheckpoint
from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.families import FAMILIES, QWEN2
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.generation_config import SPECIAL_IDS, stop_tokens
from megatron.checkpoint.huggingface.heads import label_keys, write_pooling
from megatron.checkpoint.huggingface.model_folder import CONFIG_FILE, GENERATION_FILE, write_json
from megatron.checkpoint.huggingface.output_folder import replacing_export
from megatron.checkpoint.huggingface.padding import WithVocabulary, padding_id
from megatron.checkpoint.huggingface.peft_adapter import BASE_CONFIG_FILE, base_of, write_adapter
from megatron.checkpoint.huggingface.tokenizer_conversion import as_huggingface
from megatron.checkpoint.huggingface.tokenizer_files import write_tokenizer
from megatron.checkpoint.huggingface.weight_export import write_weights
from megatron.checkpoint.locate import open_checkpoint
from megatron.checkpoint.lora import MergedTensors
from megatron.checkpoint.native.format import step_folders
from megatron.checkpoint.vocabulary import tokenizer_for
from megatron.config import Config, ModelConfig, PrecisionConfig, Settings, build_section
from megatron.config.commands.export import ExportOptions
from megatron.config.precision import DType
from megatron.errors import UserError
from megatron.model import parameter_shapes
from megatron.storage.paths import Location
from megatron.tokenizer import HuggingFaceTokenizer, build_tokenizer


def export_all_steps(run: Location, output: Path, options: ExportOptions) -> Iterator[str]:
    """Each step goes to a folder of its own name. Yields what `export` returns."""
    steps = step_folders(run).values()
    if not steps:
        raise UserError(f"{run} holds no global_step folders. Name the run's save folder.")
    for folder in steps:
        yield export(open_checkpoint(str(folder)), output / folder.name, options)


def export(checkpoint: Checkpoint, output: Path, options: ExportOptions) -> str:
    """Returns a report for the user."""
    require_finite_losses(checkpoint)
    if "num_layers" not in checkpoint.settings and not options.settings.values.get("num_layers"):
        raise UserError(
            f"{checkpoint.location} does not say what model it holds. Name the run's config "
            "files with --config_file."
        )
    config = config_with(options.settings, checkpoint)
    if options.vocab_is_hf_tokenizer:
        config = config.updated(tokenizer_type="HFTokenizer")
    family = _choose_family(checkpoint, config.model, options.architecture)
    tokenizer = _tokenizer(config, checkpoint) if options.save_tokenizer else None
    tokenizer_size = tokenizer.vocab_size if tokenizer else 0
    check_same_model(config, checkpoint, tokenizer_size, weights_only=False)
    job = _Export(checkpoint, config, family.for_task(config.task.task), tokenizer, options)
    with replacing_export(output, checkpoint, options) as folder:
        written = job.write(folder)
    report = f"wrote {output}: {written}, from {checkpoint.location}"
    if family is QWEN2 and tokenizer and not _is_qwen_tokenizer(tokenizer):
        report += (
            "\nwarning: for a Qwen2 model, AutoTokenizer of transformers 5 splits text by Qwen's "
            "rules, whatever the files say. Load this tokenizer with PreTrainedTokenizerFast."
        )
    return report


@dataclass(frozen=True)
class _Export:
    checkpoint: Checkpoint
    config: Config
    family: Family
    tokenizer: HuggingFaceTokenizer | None
    options: ExportOptions

    def write(self, folder: Path) -> str:
        """Returns what was written, in words."""
        checkpoint, model, part = self.checkpoint, self.config.model, self.options.lora
        tensors = checkpoint.tensors(model)
        if part == "merged":
            return self._write_model(folder, tensors)
        if not isinstance(tensors, MergedTensors):
            raise UserError(
                f"--lora {part}: {checkpoint.location} was not trained with lora_rank, so it has "
                "no adapters. Leave the flag out."
            )
        if part == "base":
            return self._write_model(folder, tensors.stored)
        base = base_of(checkpoint, model)
        write_adapter(folder, tensors, self.config, self.family, base, self.options.precision)
        computed_in = DTYPES[_compute_precision(checkpoint, self.options.settings) or "fp32"]
        theirs = self._write_tokenizer_and_describe(folder) | {"torch_dtype": _name(computed_in)}
        write_json(folder / BASE_CONFIG_FILE, theirs)
        named = base.get("base_model_name_or_path", "the model that --lora base writes")
        return f"a PEFT adapter for {named} as a {self.family.model_class}"

    def _write_model(self, folder: Path, tensors: Tensors) -> str:
        config, options = self.config, self.options
        theirs = self._write_tokenizer_and_describe(folder)
        shapes = parameter_shapes(config, theirs["vocab_size"])
        parts = {name: self.family.parts(config.model, name, shapes[name]) for name in shapes}
        precision = options.precision or _compute_precision(self.checkpoint, options.settings)
        tensors = WithVocabulary(tensors, theirs["vocab_size"])
        dtype = write_weights(folder, tensors, parts, precision, options.max_shard_bytes)
        write_json(folder / CONFIG_FILE, theirs | {"torch_dtype": _name(dtype)})
        if config.task.task == "embedding":
            write_pooling(folder, config.model.hidden_size)
        return f"{self.family.model_class} in {_name(dtype)}"

    def _write_tokenizer_and_describe(self, folder: Path) -> Keys:
        """Returns the keys of config.json, which repeat the tokenizer's special ids."""
        checkpoint, task, pad_token_id = self.checkpoint, self.config.task, self._pad_token_id()
        ids: Keys = dict.fromkeys(SPECIAL_IDS)
        if self.tokenizer:
            ids = write_tokenizer(folder, self.tokenizer, pad_token_id, self._batching())
        ids, generation = self._special_ids(ids)
        if pad_token_id is not None:
            ids["pad_token_id"] = generation["pad_token_id"] = pad_token_id
        if task.is_lm:
            write_json(folder / GENERATION_FILE, generation)
        rows = checkpoint.vocab_size + (pad_token_id == checkpoint.vocab_size and not task.is_lm)
        theirs = self.family.write_config(self.config.model) | {"vocab_size": rows}
        return theirs | ids | label_keys(task)

    def _special_ids(self, ids: Keys) -> tuple[Keys, Keys]:
        """The ids for config.json, and the generation config, given the tokenizer's `ids`."""
        checkpoint, generation = self.checkpoint, dict(self.checkpoint.generation)
        if isinstance(checkpoint, HuggingFaceCheckpoint):
            theirs = checkpoint.their_config
            ids = ids | {key: theirs[key] for key in SPECIAL_IDS if key in theirs}
            if checkpoint.folder.has(GENERATION_FILE):
                return ids, generation
        elif self.config.task.is_lm:
            ids = ids | {key: generation[key] for key in SPECIAL_IDS if key in generation}
            with suppress(UserError):  # under --no_save_tokenizer there may be none
                stops = stop_tokens(
                    checkpoint, self.tokenizer or _tokenizer(self.config, checkpoint)
                )
                ids["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
        return ids, generation | {key: value for key, value in ids.items() if value is not None}

    def _pad_token_id(self) -> int | None:
        given = self.options.pad_token_id
        if given is not None or not self.tokenizer or not self._is_our_sequence_model:
            return given
        # An adapter must fit the base as it is, and an embedding is pooled by its mask.
        may_grow = self.options.lora == "merged" and self.config.task.task == "classification"
        return padding_id(self.tokenizer, self.checkpoint.vocab_size + may_grow)

    def _batching(self) -> Keys:
        """Tokenizer settings under which a text has the tokens and positions that it has here."""
        if not self._is_our_sequence_model:
            reach, source = self.config.model.max_position_embeddings, self.checkpoint
            is_copy = isinstance(source, HuggingFaceCheckpoint)
            is_same = is_copy and source.settings["max_position_embeddings"] == reach
            return {} if is_same else {"model_max_length": reach}
        length = self.checkpoint.settings["seq_length"]
        return {"padding_side": "right", "truncation_side": "right", "model_max_length": length}

    @property
    def _is_our_sequence_model(self) -> bool:
        return not (self.config.task.is_lm or isinstance(self.checkpoint, HuggingFaceCheckpoint))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _choose_family(checkpoint: Checkpoint, model: ModelConfig, architecture: str | None) -> Family:
    if architecture is None and isinstance(checkpoint, HuggingFaceCheckpoint):
        return checkpoint.family
    if architecture not in (None, *FAMILIES):
        raise UserError(f"--architecture is {architecture}. Use one of {', '.join(FAMILIES)}.")
    unsupported_keys = {name: family.unsupported_keys(model) for name, family in FAMILIES.items()}
    # A dense family differs from a model with experts in one key, which hides all the others.
    nearest = min(
        FAMILIES, key=lambda n: (FAMILIES[n].has_experts != model.is_moe, len(unsupported_keys[n]))
    )
    chosen = architecture or nearest
    if not unsupported_keys[chosen]:
        return FAMILIES[chosen]
    remedy = f"Use --architecture {nearest}."
    if unsupported_keys[nearest]:
        remedy = "No architecture of transformers fits; generate.py and eval.py run it as it is."
    raise UserError(
        f"{FAMILIES[chosen].model_class} cannot express the model in {checkpoint.location}: "
        f"{'; '.join(unsupported_keys[chosen])}. {remedy}"
    )


def _tokenizer(config: Config, checkpoint: Checkpoint) -> HuggingFaceTokenizer:
    try:
        if checkpoint.progress:
            return as_huggingface(tokenizer_for(config, checkpoint))
        return as_huggingface(build_tokenizer(config.tokenizer))
    except UserError as error:
        raise UserError(
            f"{error}. Name the tokenizer in a --config_file, or pass --no_save_tokenizer."
        ) from None


def _is_qwen_tokenizer(tokenizer: HuggingFaceTokenizer) -> bool:
    return str(tokenizer.settings.get("tokenizer_class")).startswith("Qwen2")


def _compute_precision(checkpoint: Checkpoint, given: Settings) -> DType | None:
    """None for a Hugging Face model, which keeps the dtypes that it is stored in."""
    if isinstance(checkpoint, HuggingFaceCheckpoint):
        return None
    if not any(given.values.get(key) for key in ("precision", "fp16", "bf16")):
        given = Settings().updated(checkpoint.settings, checkpoint.location)
    return build_section(PrecisionConfig, given).compute
