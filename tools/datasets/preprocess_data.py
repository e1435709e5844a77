"""Tokenize JSON Lines into the .bin/.idx pairs that training reads."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import get_args

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.config.data import TokenizerConfig, TokenizerType
from megatron.data.command_line import corpus_parser, positive_int, writing_output
from megatron.data.json_lines import input_files
from megatron.data.preprocess import Encoder, preprocess
from megatron.errors import import_optional
from megatron.tokenizer import build_tokenizer


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def parse_arguments() -> argparse.Namespace:
    parser = corpus_parser(__doc__)
    add = parser.add_argument
    add("--output-prefix", required=True, help="writes PREFIX_<key>_document.bin and .idx")
    add("--tokenizer-type", required=True, choices=get_args(TokenizerType))
    add("--vocab-file", help="the tokenizer's file, folder or name; --vocab for short")
    add("--merge-file", help="the merges of a GPT2BPETokenizer")
    add("--append-eod", action="store_true", help="end each document with the EOD token")
    add("--ftfy", action="store_true", help="mend garbled text with ftfy first")
    add("--dataset-impl", choices=["mmap"], default="mmap", help="lazy and cached are not written")
    add("--workers", type=positive_int, default=usable_cores(), help="default: one for each core")
    add("--num-docs", type=positive_int, help="the total that the progress bar shows")
    add("--log-interval", type=positive_int, default=100, help="documents between its updates")
    return parser.parse_args()


def build_encoder(arguments: argparse.Namespace) -> Encoder:
    config = TokenizerConfig(
        tokenizer_type=arguments.tokenizer_type,
        vocab_file=arguments.vocab_file,
        merge_file=arguments.merge_file,
    )
    tokenizer = build_tokenizer(config)
    return Encoder(
        tokenizer,
        keys=list(dict.fromkeys(arguments.jsonl_keys)),
        suffix=[tokenizer.eod] if arguments.append_eod else [],
        clean=import_optional("ftfy", "--ftfy", "ftfy").fix_text if arguments.ftfy else None,
    )


def main() -> None:
    arguments = parse_arguments()
    started = time.monotonic()
    with (
        writing_output(arguments.output_prefix),
        tqdm(
            total=arguments.num_docs,
            miniters=arguments.log_interval,
            unit=" documents",
            leave=False,
            disable=None,
        ) as progress,
    ):
        outputs = preprocess(
            input_files(arguments.input),
            arguments.output_prefix,
            build_encoder(arguments),
            workers=arguments.workers,
            max_line_mib=arguments.max_line_mib,
            on_progress=progress.update,
        )
    for output in outputs:
        print(
            f"wrote {output.prefix}.bin and .idx: {output.documents:,} documents, "
            f"{output.tokens:,} tokens, {output.skipped:,} empty texts skipped, "
            f"in {time.monotonic() - started:.1f} s"
        )


if __name__ == "__main__":
    main()
