"""The text files of a job, and the handling of their errors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from megatron.errors import UserError
from megatron.preprocessing.blocks import BlockReader
from megatron.preprocessing.formats import UNSUPPORTED, Format, NamedKind, format_of
from megatron.preprocessing.records import InputBlock, as_text, is_document, joining_lists, parse
from megatron.preprocessing.remote import ReadAhead, Source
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


def read_files(
    reader: BlockReader,
    paths: Sequence[Source],
    format_of: Callable[[Source], Format | None] = lambda path: format_of(path.name),
    first_file: int = 0,
) -> Iterator[PlacedBlock]:
    """Yield each block of the files with the position after it."""
    with closing(ReadAhead(paths)) as ahead:
        for number, path in enumerate(paths[first_file:], first_file):
            digest = xxhash.xxh3_64()
            try:
                with ahead.open(number) as file:
                    for count, block in enumerate(reader.read(str(path), format_of(path), file), 1):
                        digest.update(block.data)
                        bytes_read = file.tell() if file.seekable() else 0
                        yield ReadPosition(number, count, digest.intdigest(), bytes_read), block
            except OSError as error:
                raise UserError(f"cannot read {path}: {error.strerror}") from None


@dataclass(frozen=True)
class TextCorpus:
    paths: Sequence[Source]
    keys: Sequence[str] = ("text",)
    max_line_mib: int = MAX_LINE_MIB
    skip: Callable[[str], object] | None = None
    """A function that gets each error. Without it, the first error stops the job."""
    optional_keys: Sequence[str] = ()
    """More columns to read from the tables that have them."""
    ignored: Sequence[Skip] = ()
    """The files among the inputs that are not in `paths`."""
    joins_lists: bool = False
    formats: Mapping[Source, Format | None] = field(default_factory=dict)
    """The format of each path, where its name does not decide that. None is an unsupported one."""
    stated: NamedKind | None = None
    """The value of `--format`."""

    def __post_init__(self) -> None:
        for path in () if self.skip else self.paths:
            if not self.format_of(path):
                raise UserError(f"{path} {UNSUPPORTED}")

    def format_of(self, path: Source) -> Format | None:
        try:
            return self.formats[path]
        except KeyError:
            return format_of(path.name, self.stated)

    def blocks(self, first_file: int = 0) -> Iterator[PlacedBlock]:
        """Yield each block with the position after it."""
        reader = BlockReader(self.keys, self.max_line_mib, self.optional_keys, self.stated)
        for place, block in read_files(reader, self.paths, self.format_of, first_file):
            yield place, block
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
                        skips.append(Skip(EMPTY_TEXT, block.place(number)))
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
                "Check --input, --jsonl-keys and --format"
            )
