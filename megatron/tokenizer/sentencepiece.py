"""`SPMTokenizer`: a SentencePiece model."""

from collections.abc import Sequence
from pathlib import Path

from megatron.config.data import TokenizerConfig
from megatron.errors import import_optional
from megatron.tokenizer.base import END_OF_TEXT, Tokenizer, existing_file, loading

SAVED_FILE = "tokenizer.model"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, vocab_file: str | None) -> None:
        path = existing_file("vocab_file", vocab_file)
        library = import_optional("sentencepiece", "SPMTokenizer", "sentencepiece")
        with loading(path, "a SentencePiece model"):
            self._model = library.SentencePieceProcessor(model_file=str(path))
        eod = self._model.piece_to_id(END_OF_TEXT)
        if eod == self._model.unk_id():
            eod = self._model.eos_id()
        super().__init__(str(path), self._model.get_piece_size(), eod if eod >= 0 else None)

    def tokenize(self, text: str) -> list[int]:
        return self._model.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._model.decode([int(token) for token in ids])

    def save(self, folder: Path) -> TokenizerConfig:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SAVED_FILE).write_bytes(self._model.serialized_model_proto())
        return TokenizerConfig(tokenizer_type="SPMTokenizer", vocab_file=SAVED_FILE)
