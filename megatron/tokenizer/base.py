"""The base class of tokenizers, and the byte tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from megatron.config.data import TokenizerConfig
from megatron.errors import UserError
from megatron.tokenizer.rules import RuleDigests

END_OF_TEXT = "<|endoftext|>"
# GPT-2's alphabet: printable bytes stand for themselves, and the others follow from U+0100.
_STAND_INS = {byte: 256 + n for n, byte in enumerate([*range(33), *range(127, 161), 173])}
MARK = "\u2581"
"""SentencePiece's sign for a space."""
# A library takes about as long over this much text as an accelerated encoder takes to build.
CHARACTERS_BEFORE_ACCELERATING = 1 << 20

Surrounding = tuple[Sequence[int], Sequence[int]]


class TokenOffsets(NamedTuple):
    """A text's ids, with no beginning or end token, and each one's place in its UTF-8 bytes."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


class ArrayEncoder:
    """A function that gives a text's ids as an array. `accelerated` has faster subclasses.

    `reference` is the library's own encoder, and `surrounding` the ids that it puts around a text.
    """

    def __init__(
        self, reference: Callable[[str], np.ndarray], surrounding: Surrounding = ((), ())
    ) -> None:
        self._reference = reference
        self._prefix, self._suffix = (np.array(ids, np.uint32) for ids in surrounding)

    def __call__(self, text: str) -> np.ndarray:
        return self._reference(text)

    def batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return list(map(self, texts))

    def with_offsets(self, text: str) -> TokenOffsets | None:
        """None unless this encoder knows the offsets faster than the tokenizer's library."""
        return None

    @property
    def is_accelerated(self) -> bool:
        return type(self) is not ArrayEncoder

    def _surrounded(self, ids: np.ndarray) -> np.ndarray:
        has_any = len(self._prefix) or len(self._suffix)
        return np.concatenate([self._prefix, ids, self._suffix]) if has_any else ids


