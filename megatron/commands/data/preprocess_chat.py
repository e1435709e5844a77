"""Tokenize conversations with a chat template, and write labels that score only the answers."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron.commands.arguments import writing_output
from megatron.commands.data.preprocess import job_parser, tokenize
from megatron.errors import UserError
from megatron.preprocessing.labelling import ChatAnswers
from megatron.tokenizer.huggingface import TOKENIZER_FILE

_FOR_PREFERENCES = ("--for-rm", "--reward-key", "--binary-reward")


def main(argv: Sequence[str] | None = None) -> None:
    parser = job_parser(__doc__, key="conversation")
    add = parser.add_argument
    add(
        "--tokenizer-path",
        required=True,
        type=_folder,
        dest="vocab_file",
        metavar="FOLDER_OR_NAME",
        help="a Hugging Face tokenizer that has a chat template",
    )
    parser.set_defaults(tokenizer_type="HFTokenizer", merge_file=None)
    add("--generation-role", default="assistant", help="whose turns are scored (%(default)s)")
    add("--only-last", action="store_true", help="score only that role's last turn")
    add("--no-mask", action="store_true", help="score every token")
    for flag in _FOR_PREFERENCES:
        add(flag, nargs="?", const=flag, dest="for_preferences", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        if arguments.for_preferences:
            raise UserError(
                f"{', '.join(_FOR_PREFERENCES)} are for preference training, which is not "
                "supported. Leave them out"
            )
        answers = ChatAnswers(arguments.generation_role, arguments.only_last, arguments.no_mask)
        tokenize(arguments, answers)


def _folder(name: str) -> str:
    """The folder of a tokenizer.json, whose EOS would otherwise be GPT-NeoX's end-of-document."""
    return str(Path(name).parent) if Path(name).name == TOKENIZER_FILE else name
