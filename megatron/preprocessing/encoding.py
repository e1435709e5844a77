"""Tokenizing blocks, which is the work of each worker process."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from megatron.data.files.labels import IGNORED_LABEL, LABEL_DTYPE
from megatron.data.files.token_file import token_dtype
from megatron.errors import UserError, import_optional
from megatron.preprocessing.labelling import Example, Labelling, Remark, add_remarks
from megatron.preprocessing.reading import PlacedBlock, ReadPosition
from megatron.preprocessing.records import (
    Reader,
    as_text,
    is_document,
    joining_lists,
    parse,
)
from megatron.preprocessing.skips import Skip
from megatron.tokenizer import Tokenizer


class EncodingOptions(NamedTuple):
    """The options that decide a block's tokens, apart from the tokenizer."""

    keys: Sequence[str]
    eod: int | None
    ftfy: bool
    labelling: Labelling | None
    joins_lists: bool


class Documents(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    empty: int


class Encoded(NamedTuple):
    first_file: int
    place: ReadPosition
    """The position after the last block."""
    by_output: list[Documents]
    """Each key's tokens, and after them its labels if there are any."""
    skips: list[Skip]
    remarks: dict[str, Remark]


class BlockEncoder:
    """A function that parses and tokenizes blocks."""

    def __init__(self, tokenizer: Tokenizer, options: EncodingOptions, max_line_mib: int) -> None:
        self._keys, self._max_line_mib = options.keys, max_line_mib
        self._is_labelled = options.labelling is not None
        self._dtype = token_dtype(tokenizer.vocab_size)
        self._suffix = np.array([] if options.eod is None else [options.eod], np.uint32)
        self._clean: Callable[[str], str] = str
        if options.ftfy:
            self._clean = import_optional("ftfy", "--ftfy", "ftfy").fix_text
        self._read: Reader = as_text
        if options.labelling:
            self._read = options.labelling.labeller(tokenizer, self._suffix, self._clean)
        else:
            self._encoder = tokenizer.array_encoder()
        if options.joins_lists:
            self._read = joining_lists(self._read)

    def __call__(self, blocks: Sequence[PlacedBlock]) -> list[Encoded]:
        encoded = []
        # Small text files in a row are encoded, and then written, as one block.
        for is_text, run in groupby(blocks, lambda placed: placed[1].kind == "text"):
            for group in [list(run)] if is_text else ([placed] for placed in run):
                try:
                    encoded.append(self._encode_group(group))
                except Exception as error:  # which is what the libraries raise
                    block = group[0][1]
                    where = "this file" if is_text else f"line {block.first}"
                    raise UserError(
                        f"{block.source}: the tokenizer fails on a text at or after {where} "
                        f"({error!r}). Check --vocab-file"
                    ) from None
        return encoded

    def _encode_group(self, group: Sequence[PlacedBlock]) -> Encoded:
        records, skips = [], []
        remarks: dict[str, Remark] = {}
        for _, block in group:
            parsed = parse(block, self._keys, self._max_line_mib, self._read)
            records += parsed.records
            skips += parsed.skips
            if block.cause and parsed.records and block.data.strip():
                place = block.source.encode(errors="backslashreplace").decode()
                remarks = add_remarks(remarks, {block.cause: Remark(1, place)})
            if self._is_labelled:
                for number, record in zip(parsed.numbers, parsed.records, strict=True):
                    for remark in filter(None, (example.remark for example in record)):
                        remarks = add_remarks(remarks, {remark: Remark(1, block.place(number))})
        columns = [[record[key] for record in records] for key in range(len(self._keys))]
        if self._is_labelled:
            outputs = [each for examples in columns for each in self._tokens_and_labels(examples)]
        else:
            outputs = [self._documents(texts) for texts in columns]
        return Encoded(group[0][0].file, group[-1][0], outputs, skips, remarks)

    def _documents(self, texts: Sequence[str]) -> Documents:
        encoded = self._encoder.batch(list(map(self._clean, filter(is_document, texts))))
        documents = [ids for ids in encoded if len(ids)]
        lengths = np.fromiter(map(len, documents), np.int64, len(documents)) + len(self._suffix)
        parts = [self._suffix[:0], *(part for ids in documents for part in (ids, self._suffix))]
        tokens = np.concatenate(parts, dtype=self._dtype, casting="unsafe")
        return Documents(tokens, lengths, len(texts) - len(documents))

    def _tokens_and_labels(self, examples: Sequence[Example]) -> Iterator[Documents]:
        kept = [example for example in examples if len(example.tokens)]
        empty = sum(not (len(example.tokens) or example.remark) for example in examples)
        lengths = np.array([len(example.tokens) for example in kept], np.int64)
        tokens = np.concatenate([example.tokens for example in (Example(), *kept)])
        is_scored = np.concatenate([example.is_scored for example in (Example(), *kept)])
        yield Documents(tokens.astype(self._dtype), lengths, empty)
        labels = np.where(is_scored, tokens, IGNORED_LABEL)
        yield Documents(labels.astype(LABEL_DTYPE), lengths, empty)
