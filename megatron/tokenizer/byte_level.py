"""`CharLevelTokenizer`: the ids are the text's UTF-8 bytes."""

from collections.abc import Sequence
from pathlib import Path

from megatron.config.data import TokenizerConfig
from megatron.tokenizer.base import Tokenizer


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        super().__init__("CharLevelTokenizer", vocab_size=512, eod=0)

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def detokenize(self, ids: Sequence[int]) -> str:
        # A model can sample the unused upper half of the vocabulary. 0xFF is never valid UTF-8.
        return bytes(min(token, 0xFF) for token in ids).decode(errors="replace")

    def save(self, folder: Path) -> TokenizerConfig:
        return TokenizerConfig(tokenizer_type="CharLevelTokenizer")
