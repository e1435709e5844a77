"""GPT-NeoX's six tokenizer types behind one interface."""

from megatron.config.data import TokenizerConfig
from megatron.tokenizer import huggingface
from megatron.tokenizer.base import END_OF_TEXT, ByteTokenizer, Tokenizer
from megatron.tokenizer.bpe_training import train_byte_level_bpe
from megatron.tokenizer.huggingface import GPT2_MODEL, PADDING, HuggingFaceTokenizer
from megatron.tokenizer.sentencepiece import SentencePieceTokenizer
from megatron.tokenizer.tiktoken import TiktokenTokenizer

__all__ = [
    "END_OF_TEXT",
    "HuggingFaceTokenizer",
    "Tokenizer",
    "build_tokenizer",
    "train_byte_level_bpe",
]


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    match config.tokenizer_type:
        case "GPT2BPETokenizer":
            return huggingface.from_vocab_and_merges(config.vocab_file, config.merge_file)
        case "HFTokenizer":
            return huggingface.from_file_or_model(config.vocab_file)
        case "HFGPT2Tokenizer":
            name = "gpt2" if config.vocab_file is None else config.vocab_file
            return huggingface.from_model(GPT2_MODEL if name == "gpt2" else name, added=[PADDING])
        case "SPMTokenizer":
            return SentencePieceTokenizer(config.vocab_file)
        case "TiktokenTokenizer":
            return TiktokenTokenizer(config.vocab_file)
        case "CharLevelTokenizer":
            return ByteTokenizer()
