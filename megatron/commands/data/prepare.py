"""Download enwik8 or a Hugging Face data set, and tokenize it to DIR/NAME/NAME_text_document."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from megatron.commands.arguments import (
    add_reading_flags,
    add_workers_flag,
    corpus_of,
    tokenizer_of,
    writing_output,
)
from megatron.config.data import TokenizerType
from megatron.errors import UserError
from megatron.preprocessing import download
from megatron.preprocessing.files import list_inputs
from megatron.preprocessing.preprocess import PreprocessingJob, run_job
from megatron.storage.outputs import add_overwrite_flag
from megatron.tokenizer import build_tokenizer


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("dataset", nargs="?", default="enwik8", help="enwik8, OWNER/NAME on the hub, or a folder")
    add("-d", "--data-dir", type=Path, default=os.environ.get("DATA_DIR") or "data")
    add(
        "-t",
        "--tokenizer",
        dest="tokenizer_type",
        default="GPT2BPETokenizer",
        choices=get_args(TokenizerType),
    )
    add("-v", "--vocab-file", help="the tokenizer's file, folder or name")
    add("-m", "--merge-file", help="the merges of a GPT2BPETokenizer")
    add("-f", "--force-redownload", action="store_true")
    add("--url", default=download.ENWIK8_URL, help="where enwik8.zip is")
    add("--subset", help="the configuration of a Hugging Face data set")
    add("--split", default="train", help="its split (default: %(default)s)")
    add_reading_flags(parser)
    add_workers_flag(parser)
    add_overwrite_flag(parser)
    return parser


def _output_name(arguments: argparse.Namespace) -> str:
    name = arguments.dataset
    if name == "enwik8":
        if arguments.subset or arguments.split != "train":
            raise UserError("enwik8 has no --subset or --split; divide it with the key split")
        return name
    if "/" not in name and not Path(name).is_dir():
        raise UserError(
            f"{name} is not enwik8, a folder or a hub name. GPT-NeoX's other downloads are not "
            "offered: name the data set on the Hugging Face hub, as OWNER/NAME"
        )
    parts = [Path(name).resolve().name, arguments.subset]
    parts += [arguments.split] if arguments.split != "train" else []
    return re.sub(r"[^\w.-]", "_", "_".join(filter(None, parts)))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    data, force = arguments.data_dir, arguments.force_redownload
    with writing_output(data):
        name = _output_name(arguments)
        folder = data / name
        if folder.resolve().is_relative_to(Path(arguments.dataset).resolve()) and name != "enwik8":
            raise UserError(f"{folder} would be inside the data set. Name another --data-dir")
        if arguments.tokenizer_type == "GPT2BPETokenizer":
            arguments.vocab_file = arguments.vocab_file or download.gpt2_file("vocab.json", data)
            arguments.merge_file = arguments.merge_file or download.gpt2_file("merges.txt", data)
        tokenizer = tokenizer_of(arguments)
        _ = build_tokenizer(tokenizer).eod  # fails before the download, if at all
        if arguments.dataset == "enwik8":
            paths = [download.enwik8(folder, arguments.url, force, arguments.overwrite)]
        else:
            paths = download.hugging_face(
                arguments.dataset, arguments.subset, arguments.split, folder, force
            )
        corpus = corpus_of(arguments, list_inputs(map(str, paths)))
        options = {"append_eod": True, "ftfy": False, "workers": arguments.workers}
        run_job(
            PreprocessingJob(
                corpus, str(folder / name), tokenizer, **options, overwrite=arguments.overwrite
            )
        )
