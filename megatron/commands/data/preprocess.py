"""The commands that tokenize text: plain, with labels after a marker, or as conversations."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megatron.commands.arguments import (
    add_tokenizer_flags,
    add_workers_flag,
    corpus_of,
    corpus_parser,
    listing_of,
    positive_int,
    tokenizer_of,
    writing_output,
)
from megatron.errors import UserError
from megatron.preprocessing.labelling import AfterMarker, ChatAnswers, Labelling
from megatron.preprocessing.preprocess import PreprocessingJob, run_job
from megatron.preprocessing.shards import CorpusShard, listing_digest
from megatron.tokenizer.huggingface import TOKENIZER_FILE

_FOR_PREFERENCES = ("--for-rm", "--reward-key", "--binary-reward")


def job_parser(description: str | None, key: str = "text") -> argparse.ArgumentParser:
    parser = corpus_parser(description, key)
    add = parser.add_argument
    add(
        "--output-prefix",
        required=True,
        metavar="PREFIX",
        help="the start of the output's names. Each key gets PREFIX_<key>_document.bin, .idx and "
        ".meta.json",
    )
    add("--append-eod", action="store_true", help="add the end-of-document token to each document")
    add(
        "--ftfy",
        action="store_true",
        help="repair garbled characters with ftfy before tokenizing (needs the extra ftfy)",
    )
    add(
        "--dataset-impl",
        choices=["mmap"],
        default="mmap",
        help="accepted for GPT-NeoX's scripts. Its lazy and cached formats are not supported",
    )
    add_workers_flag(parser)
    add(
        "--shard",
        metavar="I/N",
        help="divide the input files into N parts, and tokenize only part I, counted from 0. "
        "`deepy merge-data` joins the parts",
    )
    add(
        "--num-docs",
        type=positive_int,
        metavar="N",
        help="the number of documents, for the progress bar, which otherwise counts input bytes",
    )
    add(
        "--log-interval",
        type=positive_int,
        default=100,
        metavar="N",
        help="the number of documents between updates of the progress bar (default: %(default)s)",
    )
    return parser


def tokenize(
    arguments: argparse.Namespace, labelling: Labelling | None = None, template: str | None = None
) -> None:
    tokenizer, prefix, cut_from = tokenizer_of(arguments), arguments.output_prefix, None
    corpus = corpus_of(arguments, listing_of(arguments))
    if labelling:
        corpus = replace(corpus, optional_keys=labelling.optional_keys)
    if arguments.shard is not None:
        shard, cut_from = CorpusShard.parse(arguments.shard), listing_digest(corpus.paths)
        corpus, prefix = replace(corpus, paths=shard.files(corpus.paths)), shard.name(prefix)
    options = arguments.append_eod, arguments.ftfy, arguments.workers
    job = PreprocessingJob(
        corpus, prefix, tokenizer, *options, cut_from, labelling, arguments.overwrite, template
    )
    run_job(job, arguments.num_docs, arguments.log_interval)


def main(argv: Sequence[str] | None = None) -> None:
    """Tokenize text into the .bin/.idx pairs that training reads. Run it again to resume."""
    parser = job_parser(main.__doc__)
    add_tokenizer_flags(parser, required=True)
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        tokenize(arguments)


def _marker(text: str) -> AfterMarker:
    ids = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) < 2**31 for part in ids):
        raise argparse.ArgumentTypeError(f"expected token ids such as 4118,19639, not {text!r}")
    return AfterMarker(tuple(map(int, ids)))


def main_masked(argv: Sequence[str] | None = None) -> None:
    """Tokenize text, and write labels that keep all up to a marker out of the loss."""
    parser = job_parser(main_masked.__doc__)
    add_tokenizer_flags(parser, required=True)
    parser.add_argument(
        "--mask-before-token",
        type=_marker,
        metavar="ID,ID,...",
        help="the token ids of a marker. Also write the labels PREFIX_label_document, in which "
        "only the tokens after a document's first marker count in the loss",
    )
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        tokenize(arguments, arguments.mask_before_token)


def main_chat(argv: Sequence[str] | None = None) -> None:
    """Tokenize conversations with a chat template, and write labels for a loss on the answers."""
    parser = job_parser(main_chat.__doc__, key="conversation")
    add = parser.add_argument
    add(
        "--tokenizer-path",
        required=True,
        type=_folder,
        dest="vocab_file",
        metavar="FOLDER_OR_NAME",
        help="the tokenizer: a Hugging Face folder or model name, or a tokenizer.json",
    )
    parser.set_defaults(tokenizer_type="HFTokenizer", merge_file=None)
    add(
        "--chat-template",
        metavar="FILE",
        help="a Jinja chat template, for a tokenizer that has none or in place of its own. A run "
        "on these token files, its checkpoints and its exports keep the template",
    )
    add(
        "--generation-role",
        default="assistant",
        metavar="ROLE",
        help="the role whose turns count in the loss (default: %(default)s)",
    )
    add("--only-last", action="store_true", help="count only the last answer in the loss")
    add("--no-mask", action="store_true", help="count every token in the loss, prompts included")
    for flag in _FOR_PREFERENCES:
        add(flag, nargs="?", const=flag, dest="for_preferences", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        if arguments.for_preferences:
            raise UserError(
                f"{', '.join(_FOR_PREFERENCES)} are not needed: task: reward and task: kto read "
                "the file of examples itself, from train_data_paths"
            )
        answers = ChatAnswers(arguments.generation_role, arguments.only_last, arguments.no_mask)
        tokenize(arguments, answers, _template(arguments.chat_template))


def _template(name: str | None) -> str | None:
    if name is None:
        return None
    try:
        text = Path(name).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"--chat-template: cannot read {name} as UTF-8 text: {error}") from None
    if not text.strip():
        raise UserError(f"--chat-template: {name} is empty")
    return text


def _folder(name: str) -> str:
    """The folder of a tokenizer.json, whose EOS would otherwise be GPT-NeoX's end-of-document."""
    return str(Path(name).parent) if Path(name).name == TOKENIZER_FILE else name
