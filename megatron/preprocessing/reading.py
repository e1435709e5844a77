"""The text files of a job, and the handling of their errors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from megatron.errors import UserError
from megatron.preprocessing.blocks import BlockReader, InputBlock
from megatron.preprocessing.files import UNSUPPORTED, format_of
from megatron.preprocessing.records import as_text, is_document, joining_lists, parse, place_of
from megatron.preprocessing.skips import EMPTY_TEXT, Skip

MAX_LINE_MIB = 64


class ReadPosition(NamedTuple):
    """A point in a corpus: after so many blocks of a file."""

    file: int = 0
    blocks: int = 0
    digest: int = 0
    """A hash of those blocks."""
    bytes_read: int = 0


PlacedBlock = tuple[ReadPosition, InputBlock]


@dataclass(frozen=True)
class TextCorpus:
    paths: Sequence[Path]
    keys: Sequence[str] = ("text",)
    max_line_mib: int = MAX_LINE_MIB
    skip: Callable[[str], object] | None = None
    """A function that gets each error. Without it, the first error stops the job."""
    optional_keys: Sequence[str] = ()
    """More columns to read from the tables that have them."""
    ignored: Sequence[Skip] = ()
    """The files among the inputs that are not in `paths`."""
    joins_lists: bool = False
    unnamed_texts: frozenset[Path] = frozenset()
    """The `paths` that are plain text although their names do not say so."""

    def __post_init__(self) -> None:
        for path in self.paths:
            if not (self.skip or format_of(path.name) or path in self.unnamed_texts):
                raise UserError(f"{path} {UNSUPPORTED}")

    def blocks(self, first_file: int = 0) -> Iterator[PlacedBlock]:
        """Yield each block with the position after it."""
        reader = BlockReader(self.keys, self.max_line_mib, self.optional_keys)
        for file, path in enumerate(self.paths[first_file:], first_file):
            digest, is_text = xxhash.xxh3_64(), path in self.unnamed_texts
            for count, (block, bytes_read) in enumerate(reader.read(path, is_text), 1):
                digest.update(block.data)
                yield ReadPosition(file, count, digest.intdigest(), bytes_read), block
                if block.kind == "error" and not self.skip:
                    return

    def texts(self, count: Callable[[Sequence[Skip]], object] = len) -> Iterator[str]:
        """The documents of all keys, in one process. `count` is given what is skipped."""
        documents, read = 0, joining_lists(as_text) if self.joins_lists else as_text
        for _, block in self.blocks():
            records, numbers, skips = parse(block, self.keys, self.max_line_mib, read)
            self.report(skips)
            for number, record in zip(numbers, records, strict=True):
                for text in record:
                    if is_document(text):
                        documents += 1
                        yield text
                    else:
                        skips.append(Skip(EMPTY_TEXT, place_of(block, number)))
            count(skips)
        self.require_documents(self.keys[0], documents)

    def report(self, skips: Sequence[Skip]) -> None:
        for message in filter(None, (skip.message for skip in skips)):
            if not self.skip:
                raise UserError(f"{message}, or pass --skip-bad")
            self.skip(message)

    def require_documents(self, key: str, documents: int) -> None:
        if not documents:
            others = f", nor do the other {len(self.paths) - 1:,} files" if self.paths[1:] else ""
            raise UserError(
                f'{self.paths[0]} holds no documents{others}: there is no text under "{key}". '
                "Check --input and --jsonl-keys"
            )
