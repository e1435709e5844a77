"""Train a byte-level BPE tokenizer, for tokenizer_type HFTokenizer."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron.commands.arguments import (
    corpus_of,
    corpus_parser,
    listing_of,
    positive_int,
    writing_output,
)
from megatron.preprocessing.preprocess import add_skips, print_remarks
from megatron.preprocessing.reading import TextCorpus
from megatron.preprocessing.remote import content_identity, on_disk
from megatron.preprocessing.skips import Skip
from megatron.storage.outputs import OutputFile, digest
from megatron.tokenizer.bpe_training import train_byte_level_bpe

_COMMAND = "train-tokenizer"


def main(argv: Sequence[str] | None = None) -> None:
    parser = corpus_parser(__doc__)
    add = parser.add_argument
    add(
        "--vocab-size",
        type=positive_int,
        required=True,
        metavar="N",
        help="the number of tokens, special ones included. A small corpus may give fewer",
    )
    add("--output", type=Path, required=True, help="the tokenizer.json to write")
    add(
        "--special-tokens",
        nargs="+",
        action="extend",
        default=[],
        metavar="TOKEN",
        help="special tokens, which get the ids from 1 in this order. <|endoftext|> always has 0",
    )
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output):
        listing = listing_of(arguments)
        corpus = corpus_of(
            arguments, listing.apart_from(arguments.output, _COMMAND, arguments.input)
        )
        output = _output_file(arguments, corpus)
        output.check()
        remarks = add_skips({}, corpus.ignored)

        def count(skips: Sequence[Skip]) -> None:
            nonlocal remarks
            remarks = add_skips(remarks, skips)

        texts = corpus.texts(count)
        tokenizer = train_byte_level_bpe(texts, arguments.vocab_size, arguments.special_tokens)
        output.write([tokenizer.to_str(pretty=True)])
    print(f"wrote {arguments.output}: {tokenizer.get_vocab_size():,} tokens")
    print_remarks(remarks)


def _output_file(arguments: argparse.Namespace, corpus: TextCorpus) -> OutputFile:
    work = None
    if all(path.is_file() for path in corpus.paths):  # a pipe can be read only once
        texts = sorted(map(content_identity, corpus.paths))
        settings = corpus.keys, corpus.max_line_mib, arguments.vocab_size, arguments.special_tokens
        work = digest(_COMMAND, texts, settings, corpus.joins_lists, *filter(None, [corpus.stated]))
    return OutputFile(
        arguments.output,
        "--output",
        arguments.overwrite,
        on_disk(corpus.paths),
        _COMMAND,
        work,
        opening=rb'\{\s*"version"',
    )
