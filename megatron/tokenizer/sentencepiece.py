"""`SPMTokenizer`: a SentencePiece model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron.config.data import TokenizerConfig
from megatron.errors import import_optional
from megatron.tokenizer.base import END_OF_TEXT, ArrayEncoder, Tokenizer, existing_file, loading
from megatron.tokenizer.rules import RuleDigests, digest

SAVED_FILE = "tokenizer.model"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, vocab_file: str | None) -> None:
        path = existing_file("vocab_file", vocab_file)
        library = import_optional("sentencepiece", "SPMTokenizer", "sentencepiece")
        with loading(path, "a SentencePiece model"):
            self.model = library.SentencePieceProcessor(model_file=str(path))
        eod = self.model.piece_to_id(END_OF_TEXT)
        if eod == self.model.unk_id():
            eod = self.model.eos_id()
        super().__init__(str(path), self.model.get_piece_size(), eod if eod >= 0 else None)

    def tokenize(self, text: str) -> list[int]:
        return self.model.encode(text)

    def array_encoder(self) -> ArrayEncoder:
        from megatron.tokenizer import accelerated  # pretraining has no use for it

        plain = ArrayEncoder(lambda text: self.model.encode_as_numpy(text).astype(np.uint32))
        return accelerated.for_sentencepiece(plain, self.model)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.model.decode([int(token) for token in ids])

    def pieces(self) -> dict[int, str]:
        return dict(enumerate(self.model.id_to_piece(list(range(self.vocab_size)))))

    def rule_digests(self, size: int) -> RuleDigests:
        return {"SentencePiece model": [digest(self.model.serialized_model_proto())]}

    def save(self, folder: Path) -> TokenizerConfig:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SAVED_FILE).write_bytes(self.model.serialized_model_proto())
        return TokenizerConfig(tokenizer_type="SPMTokenizer", vocab_file=SAVED_FILE)
