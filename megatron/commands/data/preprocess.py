"""Tokenize text into the .bin/.idx pairs that training reads. Run it again to carry on."""

from collections.abc import Sequence

from megatron.commands.arguments import add_tokenizer_flags, tokenizer_of, writing_output
from megatron.commands.data.tokenizing import job_parser, tokenize


def main(argv: Sequence[str] | None = None) -> None:
    parser = job_parser(__doc__)
    add_tokenizer_flags(parser, required=True)
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        tokenize(arguments, tokenizer_of(arguments))
