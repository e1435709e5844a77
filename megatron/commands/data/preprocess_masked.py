"""Tokenize text, and write labels that score only what follows a marker."""

import argparse
from collections.abc import Sequence

from megatron.commands.arguments import add_tokenizer_flags, writing_output
from megatron.commands.data.preprocess import job_parser, tokenize
from megatron.preprocessing.labelling import AfterMarker


def _marker(text: str) -> AfterMarker:
    ids = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) < 2**31 for part in ids):
        raise argparse.ArgumentTypeError(f"expected token ids such as 4118,19639, not {text!r}")
    return AfterMarker(tuple(map(int, ids)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = job_parser(__doc__)
    add_tokenizer_flags(parser, required=True)
    parser.add_argument(
        "--mask-before-token",
        type=_marker,
        metavar="ID,ID,...",
        help="also write PREFIX_label_document, with no loss up to the end of these ids",
    )
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        tokenize(arguments, arguments.mask_before_token)
