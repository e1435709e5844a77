"""`TiktokenTokenizer`: one of tiktoken's encodings, by name or as a checkpoint saved it."""

import json
from collections.abc import Sequence
from pathlib import Path

from megatron.config.data import TokenizerConfig
from megatron.errors import UserError, import_optional
from megatron.tokenizer.base import (
    END_OF_TEXT,
    ArrayEncoder,
    Tokenizer,
    existing_file,
    loading,
    spell_bytes,
)
from megatron.tokenizer.rules import RuleDigests, digest

SAVED_FILE = "tiktoken.json"


class TiktokenTokenizer(Tokenizer):
    def __init__(self, name: str | None) -> None:
        if name is None:
            raise UserError("vocab_file is not set; name a tiktoken encoding, such as cl100k_base")
        library = import_optional("tiktoken", "TiktokenTokenizer", "tiktoken")
        with loading(name, "a tiktoken encoding"):
            if name.endswith(".json"):
                saved = json.loads(existing_file("vocab_file", name).read_bytes())
                ranks = {bytes.fromhex(token): rank for token, rank in saved.pop("ranks").items()}
                self.encoding = library.Encoding(**saved, mergeable_ranks=ranks)
            else:
                self.encoding = library.get_encoding(name)
        has_eod = END_OF_TEXT in self.encoding.special_tokens_set
        eod = self.encoding.eot_token if has_eod else None
        super().__init__(name, self.encoding.n_vocab, eod)

    def tokenize(self, text: str) -> list[int]:
        return self.encoding.encode(text, allowed_special="all")

    def array_encoder(self) -> ArrayEncoder:
        from megatron.tokenizer import accelerated  # pretraining has no use for it

        return accelerated.for_tiktoken(super().array_encoder(), self.encoding)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.encoding.decode(list(ids))

    def pieces(self) -> dict[int, str]:
        ranks, special = self.encoding._mergeable_ranks, self.encoding._special_tokens
        ordinary = {rank: spell_bytes(piece) for piece, rank in ranks.items()}
        return ordinary | {token: text for text, token in special.items()}

    def rule_digests(self, size: int) -> RuleDigests:
        return {"split pattern": [digest(self.encoding._pat_str)]}

    def save(self, folder: Path) -> TokenizerConfig:
        # The whole encoding, because loading one by name needs the network.
        encoding = self.encoding
        saved = {
            "name": encoding.name,
            "pat_str": encoding._pat_str,
            "special_tokens": encoding._special_tokens,
            "ranks": {token.hex(): rank for token, rank in encoding._mergeable_ranks.items()},
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SAVED_FILE).write_text(json.dumps(saved))
        return TokenizerConfig(tokenizer_type="TiktokenTokenizer", vocab_file=SAVED_FILE)
