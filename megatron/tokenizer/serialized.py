"""A tokenizer.json, parsed except for its merges, which can be half a million lists."""

from functools import cached_property
from typing import Any

import orjson
import tokenizers

Json = dict[str, Any]
_MERGES = b'},"merges":['


class SerializedTokenizer:
    """A `tokenizers` object as `backend`, and its JSON as `spec`, without the `merges`.

    The object's truncation and padding are turned off.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend, self._text = backend, backend.to_str().encode()
        # The merges come last. A quote inside a string is escaped, so no token can look like this.
        self._merges_at = self._text.find(_MERGES)
        start = self._text if self._merges_at < 0 else self._text[: self._merges_at] + b"}}}"
        self.spec: Json = orjson.loads(start)
        self.model: Json = self.spec["model"]
        self.added_tokens: list[Json] = self.spec["added_tokens"]
        self.normalizers = steps(self.spec["normalizer"])
        self.pre_tokenizers = steps(self.spec["pre_tokenizer"])

    @property
    def text(self) -> bytes:
        """The tokenizer.json, with any token that an export has added to `backend` since."""
        is_current = len(self.backend.get_added_tokens_decoder()) == len(self.added_tokens)
        return self._text if is_current else self.backend.to_str().encode()

    @property
    def merges(self) -> bytes:
        """The merges as JSON."""
        return b"[]" if self._merges_at < 0 else self._text[self._merges_at + len(_MERGES) - 1 : -2]

    def whole_model(self) -> Json:
        """The model with its merges, for `orjson` to write."""
        merges = self.merges
        return self.model | {"merges": [] if merges == b"[]" else orjson.Fragment(merges)}

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """The id of each piece, the added tokens included."""
        pieces = self.model["vocab"]
        if isinstance(pieces, list):
            pieces = {piece: token for token, (piece, _) in enumerate(pieces)}
        return pieces | {token["content"]: token["id"] for token in self.added_tokens}


def steps(spec: Json | None) -> list[Json]:
    """A normalizer or pre-tokenizer as a flat sequence, without the option that moves no id."""
    if spec and spec["type"] == "Sequence":
        parts = spec.get("normalizers", []) + spec.get("pretokenizers", [])
        return [step for part in parts for step in steps(part)]
    return [{key: value for key, value in spec.items() if key != "trim_offsets"}] if spec else []
