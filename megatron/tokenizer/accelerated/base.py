"""What the encoders on `gigatoken` share: a limit on its cache, and added tokens."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable

import gigatoken
import numpy as np
import orjson

from megatron.tokenizer.base import ArrayEncoder, Surrounding
from megatron.tokenizer.serialized import Json

# gigatoken 0.10 never empties its cache of words, so it is built anew after this many tokens.
CACHE_TOKENS = 1 << 26
ASCII = bytes(range(128))
IN_UTF8 = bytes([*range(0xC0), *range(0xC2, 0xF5)])
_MATCH_FLAGS = ("single_word", "lstrip", "rstrip")


class Accelerated(ArrayEncoder, ABC):
    """An encoder on `gigatoken`, which leaves to `reference` any text that could differ.

    `gigatoken` ignores settings that it does not know, so `spec` is checked before it gets here.
    """

    def __init__(
        self, reference: ArrayEncoder, spec: Json, surrounding: Surrounding = ((), ())
    ) -> None:
        super().__init__(reference, surrounding)
        self._json = orjson.dumps(spec)
        self._restart()

    def __call__(self, text: str) -> np.ndarray:
        if (content := self.content(text)) is None:
            return self._reference(text)
        return self._surrounded(self._encode(content))

    @abstractmethod
    def content(self, text: str) -> bytes | None:
        """The bytes for `gigatoken`, or None if the text is for the reference."""

    def _encode(self, content: bytes) -> np.ndarray:
        ids = self._backend.encode(content)
        self._tokens_left -= len(ids)
        if self._tokens_left < 0:
            del self._backend  # so that two caches are never held at once
            self._restart()
        return ids

    def _restart(self) -> None:
        self._backend = gigatoken.Tokenizer.from_json(self._json).backend
        self._tokens_left = CACHE_TOKENS


def has_plain_merges(model: Json) -> bool:
    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    return model["type"] == "BPE" and not any(model[option] for option in options)


def added_token(content: str, token: int) -> Json:
    """An entry of `added_tokens` that matches its exact text."""
    return {"id": token, "content": content}


def differently_matched(added: list[Json]) -> list[str]:
    """The added tokens that `gigatoken`'s one plain search may not find as `tokenizers` does.

    `tokenizers` first finds the raw tokens, and then the normalized ones in what is left.
    """
    raw = [token["content"] for token in added if not token["normalized"]]
    normalized = [token["content"] for token in added if token["normalized"]]
    starts = {text[:size] for text in raw for size in range(1, len(text))}
    hiding = [  # these could start before a raw token, and take some of its text
        text
        for text in normalized
        if any(map(text.__contains__, raw))
        or any(text[at:] in starts for at in range(1, len(text)))
    ]
    return hiding + [token["content"] for token in added if any(map(token.get, _MATCH_FLAGS))]


def any_of(texts: Iterable[str]) -> re.Pattern[str] | None:
    pattern = "|".join(map(re.escape, texts))
    return re.compile(pattern) if pattern else None


def token_lengths(
    vocabulary: dict[str, int], lengths: Iterable[int], added: list[Json]
) -> np.ndarray:
    """The bytes of text that each id stands for, given those of the vocabulary's pieces."""
    table = np.zeros(max(vocabulary.values()) + 1, np.int64)
    table[list(vocabulary.values())] = list(lengths)
    for token in added:
        table[token["id"]] = len(token["content"].encode())
    return table
