"""Any checkpoint that we open, written as a folder that `transformers` loads."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch

from megatron.backends import DTYPES
from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.checkpoint.compatibility import check_same_model, config_of_checkpoint
from megatron.checkpoint.finite import require_finite_losses
from megatron.checkpoint.huggingface.adapter_export import BASE_CONFIG_FILE, base_of, write_adapter
from megatron.checkpoint.huggingface.architecture import with_hf_config
from megatron.checkpoint.huggingface.checkpoint import HuggingFaceCheckpoint
from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.heads import (
    WithVocabulary,
    exported_head,
    label_keys,
    padding_id,
    write_pooling,
)
from megatron.checkpoint.huggingface.model_folder import (
    CONFIG_FILE,
    GENERATION_FILE,
    SPECIAL_IDS,
    stop_tokens,
    write_json,
)
from megatron.checkpoint.huggingface.mtp import our_depths, shared_copies
from megatron.checkpoint.huggingface.output_folder import replacing_export
from megatron.checkpoint.huggingface.tokenizer_conversion import as_huggingface, write_tokenizer
from megatron.checkpoint.huggingface.weight_export import write_weights
from megatron.checkpoint.lora import MergedTensors
from megatron.checkpoint.mup import folded, folding_needs_fp32, without_mup
from megatron.checkpoint.receipt_inputs import checkpoint_inputs, weights_fingerprint
from megatron.checkpoint.vocabulary import tokenizer_for
from megatron.config import Config, PrecisionConfig, Settings, build_section
from megatron.config.parsing.inputs import config_inputs
from megatron.config.plugins import PLUGINS
from megatron.config.precision import DType
from megatron.errors import UserError
from megatron.model.head import EMBEDDING_NAME
from megatron.model.size import parameter_shardings
from megatron.storage.outputs import digest
from megatron.tokenizer import HuggingFaceTokenizer, build_tokenizer


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `deepy export`."""

    settings: Settings = field(default_factory=Settings)
    """Config keys, for a checkpoint that does not describe its model, tokenizer or precision."""
    architecture: str | None = None
    """A family's name. By default `export_architecture` if that fits, or the first that does."""
    precision: DType | None = None
    save_tokenizer: bool = True
    vocab_is_hf_tokenizer: bool = False
    pad_token_id: int | None = None
    max_shard_bytes: int = 5 * 10**9
    lora: Literal["merged", "adapter", "base"] = "merged"
    overwrite: bool = False

    @property
    def choices(self) -> Keys:
        """The options that decide which model is written."""
        keys = {key: value for key, value in self.settings.values.items() if key != PLUGINS}
        return vars(self) | {"settings": keys, "overwrite": None, "max_shard_bytes": None}


def export(checkpoint: Checkpoint, output: Path, options: ExportOptions) -> str:
    """Write the checkpoint to the folder `output`, and return a report for the user."""
    source = ExportSource.of(checkpoint, options)
    family, tokenizer, warnings = source.family, source.tokenizer, []
    if family.task == "classification" and not family.has_classifier:
        raise UserError(
            f"transformers has no sequence classifier for {family.model_type}. Use deepy predict."
        )
    if tokenizer and (warning := family.tokenizer_warning(tokenizer)):
        warnings.append(warning)
    if folding_needs_fp32(source.trained):
        source = replace(source, options=replace(options, precision=options.precision or "fp32"))
        warnings.append(
            "store and load this model in fp32. muP's multipliers make some norms' gains small, "
            "and half precision rounds those coarsely, as they are stored minus 1"
        )
    with replacing_export(output, source.work, source.inputs, options.overwrite) as folder:
        written = source.write(folder)
    return source.report(output, written, warnings)


