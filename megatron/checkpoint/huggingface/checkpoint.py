"""A Hugging Face model behind our checkpoint interface."""

from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.huggingface.architecture import Architecture
from megatron.checkpoint.huggingface.family import SCORE
from megatron.checkpoint.huggingface.heads import read_head
from megatron.checkpoint.huggingface.model_folder import (
    CONFIG_FILE,
    ModelFolder,
    read_generation_config,
)
from megatron.checkpoint.huggingface.mtp import is_in_depths, their_depths
from megatron.checkpoint.huggingface.quantized import read_quantization
from megatron.checkpoint.huggingface.weight_files import WeightFiles
from megatron.checkpoint.new_parameters import is_head, row_blocks
from megatron.config import Config, ModelConfig, Settings
from megatron.errors import UserError
from megatron.model.head import EMBEDDING_NAME
from megatron.model.size import parameter_shardings
from megatron.mpu import Box
from megatron.mpu.sharding import box_shape
from megatron.storage.hub_names import is_hub_name
from megatron.storage.paths import locate, names_in

# Masks and frequencies that older releases saved, and that follow from the config.
_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".rotary_emb.inv_freq")


class HuggingFaceCheckpoint(Checkpoint):
    """A Hugging Face model, in a folder or at `owner/name[@revision]` on the Hub."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.folder = ModelFolder(location)
        source = Architecture(self.folder)
        self.family, self.their_config, keys = source.family, source.their_config, source.keys
        self.vocab_size, self.tokenizer = source.vocab_size, source.tokenizer
        theirs = self.their_config
        with source.refusing():
            self.quantization = read_quantization(theirs.get("quantization_config"))
            head = read_head(theirs, self.family, self.folder, not keys["no_weight_tying"])
        self.config = Config.from_settings(Settings().updated(keys | head, source.origin))
        self.model = self.config.model
        self.settings = self.model.model_dump(mode="json", exclude_unset=True) | head
        self.settings["export_architecture"] = self.family.type
        self.generation = read_generation_config(self.folder, theirs)

    @staticmethod
    def is_at(location: str) -> bool:
        return CONFIG_FILE in names_in(locate(location)) or is_hub_name(location)

    def tensors(self, model: ModelConfig) -> "HuggingFaceTensors":
        return self._tensors

    def trunk_tensors(self, model: ModelConfig) -> "HuggingFaceTensors":
        return HuggingFaceTensors(self, with_head=False)

    def remarks(self) -> list[str]:
        files = self.files
        found = (self.left_out(name) for name in files.shapes)
        kinds = dict.fromkeys(filter(None, found))
        remarks = []
        if self.mtp_depths:  # only the copies of shared matrices are not read
            kinds.pop("multi-token prediction", None)
            remarks = ["with multi-token prediction, which a run leaves out without mtp_num_layers"]
        left_out = " and ".join(kinds)
        widened = [f"widened from {self.quantization.name}"] if self.quantization else []
        return [*widened, *remarks, *[f"without {left_out}"] * bool(left_out)]

    def left_out(self, stored_name: str) -> str | None:
        return self.family.left_out(self.their_config, self.model.num_layers, stored_name)

    @cached_property
    def mtp_depths(self) -> int:
        """The number of stored layers of multi-token prediction that deepy can read."""
        family = self.family.for_task(self.config.task.objective.head)
        return their_depths(self.files.shapes, self.model) if family.has_mtp else 0

    @cached_property
    def files(self) -> WeightFiles:
        return WeightFiles(self.folder)

    @cached_property
    def _tensors(self) -> "HuggingFaceTensors":
        return HuggingFaceTensors(self, with_head=True)


class HuggingFaceTensors:
    """A model's tensors under deepy's names. The files must hold exactly what the config says."""

    def __init__(self, checkpoint: HuggingFaceCheckpoint, with_head: bool) -> None:
        folder, family, model = checkpoint.folder, checkpoint.family, checkpoint.model
        depths = checkpoint.mtp_depths * with_head
        config = checkpoint.config.updated(mtp_num_layers=depths) if depths else checkpoint.config
        specs = parameter_shardings(config, checkpoint.vocab_size)
        self.shapes = shapes = {n: specs[n].shape for n in specs if with_head or not is_head(n)}
        self._files = files = checkpoint.files
        self._quantization = quantization = checkpoint.quantization
        if files.fp8_names and not quantization:
            raise UserError(
                f"{min(files.fp8_names)} in {folder.location} is stored in FP8, but its "
                f"{CONFIG_FILE} has no quantization_config. Download it again."
            )
        self._stored_shapes = quantization.shapes(files) if quantization else files.shapes
        self._stored_name = {
            family.full_name(name): name
            for name in self._stored_shapes
            if not name.endswith(_BUFFERS)
            and (is_in_depths(name, model, depths) or not checkpoint.left_out(name))
        }
        stored = {full: self._stored_shapes[name] for full, name in self._stored_name.items()}
        self._parts = {name: family.parts(model, name, shapes[name], stored) for name in shapes}
        output_layer = f"{family.output_layer}.weight"
        tied_copy = None if model.no_weight_tying else self._stored_name.pop(output_layer, None)
        if tied_copy:  # of two tied tensors, safetensors keeps either
            self._stored_name.setdefault(self._parts[EMBEDDING_NAME][0].name, tied_copy)
        if not with_head:
            self._stored_name.pop(output_layer, None)
            self._stored_name.pop(f"{SCORE}.weight", None)
        problems = self._mismatches()
        if problems == [f"{output_layer} is missing"]:
            raise UserError(
                f"{folder.location} has no output layer: {problems[0]}. Set task to embedding or "
                "classification, which need none, or load a whole language model."
            )
        if with_head and not problems and tied_copy and not self._equals_embedding(tied_copy):
            raise UserError(
                f"tie_word_embeddings is true in {folder.location}/{CONFIG_FILE}, but {tied_copy} "
                "is not the embedding. Set it to false to use both, as transformers does."
            )
        if problems:
            more = f"; and {len(problems) - 4} more" if problems[4:] else ""
            raise UserError(
                f"the weights in {folder.location} are not those of the model in its "
                f"{CONFIG_FILE}: {'; '.join(problems[:4])}{more}. Correct the config, or copy or "
                "download the weights again."
            )

    def read(self, name: str, box: Box) -> Tensor:
        pieces = [piece for part in self._parts[name] for piece in part.read(self._read, box)]
        dtype = reduce(torch.promote_types, (values.dtype for _, values in pieces))
        block = torch.empty(box_shape(box), dtype=dtype)
        for rows, values in pieces:
            block[rows] = values.to(dtype)
        return block

    def _read(self, full_name: str, box: Box) -> Tensor:
        return self._read_stored(self._stored_name[full_name], box)

    def _read_stored(self, name: str, box: Box) -> Tensor:
        if self._quantization:
            return self._quantization.read(self._files, name, box)
        return self._files.read(name, box)

    def _mismatches(self) -> list[str]:
        stored = {full: self._stored_shapes[name] for full, name in self._stored_name.items()}
        wanted = {
            part.name: part.shape(self.shapes[name])
            for name, parts in self._parts.items()
            for part in parts
        }
        return [
            *(f"{name} is missing" for name in wanted if name not in stored),
            *(f"{self._stored_name[name]} is surplus" for name in stored if name not in wanted),
            *describe_differences(wanted, stored),
        ]

    def _equals_embedding(self, stored_name: str) -> bool:
        shape = self.shapes[EMBEDDING_NAME]
        copy = partial(self._read_stored, stored_name)
        return self._stored_shapes[stored_name] == shape and all(
            copy(box).float().equal(self.read(EMBEDDING_NAME, box).float())
            for box in row_blocks(*shape)
        )
