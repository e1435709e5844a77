"""What a user may choose about an export to Hugging Face."""

from dataclasses import dataclass, field
from typing import Literal

from megatron.config.parsing.settings import Settings
from megatron.config.precision import DType

LoraPart = Literal["merged", "adapter", "base"]


@dataclass(frozen=True)
class ExportOptions:
    settings: Settings = field(default_factory=Settings)
    """For a checkpoint that does not describe its model, tokenizer or precision."""
    architecture: str | None = None
    """A key of `FAMILIES`. By default the source's own, or the first that fits."""
    precision: DType | None = None
    save_tokenizer: bool = True
    vocab_is_hf_tokenizer: bool = False
    pad_token_id: int | None = None
    max_shard_bytes: int = 5 * 10**9
    lora: LoraPart = "merged"
    overwrite: bool = False
    """Replace other work in the output folder."""