@dataclass(frozen=True)
class ExportSource:
    """A checkpoint with the family and the tokenizer that an export gives it."""

    checkpoint: Checkpoint
    trained: Config
    """The run's config."""
    config: Config
    """The exported model's config, which has no muP."""
    family: Family
    tokenizer: HuggingFaceTokenizer | None
    options: ExportOptions

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: ExportOptions) -> "ExportSource":
        require_finite_losses(checkpoint)
        settings = with_hf_config(options.settings)
        if "num_layers" not in checkpoint.settings and not settings.values.get("num_layers"):
            raise UserError(
                f"{checkpoint.location} does not say what model it holds. Name the run's config "
                "files with --config_file."
            )
        config = config_of_checkpoint(settings, checkpoint)
        if options.vocab_is_hf_tokenizer:
            config = config.updated(tokenizer_type="HFTokenizer")
        plain = without_mup(config)
        family = _choose_family(plain, checkpoint.location, options.architecture)
        tokenizer = _tokenizer(config, checkpoint) if options.save_tokenizer else None
        tokenizer_size = tokenizer.vocab_size if tokenizer else 0
        check_same_model(config, checkpoint, tokenizer_size, weights_only=False)
        family = family.for_task(exported_head(config.task))
        return cls(checkpoint, config, plain, family, tokenizer, options)

    @property
    def work(self) -> str:
        """A digest of all that decides the result."""
        return digest(weights_fingerprint(self.checkpoint), self.options.choices)

    @property
    def inputs(self) -> list[Path]:
        return [*checkpoint_inputs(self.checkpoint), *config_inputs(self.options.settings)]

    @property
    def precision(self) -> DType | None:
        """The dtype to write. None keeps that of a Hugging Face model's files."""
        return self.options.precision or _compute_precision(self.checkpoint, self.options.settings)

    def tensors(self) -> Tensors:
        """The weights that `--lora` asks for, with muP's multipliers folded in."""
        tensors = folded(self.checkpoint.tensors(self.trained.model), self.trained)
        part = self.options.lora
        if isinstance(tensors, MergedTensors):
            return tensors.stored if part == "base" else tensors
        if part != "merged":
            raise UserError(
                f"--lora {part}: {self.checkpoint.location} was not trained with lora_rank, so it "
                "has no adapters. Leave the flag out."
            )
        return tensors

    def report(self, output: Path, written: str, warnings: Sequence[str]) -> str:
        summary = f"wrote {output}: {written}, from {self.checkpoint.location}"
        return "\nwarning: ".join([", ".join([summary, *self.checkpoint.remarks()]), *warnings])

    def write(self, folder: Path) -> str:
        """Write the files for `transformers`, and return a description of them."""
        checkpoint, tensors = self.checkpoint, self.tensors()
        if not (isinstance(tensors, MergedTensors) and self.options.lora == "adapter"):
            return self._write_model(folder, tensors)
        base = base_of(checkpoint, self.config.model)
        write_adapter(folder, tensors, self.config, self.family, base, self.options.precision)
        computed_in = DTYPES[_compute_precision(checkpoint, self.options.settings) or "fp32"]
        theirs = self._write_tokenizer_and_describe(folder) | {"torch_dtype": _name(computed_in)}
        write_json(folder / BASE_CONFIG_FILE, theirs)
        named = base.get("base_model_name_or_path", "the model that --lora base writes")
        return f"a PEFT adapter for {named} as a {self.family.model_class}"

    def _write_model(self, folder: Path, tensors: Tensors) -> str:
        config, options = self.config, self.options
        theirs = self._write_tokenizer_and_describe(folder)
        depths, rows = our_depths(tensors.shapes) * self.family.has_mtp, theirs["vocab_size"]
        specs = parameter_shardings(config.updated(mtp_num_layers=depths), rows)
        parts = {name: self.family.parts(config.model, name, specs[name].shape) for name in specs}
        if depths:
            theirs["num_nextn_predict_layers"] = depths
            output = "head.weight" if config.model.no_weight_tying else EMBEDDING_NAME
            for name, module in (EMBEDDING_NAME, "embed_tokens"), (output, "shared_head.head"):
                parts[name] += shared_copies(module, config.model, depths, rows)
        tensors = WithVocabulary(tensors, theirs["vocab_size"])
        # Rounding a router's balancing bias would change which experts it picks.
        state = {name for name, spec in specs.items() if spec.role == "state"}
        limit = options.max_shard_bytes
        dtype = write_weights(folder, tensors, parts, self.precision, limit, in_fp32=state)
        write_json(folder / CONFIG_FILE, theirs | {"torch_dtype": _name(dtype)})
        if config.task.objective.head == "embedding":
            write_pooling(folder, config.model.hidden_size)
        return f"{self.family.model_class} in {_name(dtype)}"

    def _write_tokenizer_and_describe(self, folder: Path) -> Keys:
        """Write the tokenizer, and return the keys of config.json, which repeat its special ids."""
        checkpoint, task, pad_token_id = self.checkpoint, self.config.task, self._pad_token_id()
        ids: Keys = dict.fromkeys(SPECIAL_IDS)
        if self.tokenizer:
            ids = write_tokenizer(folder, self.tokenizer, pad_token_id, self._batching())
        ids, generation = self._special_ids(ids)
        if pad_token_id is not None:
            ids["pad_token_id"] = generation["pad_token_id"] = pad_token_id
        if task.objective.has_lm_head:
            write_json(folder / GENERATION_FILE, generation)
        adds_padding_row = pad_token_id == checkpoint.vocab_size and not task.objective.has_lm_head
        rows = checkpoint.vocab_size + adds_padding_row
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
        elif self.config.task.objective.has_lm_head:
            ids = ids | {key: generation[key] for key in SPECIAL_IDS if key in generation}
            with suppress(UserError):  # under --no_save_tokenizer there may be none
                tokenizer = self.tokenizer or _tokenizer(self.config, checkpoint)
                stops = stop_tokens(checkpoint, tokenizer)
                ids["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
        return ids, generation | {key: value for key, value in ids.items() if value is not None}

    def _pad_token_id(self) -> int | None:
        given = self.options.pad_token_id
        if given is not None or not self.tokenizer or not self._is_our_sequence_model:
            return given
        # An adapter must fit the base as it is, and an embedding is pooled by its mask.
        is_classifier = self.config.task.objective.head == "classification"
        may_grow = is_classifier and self.options.lora == "merged"
        return padding_id(self.tokenizer, self.checkpoint.vocab_size + may_grow)

    def _batching(self) -> Keys:
        """Tokenizer settings under which a text has the tokens and positions that it has here."""
        if not self._is_our_sequence_model:
            length, source = self.config.model.max_position_embeddings, self.checkpoint
            is_copy = isinstance(source, HuggingFaceCheckpoint)
            is_same = is_copy and source.settings["max_position_embeddings"] == length
            return {} if is_same else {"model_max_length": length}
        length = self.checkpoint.settings["seq_length"]
        return {"padding_side": "right", "truncation_side": "right", "model_max_length": length}

    @property
    def _is_our_sequence_model(self) -> bool:
        is_copy = isinstance(self.checkpoint, HuggingFaceCheckpoint)
        return not (is_copy or self.config.task.objective.has_lm_head)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _choose_family(config: Config, location: str, architecture: str | None) -> Family:
    families, preferred = Family.registered(), config.checkpoint.export_architecture
    for key, name in {"--architecture": architecture, "export_architecture": preferred}.items():
        if name not in (None, *families):
            raise UserError(f"{key} is {name}. Use one of {', '.join(families)}.")
    model = config.model
    if (name := architecture or preferred) and not families[name].unsupported_keys(model):
        return families[name]
    unsupported_keys = {name: family.unsupported_keys(model) for name, family in families.items()}
    # A dense family differs from a model with experts in one key, which hides all the others.
    nearest = next((name for name in families if not unsupported_keys[name]), None) or min(
        [*filter(None, [preferred]), *families],
        key=lambda name: (families[name].has_experts != model.is_moe, len(unsupported_keys[name])),
    )
    chosen = architecture or nearest
    if not unsupported_keys[chosen]:
        return families[chosen]
    remedy = f"Use --architecture {nearest}."
    if unsupported_keys[nearest]:
        remedy = (
            "No architecture of transformers fits; generate.py and eval.py run it as it is. A "
            "plugin can register a family for it."
        )
    raise UserError(
        f"{families[chosen].model_class} cannot express the model in {location}: "
        f"{'; '.join(unsupported_keys[chosen])}. {remedy}"
    )


def _tokenizer(config: Config, checkpoint: Checkpoint) -> HuggingFaceTokenizer:
    try:
        if checkpoint.progress:
            return as_huggingface(tokenizer_for(config, checkpoint))
        return as_huggingface(build_tokenizer(config.tokenizer))
    except UserError as error:
        raise UserError(
            f"{error}. Name the tokenizer in a --config_file, or export to a folder with "
            "--no_save_tokenizer."
        ) from None


def _compute_precision(checkpoint: Checkpoint, given: Settings) -> DType | None:
    """The dtype that the run computed in. None for a Hugging Face model, which keeps its own."""
    if isinstance(checkpoint, HuggingFaceCheckpoint):
        return "bf16" if checkpoint.quantization else None
    if not any(given.values.get(key) for key in ("precision", "fp16", "bf16")):
        given = Settings().updated(checkpoint.settings, checkpoint.location)
    return build_section(PrecisionConfig, given).compute
