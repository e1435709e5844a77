"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megatron.config.data import TokenizerConfig
from megatron.errors import UserError

END_OF_TEXT = "<|endoftext|>"


class Tokenizer(ABC):
    """Text to token ids and back."""

    def __init__(self, name: str, vocab_size: int, eod: int | None) -> None:
        self.name = name
        self.vocab_size = vocab_size
        self._eod = eod

    @property
    def eod(self) -> int:
        """The id that ends a document."""
        if self._eod is None:
            raise UserError(
                f"the tokenizer {self.name} has no end-of-document token. "
                f"Add {END_OF_TEXT} to its vocabulary, or give it an EOS token"
            )
        return self._eod

    @abstractmethod
    def tokenize(self, text: str) -> list[int]: ...

    def tokenize_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.tokenize(text) for text in texts]

    @abstractmethod
    def detokenize(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> TokenizerConfig:
        """Write the tokenizer's files. `TokenizerConfig.inside(folder)` resolves the result."""


def existing_file(key: str, name: str | None) -> Path:
    """The file that the config key `key` names."""
    if name is None:
        raise UserError(f"{key} is not set, and this tokenizer_type needs it")
    if not Path(name).is_file():
        raise UserError(f"{key}: there is no file {name}")
    return Path(name)


@contextmanager
def loading(name: object, expected: str) -> Iterator[None]:
    """Blame the file for a failure to load it. The libraries raise plain `Exception`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load {name} as {expected} ({reason}). Check vocab_file and tokenizer_type"
        ) from None
