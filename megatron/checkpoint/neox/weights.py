"""Each tensor rank's stored weights, the names that GPT-NeoX has given them, and ours for them.

Under Transformer Engine's names, a gated `fc1` is read as values and then gates, like `linear1`.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from megatron.checkpoint.neox.metadata import Metadata, model_file
from megatron.checkpoint.neox.pickles import Entry, Pickles
from megatron.config import ModelConfig

FIRST_BLOCK = 2
SPARSE_LAYOUT = "attention.sparse_attn.master_layout"
RPE_TABLE = "attention.rpe.weight"

_BUFFERS = ("inv_freq", "alibi_embed.slopes", "_extra_state", SPARSE_LAYOUT)
_SECOND_NORM = "post_attention_layernorm."
_FUSED_SECOND_NORM = "mlp.layer_norm_"
_GATE = "mlp.w1."
_RENAMINGS = {
    r"norm\.(scale|g)$": "norm.weight",
    r"^attention\.qkv\.": "attention.query_key_value.",
    r"^attention\.proj\.": "attention.dense.",
    r"^mlp\.(dense_h_to_4h\.|w1\.|w3\.|fc1_)": "mlp.linear1.",
    r"^mlp\.(dense_4h_to_h\.|w2\.|fc2_)": "mlp.linear2.",
    r"^mlp\.layer_norm_": _SECOND_NORM,
    r"^mlp\.router\.layer\.": "mlp.router.",
    r"^mlp\.experts\.mlp\.": "mlp.experts.",
}
_LAYER_FILE = re.compile(r"layer_(\d+)-model_(\d+)-model_states\.pt")
_MODEL_FILE = re.compile(r"mp_rank_(\d+)_model_states\.pt")


class StoredName(NamedTuple):
    layer: int
    name: str

    def __str__(self) -> str:
        return f"{self.layer}.{self.name}"

    @classmethod
    def parse(cls, path: str) -> "StoredName | None":
        """Parse a parameter's path in a sequential or a pipeline module."""
        match = re.fullmatch(r"(?:sequential\.)?(?:(\d{1,9})|tied_modules\.\w+)\.(.+)", path)
        return cls(int(match[1] or 0), match[2]) if match else None

    @property
    def is_parameter(self) -> bool:
        return not self.name.endswith(_BUFFERS)

    @property
    def is_expert(self) -> bool:
        return self.name.startswith("mlp.experts.")

    @property
    def decays(self) -> bool:
        module, _, attribute = self.name.rpartition(".")
        return attribute != "bias" and not module.endswith("norm")

    @property
    def ours(self) -> str:
        name = self.name
        for pattern, replacement in _RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        if self.layer == 0:
            return f"embedding.{name}"
        if name.startswith(("norm.", "final_linear.")):
            return f"head.{name.removeprefix('final_linear.')}"
        return "rpe.weight" if name == RPE_TABLE else f"block{self.layer - FIRST_BLOCK}.{name}"


def sources_of_parameters(
    stored: Iterable[StoredName], model: ModelConfig
) -> dict[str, list[StoredName]]:
    """The stored tensor behind each of our names, or its value and gate matrices."""
    names = list(stored)
    # GPT-NeoX stores a block's second norm even where the block does not use it.
    is_second_norm_unused = (model.gpt_j_residual and model.gpt_j_tied) or any(
        name.startswith(_FUSED_SECOND_NORM) for _, name in names
    )
    sources: dict[str, list[StoredName]] = {}
    for source in sorted(names, key=lambda source: source.name.startswith(_GATE)):
        is_unused = is_second_norm_unused and source.name.startswith(_SECOND_NORM)
        is_repeat = source.name == RPE_TABLE and source.ours in sources
        if not (is_unused or is_repeat):
            sources.setdefault(source.ours, []).append(source)
    return sources


class Weights:
    """The stored weights of every tensor rank, under GPT-NeoX's names."""

    def __init__(self, pickles: Pickles, metadata: Metadata) -> None:
        self._pickles = pickles
        self.is_pipeline = "module" not in pickles[model_file(0)]
        files = [match for name in pickles.names if (match := _LAYER_FILE.fullmatch(name))]
        self._layers = sorted({0, *(int(match[1]) for match in files)})
        model_files = [match for name in pickles.names if (match := _MODEL_FILE.fullmatch(name))]
        model_ranks = metadata.mp_world_size or 1 + max(int(match[1]) for match in model_files)
        layer_ranks = 1 + max((int(match[2]) for match in files), default=0)
        self.tensor_size = metadata.args.model_parallel_size or (
            layer_ranks if self.is_pipeline else model_ranks
        )
        self.stages = max(model_ranks // self.tensor_size, 1) if self.is_pipeline else 1

        self.names = list(self._pipeline_names() if self.is_pipeline else self._sequential_names())
        """Parameters and buffers, in the order of the model's modules."""
        self.shapes = {name: self._shape(name) for name in self.names if name.is_parameter}
        """The shape of one tensor rank's shard of each parameter, in the same order."""
        self.vocab_size = self._shape(StoredName(0, "word_embeddings.weight"))[0] * self.tensor_size

    def check_files(self, model: ModelConfig) -> None:
        final_norm = FIRST_BLOCK + model.num_layers + 1
        layers = [0, *range(FIRST_BLOCK, FIRST_BLOCK + model.num_layers)]
        layers += [final_norm] * (model.norm_kind != "non_parametric_layernorm")
        layers += [final_norm + 1] * model.no_weight_tying
        for layer in layers:
            for rank in range(self.tensor_size):
                self._file(layer, rank)

    def entry(self, name: StoredName, rank: int) -> Entry:
        file = self._file(name.layer, rank)
        return file[name.name] if self.is_pipeline else file["module"][f"sequential.{name}"]

    def values(self, name: StoredName, rank: int, start: int, stop: int) -> Tensor:
        entry = self.entry(name, rank)
        if entry.shape != self.shapes[name]:
            raise entry.error(f"has shape {entry.shape}, but {self.shapes[name]} on tensor rank 0")
        return entry.values(start, stop)

    def whole(self, name: StoredName, rank: int) -> Tensor:
        entry = self.entry(name, rank)
        return entry.values(0, math.prod(entry.shape)).view(entry.shape)

    def _shape(self, name: StoredName) -> tuple[int, ...]:
        entry = self.entry(name, 0)
        if len(entry.shape) not in (1, 2):
            raise entry.error("is neither a vector nor a matrix")
        return entry.shape

    def _file(self, layer: int, rank: int) -> Entry:
        if not self.is_pipeline:
            return self._pickles[model_file(rank)]
        return self._pickles[f"layer_{layer:02}-model_{rank:02}-model_states.pt"]

    def _pipeline_names(self) -> Iterator[StoredName]:
        for layer in self._layers:
            for name in self._file(layer, 0).parsed(dict[str, object]):
                yield StoredName(layer, name)

    def _sequential_names(self) -> Iterator[StoredName]:
        module = self._pickles[model_file(0)]["module"]
        for path in module.parsed(dict[str, object]):
            name = StoredName.parse(path)
            if name is None:
                raise module[path].error("is not named sequential.LAYER.NAME")
            yield name
