"""Show what token files hold: counts, a histogram of lengths, and documents."""

import argparse
import signal
from collections.abc import Sequence

from megatron.commands.arguments import add_tokenizer_flags, tokenizer_of
from megatron.data.files.labels import holds_labels
from megatron.data.files.token_file import TokenFile
from megatron.data.files.token_record import check_token_file, read_record
from megatron.errors import exit_on_user_error
from megatron.preprocessing import inspection
from megatron.preprocessing.merge import find_prefixes
from megatron.tokenizer import build_tokenizer


def inspect(file: TokenFile, arguments: argparse.Namespace) -> None:
    record = read_record(file)
    print(*inspection.summary(file, record), sep="\n")
    config = record.tokenizer if record else None
    if arguments.tokenizer_type or arguments.vocab_file:
        config = tokenizer_of(arguments)
    tokenizer = build_tokenizer(config) if config and arguments.show else None
    if tokenizer:
        check_token_file(
            file, tokenizer, tokenizer.vocab_size, as_labels=holds_labels(file, record)
        )
    for number in arguments.show:
        print(inspection.document(file, number, tokenizer))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", nargs="+", help="prefixes, folders or globs")
    parser.add_argument(
        "--show",
        type=int,
        nargs="+",
        default=[],
        metavar="N",
        help="decode these documents, by default with the tokenizer in the file's record",
    )
    add_tokenizer_flags(parser, required=False)
    arguments = parser.parse_args(argv)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    with exit_on_user_error():
        for prefix in find_prefixes(arguments.input):
            inspect(TokenFile(prefix), arguments)
