"""The flags and the error handling that the data commands share."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from megatron.config.data import TokenizerConfig, TokenizerType
from megatron.errors import UserError, exit_on_user_error
from megatron.preprocessing.blocks import BlockReader
from megatron.preprocessing.files import Listing, list_inputs
from megatron.preprocessing.formats import NamedKind
from megatron.preprocessing.preprocess import SkippedErrors
from megatron.preprocessing.reading import MAX_LINE_MIB, TextCorpus
from megatron.storage.outputs import add_overwrite_flag

LARGEST_LINE_MIB = 1024  # an index holds a document's length in 31 bits


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_reading_flags(parser: argparse.ArgumentParser, key: str = "text") -> None:
    add = parser.add_argument
    add(
        "--jsonl-keys",
        nargs="+",
        default=[key],
        metavar="KEY",
        help=f"the JSON fields or table columns that hold the documents (default: {key})",
    )
    add(
        "--join-lists",
        action="store_true",
        help="read a field that is a list of strings as one document, with blank lines between "
        "the strings",
    )
    add(
        "--skip-bad",
        action="store_true",
        help="skip bad records and files instead of stopping. The first 20 errors are shown, and "
        "all are counted. A corrupt file keeps the documents from before the corruption",
    )
    add(
        "--max-line-mib",
        type=positive_int,
        default=MAX_LINE_MIB,
        metavar="MIB",
        help=f"the size of the largest document, up to {LARGEST_LINE_MIB}. Tokenizing a document "
        "can take 200 times its size in memory (default: %(default)s)",
    )


def corpus_parser(description: str | None, key: str = "text") -> argparse.ArgumentParser:
    """A parser with the flags that say what to read."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        help="files, folders, globs or URLs (hf://, s3://, gs://), separated by commas or spaces. "
        "They may hold JSON Lines, JSON arrays, CSV, TSV, Parquet, Arrow, plain text, source code, "
        "zip and tar archives, or a data set written by save_to_disk",
    )
    parser.add_argument(
        "--format",
        choices=get_args(NamedKind),
        help="read every input file in this format, whatever its name. Archives are still opened, "
        "and an ending such as .gz still names the compression. raw-tsv is TSV without quoting "
        "(default: each file's ending decides)",
    )
    add_reading_flags(parser, key)
    add_overwrite_flag(parser)
    return parser


def listing_of(arguments: argparse.Namespace) -> Listing:
    """List the files of `--input`, and print any warning about them."""
    if arguments.max_line_mib > LARGEST_LINE_MIB:
        raise UserError(f"--max-line-mib can be at most {LARGEST_LINE_MIB}")
    reader = BlockReader(arguments.jsonl_keys, arguments.max_line_mib, stated=arguments.format)
    listing = list_inputs(arguments.input, reader)
    for warning in listing.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return listing


def corpus_of(arguments: argparse.Namespace, listing: Listing) -> TextCorpus:
    listing = listing.each_once()
    return TextCorpus(
        listing.paths,
        list(dict.fromkeys(arguments.jsonl_keys)),
        arguments.max_line_mib,
        SkippedErrors() if arguments.skip_bad else None,
        ignored=listing.ignored,
        joins_lists=arguments.join_lists,
        formats=listing.formats,
        stated=arguments.format,
    )


def add_tokenizer_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add(
        "--tokenizer-type",
        required=required,
        choices=get_args(TokenizerType),
        help="the kind of tokenizer. HFTokenizer reads any Hugging Face tokenizer",
    )
    add(
        "--vocab-file",
        help="the tokenizer: a file, a Hugging Face model's folder or Hub name, or the name of a "
        "tiktoken encoding",
    )
    add("--merge-file", help="the merges.txt of a GPT2BPETokenizer")


def tokenizer_of(arguments: argparse.Namespace) -> TokenizerConfig:
    if arguments.tokenizer_type is None:
        raise UserError("--vocab-file needs --tokenizer-type")
    try:
        return TokenizerConfig(
            tokenizer_type=arguments.tokenizer_type,
            vocab_file=arguments.vocab_file,
            merge_file=arguments.merge_file,
        )
    except ValueError:
        raise UserError("--vocab-file and --merge-file must be local files or names") from None


def add_workers_flag(parser: argparse.ArgumentParser) -> None:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parser.add_argument(
        "--workers",
        type=positive_int,
        default=cores,
        metavar="N",
        help="the number of tokenizing processes. It does not change the output "
        "(default: all cores)",
    )


@contextmanager
def writing_output(name: object) -> Iterator[None]:
    """Wrap a script's body: a failure is one message, and a signal lets it clean up first."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    with exit_on_user_error():
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot write {name}: {error}") from None
