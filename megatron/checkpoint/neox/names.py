"""The names that GPT-NeoX has given its tensors over time, and ours for them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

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
