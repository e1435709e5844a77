"""Training a byte-level BPE tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from megatron.errors import UserError
from megatron.tokenizer.base import END_OF_TEXT

LONGEST_PIECE = 2048
"""Characters. The trainer needs about 90 bytes for each one of a text, and quadratic time for a
word."""
# A word always ends where white space follows something else, so such a cut changes no count.
_PIECE = re.compile(
    rf".{{1,{LONGEST_PIECE}}}(?:\Z|(?<=\S)(?=[ \n]))|.{{{LONGEST_PIECE}}}", re.DOTALL
)


def train_byte_level_bpe(
    texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str] = ()
) -> tokenizers.Tokenizer:
    """GPT-2's kind of tokenizer. A small corpus may give fewer than `vocab_size` tokens.

    `<|endoftext|>` has the id 0, and the other special tokens follow it.
    """
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = list(dict.fromkeys([END_OF_TEXT, *special_tokens]))
    for token in special:
        if not token.strip() or token in alphabet:
            raise UserError(
                f"{token!r} cannot be a special token, as it is blank or one byte. "
                "Give it a name such as <|pad|>"
            )
    if vocab_size < len(alphabet) + len(special):
        raise UserError(
            f"a vocabulary of {vocab_size} cannot hold every byte and {', '.join(special):.200}; "
            f"ask for at least {len(alphabet) + len(special)}"
        )
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend = byte_level_backend(models.BPE())
    backend.train_from_iterator(_pieces(texts), trainer)
    return backend


def byte_level_backend(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    return (piece[0] for text in texts for piece in _PIECE.finditer(text))
