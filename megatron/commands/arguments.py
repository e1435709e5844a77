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
from megatron.preprocessing.files import Listing, unnamed_texts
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
    add("--jsonl-keys", nargs="+", default=[key], help=f"the fields to read (default: {key})")
    add("--join-lists", action="store_true", help="read a list of strings as one document")
    add("--skip-bad", action="store_true", help="skip and count bad lines and files")
    add(
        "--max-line-mib",
        type=positive_int,
        default=MAX_LINE_MIB,
        help="the largest document; tokenizing can take 200 times its size in memory "
        "(default: %(default)s)",
    )


def corpus_parser(description: str | None, key: str = "text") -> argparse.ArgumentParser:
    """A parser with the flags that say what to read."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        help="files, folders or globs, separated by commas or spaces: JSON Lines or plain "
        "text, which may be compressed; Parquet; Arrow; .zip; .tar",
    )
    add_reading_flags(parser, key)
    add_overwrite_flag(parser)
    return parser


def corpus_of(arguments: argparse.Namespace, listing: Listing) -> TextCorpus:
    if arguments.max_line_mib > LARGEST_LINE_MIB:
        raise UserError(f"--max-line-mib can be at most {LARGEST_LINE_MIB}")
    paths, ignored = listing.each_once()
    return TextCorpus(
        paths,
        list(dict.fromkeys(arguments.jsonl_keys)),
        arguments.max_line_mib,
        SkippedErrors() if arguments.skip_bad else None,
        ignored=ignored,
        joins_lists=arguments.join_lists,
        unnamed_texts=unnamed_texts(paths),
    )


def add_tokenizer_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add("--tokenizer-type", required=required, choices=get_args(TokenizerType))
    add("--vocab-file", help="the tokenizer's file, folder or name; --vocab for short")
    add("--merge-file", help="the merges of a GPT2BPETokenizer")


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
    parser.add_argument("--workers", type=positive_int, default=cores, help="default: all cores")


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