class Tokenizer(ABC):
    """Text to token ids and back."""

    def __init__(self, name: str, vocab_size: int, eod: int | None) -> None:
        self.name = name
        self.vocab_size = vocab_size
        self._eod = eod
        self._characters_batched = 0

    @property
    def eod(self) -> int:
        """The id that ends a document."""
        if self._eod is None:
            raise UserError(
                f"the tokenizer {self.name} has no end-of-document token. "
                f"Add {END_OF_TEXT} to its vocabulary, or give it an EOS token"
            )
        return self._eod

    @property
    def end_ids(self) -> list[int]:
        """The EOS token and the end-of-document token, where there are any."""
        return [] if self._eod is None else [self._eod]

    @property
    def leading_ids(self) -> list[int]:
        """The ids that `tokenize` puts before every text, such as a BOS token."""
        return []

    @property
    def added_ids(self) -> set[int]:
        """The tokens that were added to the trained vocabulary."""
        return set()

    @abstractmethod
    def tokenize(self, text: str) -> list[int]: ...

    def tokenize_plain(self, text: str) -> list[int]:
        """The ids of the text alone, with no beginning or end token."""
        return self.tokenize(text)

    def tokenize_prompt(self, text: str) -> list[int]:
        """The ids of a prompt: with the beginning token, but no end token."""
        return self.leading_ids + self.tokenize_plain(text)

    def tokenize_batch(self, texts: Sequence[str]) -> list[list[int]]:
        self._characters_batched += sum(map(len, texts))
        if self._characters_batched > CHARACTERS_BEFORE_ACCELERATING and self._for_batches:
            return [ids.tolist() for ids in self._for_batches.batch(texts)]
        return self._batch_by_library(texts)

    def _batch_by_library(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.tokenize(text) for text in texts]

    @cached_property
    def _for_batches(self) -> ArrayEncoder | None:
        encoder = self.array_encoder()
        return encoder if encoder.is_accelerated else None

    def array_encoder(self) -> ArrayEncoder:
        """`tokenize` for a whole corpus: it may be slow to build, and gives arrays."""
        return ArrayEncoder(lambda text: np.array(self.tokenize(text), np.uint32))

    @abstractmethod
    def detokenize(self, ids: Sequence[int]) -> str: ...

    def detokenize_after(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to the prompt's. Alone, SentencePiece drops their first space."""
        before, whole = self.detokenize(prompt), self.detokenize([*prompt, *ids])
        return whole[len(before) :] if whole.startswith(before) else self.detokenize(ids)

    @abstractmethod
    def pieces(self) -> dict[int, str]:
        """The piece of each id, as a tokenizer.json would spell it."""

    def vocabulary_digest(self, size: int) -> str:
        """A hash of what the first `size` ids stand for, the same in every file format."""
        spelled, ends = self._spelled_vocabulary
        return xxhash.xxh3_128_hexdigest(memoryview(spelled)[: ends[:size][-1]])

    def rule_digests(self, size: int) -> RuleDigests:
        """Hashes of all that decides the ids beside the vocabulary, for the first `size` ids."""
        return {}

    @cached_property
    def _spelled_vocabulary(self) -> tuple[bytes, np.ndarray]:
        pieces = self.pieces()
        # 0xFF is never valid UTF-8, so it separates any pieces.
        entries = map(str.encode, map(pieces.get, range(self.vocab_size), repeat("")))
        spelled = b"\xff".join([*entries, b""])
        return spelled, np.flatnonzero(np.frombuffer(spelled, np.uint8) == 0xFF) + 1

    @abstractmethod
    def save(self, folder: Path) -> TokenizerConfig:
        """Write the tokenizer's files. `TokenizerConfig.inside(folder)` resolves the result."""


def every_merge(pieces: Iterable[str]) -> list[tuple[str, str]]:
    """Each way to make each piece from two others, in the pieces' order.

    `tiktoken` and `sentencepiece` rank pieces, not merges. The order among a piece's merges does
    not matter, since its text can come down to two parts in one way only.
    """
    known = dict.fromkeys(pieces)
    return [
        (left, right)
        for piece in known
        for at in range(1, len(piece))
        if (right := piece[at:]) in known and (left := piece[:at]) in known
    ]


def spell_bytes(piece: bytes) -> str:
    """Spell bytes as the vocabulary of a byte-level BPE does."""
    return piece.decode("latin-1").translate(_STAND_INS)


def existing_file(key: str, name: str | None) -> Path:
    """The file that the config key `key` names."""
    if name is None:
        raise UserError(f"{key} is not set, and this tokenizer_type needs it")
    if not Path(name).is_file():
        raise UserError(f"{key}: there is no file {name}")
    return Path(name)


@contextmanager
def loading(name: object, expected: str) -> Iterator[None]:
    """Report any failure as one of loading `name`. The libraries raise plain `Exception`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load {name} as {expected} ({reason}). Check vocab_file and tokenizer_type"
        ) from None


class ByteTokenizer(Tokenizer):
    """`CharLevelTokenizer`, whose ids are the text's UTF-8 bytes."""

    def __init__(self) -> None:
        super().__init__("CharLevelTokenizer", vocab_size=512, eod=0)

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def array_encoder(self) -> ArrayEncoder:
        return ArrayEncoder(lambda text: np.frombuffer(text.encode(), np.uint8))

    def detokenize(self, ids: Sequence[int]) -> str:
        # A model can sample the unused upper half of the vocabulary. 0xFF is never valid UTF-8.
        return bytes(min(token, 0xFF) for token in ids).decode(errors="replace")

    def pieces(self) -> dict[int, str]:
        return {byte: spell_bytes(bytes([byte])) for byte in range(256)} | {self.eod: "\0"}

    def save(self, folder: Path) -> TokenizerConfig:
        return TokenizerConfig(tokenizer_type="CharLevelTokenizer")
