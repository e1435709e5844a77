"""GPT-NeoX's six tokenizer types behind one interface."""

from megatron.tokenizer.base import END_OF_TEXT, Tokenizer
from megatron.tokenizer.bpe_training import train_byte_level_bpe
from megatron.tokenizer.build import build_tokenizer
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

__all__ = [
    "END_OF_TEXT",
    "HuggingFaceTokenizer",
    "Tokenizer",
    "build_tokenizer",
    "train_byte_level_bpe",
]
