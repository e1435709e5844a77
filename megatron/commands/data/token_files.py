"""The commands that inspect, verify and merge token files."""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np

from megatron.commands.arguments import add_tokenizer_flags, tokenizer_of, writing_output
from megatron.config.data import TokenizerConfig
from megatron.data.files.checksums import id_range
from megatron.data.files.content import chunks
from megatron.data.files.labels import holds_labels, scored_runs
from megatron.data.files.token_file import TokenFile
from megatron.data.files.token_record import TokenRecord, check_ids, check_token_file, read_record
from megatron.errors import UserError, exit_on_closed_pipe, exit_on_user_error
from megatron.preprocessing.merge import choose_inputs, find_prefixes, merge
from megatron.storage.outputs import add_overwrite_flag
from megatron.tokenizer import Tokenizer, build_tokenizer

BAR_WIDTH = 40
_INPUT_HELP = "token files, as prefixes, .ds files, folders or globs, on a disk or at a URL"
_POWERS_OF_TWO = 1 << np.arange(31)


def summary(file: TokenFile, record: TokenRecord | None) -> Iterator[str]:
    yield f"{file.prefix}: {len(file):,} documents, {len(file.tokens):,} {file.tokens.dtype} tokens"
    if record:
        ending = "no end-of-document id" if record.eod is None else f"end-of-document {record.eod}"
        yield f"made with {record.maker}, {ending}"
    elif name := file.format.tokenizer_name(file.prefix):
        yield f"made with {name}, according to its metadata"
    else:
        yield "no record of its tokenizer"
    if file.index.sequences > len(file):
        yield f"the documents are stored as {file.index.sequences:,} sequences"
    if file.mask is not None:
        yield f"its loss mask is {file.mask.data_path}"
    if holds_labels(file, record):
        scored = sum(int(np.count_nonzero(labels >= 0)) for labels in chunks(file.tokens))
        yield f"labels, of which {scored:,} are scored"
    if len(file):
        mean = len(file.tokens) / len(file)
        yield f"lengths: {file.lengths.min():,} to {file.lengths.max():,}, mean {mean:,.1f}"
        yield from _histogram(file)


def _histogram(file: TokenFile) -> Iterator[str]:
    """A histogram of document lengths, in which row n has the lengths of n bits."""
    documents, tokens = np.zeros(32, np.int64), np.zeros(32)
    for lengths in chunks(file.lengths):
        rows = np.searchsorted(_POWERS_OF_TWO, lengths, side="right")
        documents += np.bincount(rows, minlength=32)
        tokens += np.bincount(rows, lengths, minlength=32)
    yield f"{'length':>25} {'documents':>13} {'tokens':>7}"
    used = documents.nonzero()[0].tolist()
    for row in range(used[0], used[-1] + 1):
        span = f"{(1 << row) // 2:,} to {(1 << row) - 1:,}"
        bar = "#" * int(np.ceil(BAR_WIDTH * documents[row] / documents.max()))
        share = tokens[row] / max(len(file.tokens), 1)
        yield f"{span:>25} {documents[row]:>13,} {share:>7.1%} {bar}".rstrip()


def document(file: TokenFile, number: int, tokenizer: Tokenizer | None) -> str:
    """A document's text (of labels, the scored parts), or without a tokenizer its ids."""
    if not -len(file) <= number < len(file):
        raise UserError(f"--show {number}: {file.prefix} has documents 0 to {len(file) - 1}")
    tokens = file[number % len(file)]
    ids = tokens.astype(np.int64).tolist()
    text = " ".join(map(str, ids))
    if tokenizer:
        runs = list(scored_runs(ids)) if holds_labels(file, read_record(file)) else [ids]
        for run in runs:
            check_ids(file, min(run, default=0), max(run, default=0), tokenizer.vocab_size)
        text = "\n[...]\n".join(map(tokenizer.detokenize, runs))
    return f"--- document {number % len(file):,}, {len(ids):,} tokens\n{text}"


