"""Encoders that give the ids of a tokenizer's own library, ten to fifty times as fast.

| Tokenizer | Encoder |
|---|---|
| byte-level BPE, from `tokenizers` or `tiktoken` | `byte_level`, on `gigatoken` |
| BPE in SentencePiece's style, from `tokenizers` or `sentencepiece` | `metaspace`, on `gigatoken` |
| any other that splits at spaces, such as Unigram and WordPiece | `word_cache` |

Each takes only tokenizers whose every setting it knows, and leaves to the library any text on
which the two could differ. `tokenizers` 1.0 is as fast by itself, but `transformers` refuses it.
"""

from collections.abc import Callable, Sequence
from string import printable
from typing import Any

import numpy as np

from megatron.tokenizer.accelerated import byte_level, metaspace
from megatron.tokenizer.base import ArrayEncoder
from megatron.tokenizer.serialized import SerializedTokenizer

_PROBE = f"{printable} It's 12345.\r\n\n   na\xefve \u65e5\u672c \U0001f600  "


def for_hugging_face(reference: ArrayEncoder, serialized: SerializedTokenizer) -> ArrayEncoder:
    if serialized.backend.encode_special_tokens:  # which tokenizer.json does not record
        return reference
    builders = [byte_level.for_hugging_face, metaspace.for_hugging_face, _word_cache]
    return _first_that_agrees(builders, reference, serialized)


def for_sentencepiece(reference: ArrayEncoder, processor: Any) -> ArrayEncoder:
    """Unigram stays with the library, whose ids depend on its rounding over the whole text."""
    return _first_that_agrees([metaspace.for_sentencepiece], reference, processor)


def for_tiktoken(reference: ArrayEncoder, encoding: Any) -> ArrayEncoder:
    return _first_that_agrees([byte_level.for_tiktoken], reference, encoding)


def _word_cache(*arguments: Any) -> ArrayEncoder | None:
    from megatron.tokenizer.accelerated import word_cache  # Arrow is slow to import

    return word_cache.for_hugging_face(*arguments)


def _first_that_agrees(
    builders: Sequence[Callable[..., ArrayEncoder | None]], reference: ArrayEncoder, *arguments: Any
) -> ArrayEncoder:
    """The first encoder that takes the tokenizer and passes a last check, or else `reference`.

    An unusual post-processor fails the check.
    """
    probes = [printable, *[_PROBE] * 40]
    for build in builders:
        try:
            encoder = build(reference, *arguments)
            if encoder and all(map(np.array_equal, encoder.batch(probes), reference.batch(probes))):
                return encoder
        except Exception:  # the libraries' plain way to refuse a vocabulary or a character
            continue
    return reference
