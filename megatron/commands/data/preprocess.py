"""Tokenize text into the .bin/.idx pairs that training reads. Run it again to resume."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from megatron.commands.arguments import (
    add_tokenizer_flags,
    add_workers_flag,
    corpus_of,
    corpus_parser,
    positive_int,
    tokenizer_of,
    writing_output,
)
from megatron.config.data import TokenizerConfig
from megatron.preprocessing.files import list_inputs
from megatron.preprocessing.labelling import Labelling
from megatron.preprocessing.preprocess import PreprocessingJob, run_job
from megatron.preprocessing.shards import CorpusShard, listing_digest


def job_parser(description: str | None, key: str = "text") -> argparse.ArgumentParser:
    parser = corpus_parser(description, key)
    add = parser.add_argument
    add("--output-prefix", required=True, help="writes PREFIX_<key>_document.bin and .idx")
    add("--append-eod", action="store_true", help="end each document with the EOD token")
    add("--ftfy", action="store_true", help="fix garbled text with ftfy first")
    add("--dataset-impl", choices=["mmap"], default="mmap", help="lazy and cached are not written")
    add_workers_flag(parser)
    add("--shard", metavar="I/N", help="do part I, from 0, of N; deepy merge-data joins them")
    add("--num-docs", type=positive_int, help="the total that the progress bar shows")
    add("--log-interval", type=positive_int, default=100, help="documents between its updates")
    return parser


def tokenize(
    arguments: argparse.Namespace, tokenizer: TokenizerConfig, labelling: Labelling | None = None
) -> None:
    prefix, cut_from = arguments.output_prefix, None
    corpus = corpus_of(arguments, list_inputs(arguments.input))
    if labelling:
        corpus = replace(corpus, optional_keys=labelling.optional_keys)
    if arguments.shard is not None:
        shard, cut_from = CorpusShard.parse(arguments.shard), listing_digest(corpus.paths)
        corpus, prefix = replace(corpus, paths=shard.files(corpus.paths)), shard.name(prefix)
    options = arguments.append_eod, arguments.ftfy, arguments.workers
    job = PreprocessingJob(
        corpus, prefix, tokenizer, *options, cut_from, labelling, arguments.overwrite
    )
    run_job(job, arguments.num_docs, arguments.log_interval)


def main(argv: Sequence[str] | None = None) -> None:
    parser = job_parser(__doc__)
    add_tokenizer_flags(parser, required=True)
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        tokenize(arguments, tokenizer_of(arguments))