def inspect(file: TokenFile, arguments: argparse.Namespace) -> None:
    record, tokenizer = read_record(file), None
    print(*summary(file, record), sep="\n")
    config = _named_tokenizer(arguments) or (record.tokenizer if record else None)
    if config and arguments.show:
        tokenizer, as_labels = build_tokenizer(config), holds_labels(file, record)
        check_token_file(file, tokenizer, tokenizer.vocab_size, as_labels=as_labels)
    for number in arguments.show:
        print(document(file, number, tokenizer))


def _named_tokenizer(arguments: argparse.Namespace) -> TokenizerConfig | None:
    return tokenizer_of(arguments) if arguments.tokenizer_type or arguments.vocab_file else None


def inspect_data(argv: Sequence[str] | None = None) -> None:
    """Show what token files hold: counts, a histogram of lengths, and documents."""
    parser = argparse.ArgumentParser(description=inspect_data.__doc__)
    parser.add_argument("input", nargs="+", help=_INPUT_HELP)
    parser.add_argument(
        "--show",
        type=int,
        nargs="+",
        default=[],
        metavar="N",
        help="print the documents with these numbers, where -1 is the last. They are decoded with "
        "the tokenizer that made the file, unless the tokenizer flags name another",
    )
    add_tokenizer_flags(parser, required=False)
    arguments = parser.parse_args(argv)
    with exit_on_user_error(), exit_on_closed_pipe():
        for prefix in find_prefixes(arguments.input):
            inspect(TokenFile(prefix), arguments)


def verify(prefix: str, tokenizer: Tokenizer | None) -> str:
    file = TokenFile(prefix)
    record = read_record(file)
    smallest, largest = id_range(file, record)
    if tokenizer:
        as_labels = holds_labels(file, record)
        check_ids(file, smallest, largest, tokenizer.vocab_size, as_labels)
        check_token_file(file, tokenizer, tokenizer.vocab_size, as_labels=as_labels)
    return (
        f"{len(file):,} documents, {len(file.tokens):,} tokens, ids {smallest} to {largest}, "
        + ("the checksum matches" if record else "no record, so no checksum")
    )


def verify_data(argv: Sequence[str] | None = None) -> None:
    """Read token files whole: check the index, the checksum and, given a tokenizer, the ids."""
    parser = argparse.ArgumentParser(description=verify_data.__doc__)
    parser.add_argument("input", nargs="+", help=_INPUT_HELP)
    add_tokenizer_flags(parser, required=False)
    arguments = parser.parse_args(argv)
    with exit_on_user_error():
        config = _named_tokenizer(arguments)
        tokenizer = build_tokenizer(config) if config else None
        errors = []
        for prefix in find_prefixes(arguments.input):
            try:
                print(f"ok {prefix}: {verify(prefix, tokenizer)}", flush=True)
            except UserError as error:
                errors.append(str(error))
        if errors:
            raise UserError("\n".join(errors))


def merge_data(argv: Sequence[str] | None = None) -> None:
    """Join token files, such as the shards of preprocess_data.py, into one."""
    parser = argparse.ArgumentParser(description=merge_data.__doc__)
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        help="the .bin/.idx pairs to join, in order, as prefixes, folders or globs. Each is "
        "verified. A missing shard, mixed tokenizers and mixed --append-eod are refused",
    )
    parser.add_argument(
        "--output-prefix",
        required=True,
        help="where to write: the result is PREFIX.bin and PREFIX.idx",
    )
    add_overwrite_flag(parser)
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        reasons = choose_inputs(arguments.input, arguments.output_prefix)
        prefixes = [prefix for prefix, reason in reasons.items() if not reason]
        counts, record = merge(prefixes, arguments.output_prefix, arguments.overwrite)
    for prefix, reason in reasons.items():
        if reason:
            print(f"skipped {prefix}: {reason}")
    print(
        f"wrote {arguments.output_prefix}.bin and .idx from {len(prefixes):,} files: "
        f"{counts.documents:,} documents, {counts.tokens:,} tokens"
    )
    if record is None:
        print("it has no record of its tokenizer, since an input has none")
