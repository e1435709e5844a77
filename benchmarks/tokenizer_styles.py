"""Tokenizers for the preprocessing benchmark: public ones, and others trained in a model's style.

A trained one has the pipeline, the vocabulary size and the number of merges of its original, since
these decide the speed and the time to start.
"""

import io
import json
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from megatron.tokenizer.base import END_OF_TEXT, MARK, every_merge, spell_bytes
from megatron.tokenizer.patterns import DEEPSEEK, LLAMA_3, O200K, QWEN_2, TEKKEN

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class Style(NamedTuple):
    tokenizer_type: str
    vocab_file: str


def numbered(pieces: Sequence[str]) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(pieces)}


def split_by(*patterns: str) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, as_bytes])


def with_bos(backend: tokenizers.Tokenizer, bos: str) -> tokenizers.Tokenizer:
    special = [(bos, backend.token_to_id(bos))]
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=special)
    return backend


class Styles:
    """The styles by name. Each is trained on `texts` when first asked for, and kept in `folder`."""

    def __init__(self, folder: Path, texts: Callable[[], list[str]]) -> None:
        self._folder, self._texts = folder, texts
        own, plain = self._trained, self._byte_level
        self.by_name: dict[str, Callable[[], Style]] = {
            "Llama 3": partial(own, "llama3.json", self._llama_3),
            "Qwen": partial(own, "qwen.json", self._qwen),
            "SmolLM2": partial(Style, "HFTokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"),
            "Gemma": partial(own, "gemma.json", self._gemma),
            "Llama 2": partial(own, "llama2.json", self._llama_2),
            "Llama 2 .model": partial(own, "llama2.model", lambda: self._sentencepiece),
            "T5": partial(_public, "HFTokenizer", "google-t5/t5-small", "tokenizer.json"),
            "T5 .model": partial(_public, "SPMTokenizer", "google-t5/t5-small", "spiece.model"),
            "BERT": partial(Style, "HFTokenizer", "google-bert/bert-base-uncased"),
            "GPT-2": partial(_public, "HFTokenizer", "openai-community/gpt2", "tokenizer.json"),
            "Pythia": partial(_public, "HFTokenizer", "EleutherAI/pythia-14m", "tokenizer.json"),
            "DeepSeek": partial(own, "deepseek.json", partial(plain, 128_000, *DEEPSEEK)),
            "Tekken": partial(own, "tekken.json", partial(plain, 131_072, TEKKEN)),
            "o200k tiktoken": partial(own, "o200k.tiktoken.json", self._tiktoken),
        }

    def _trained(self, name: str, train: Callable[[], Any]) -> Style:
        path = self._folder / name
        if not path.exists():
            made = train()
            path.write_bytes(made if isinstance(made, bytes) else made.to_str(True).encode())
        kinds = {"llama2.model": "SPMTokenizer", "o200k.tiktoken.json": "TiktokenTokenizer"}
        return Style(kinds.get(name, "HFTokenizer"), str(path))

    def _learn(self, split: pre_tokenizers.PreTokenizer, size: int, **options: Any) -> Any:
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = split
        trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
        backend.train_from_iterator(self._texts(), trainer)
        return json.loads(backend.to_str())["model"]

    @cached_property
    def _byte_model(self) -> Any:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        return self._learn(split_by(LLAMA_3), 200_000, initial_alphabet=alphabet)

    def _byte_level(self, size: int, *patterns: str, converted: bool = False) -> Any:
        pieces = list(self._byte_model["vocab"])[:size]
        known = set(pieces)
        learned = [(a, b) for a, b in self._byte_model["merges"] if known >= {a, b, a + b}]
        merges = every_merge(pieces) if converted else learned
        model = models.BPE(numbered(pieces), merges, ignore_merges=converted)
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = split_by(*patterns)
        backend.add_special_tokens([END_OF_TEXT, *(f"<|reserved_{n}|>" for n in range(255))])
        return backend

    def _llama_3(self) -> tokenizers.Tokenizer:
        return with_bos(self._byte_level(128_000, LLAMA_3, converted=True), "<|reserved_0|>")

    def _qwen(self) -> tokenizers.Tokenizer:
        backend = self._byte_level(151_643, QWEN_2)
        backend.normalizer = normalizers.NFC()
        return backend

    def _tiktoken(self) -> bytes:
        in_hex = {ord(spell_bytes(bytes([byte]))): f"{byte:02x}" for byte in range(256)}
        ranks = numbered([piece.translate(in_hex) for piece in self._byte_model["vocab"]])
        saved = {"name": "o200k", "pat_str": O200K, "special_tokens": {END_OF_TEXT: len(ranks)}}
        return json.dumps(saved | {"ranks": ranks}).encode()

    def _gemma(self) -> tokenizers.Tokenizer:
        """Gemma 3: runs of spaces and newlines are added tokens, and one piece spans two words."""
        words = pre_tokenizers.Split(Regex(rf"{MARK}?\p{{L}}+|\d|\n"), "isolated")
        split = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(prepend_scheme="never"), words])
        learned = self._learn(split, 256_000, max_token_length=16)["vocab"]
        added = [character * n for character in f"\n\t{MARK}" for n in range(1, 32)]
        added = [*filter(MARK.__ne__, added), *(f"<unused{n}>" for n in range(6000)), "<table>"]
        special = ["<pad>", "<eos>", "<bos>", "<unk>"]
        pieces = list(dict.fromkeys([*special, *added, *BYTES, *learned, f">{MARK}</"]))
        backend = _falling_back_to_bytes(pieces, special)
        backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
        backend.normalizer = normalizers.Replace(" ", MARK)
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        return with_bos(backend, "<bos>")

    @cached_property
    def _sentencepiece(self) -> bytes:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for text in self._texts()[::4] for line in text.splitlines()),
            model_writer=model,
            model_type="bpe",
            vocab_size=32_000,
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
        return model.getvalue()

    def _llama_2(self) -> tokenizers.Tokenizer:
        model = sentencepiece.SentencePieceProcessor(model_proto=self._sentencepiece)
        pieces = model.id_to_piece(list(range(len(model))))
        backend = _falling_back_to_bytes(pieces, pieces[:3])
        steps = [normalizers.Prepend(MARK), normalizers.Replace(" ", MARK)]
        backend.normalizer = normalizers.Sequence(steps)
        return with_bos(backend, "<s>")


def _falling_back_to_bytes(pieces: list[str], special: list[str]) -> tokenizers.Tokenizer:
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    backend = tokenizers.Tokenizer(models.BPE(numbered(pieces), every_merge(pieces), **options))
    backend.add_special_tokens(special)
    return backend


def _public(tokenizer_type: str, model: str, file: str) -> Style:
    return Style(tokenizer_type, hf_hub_download(model, file))
