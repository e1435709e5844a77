"""Read token files whole: check the index, the checksum and, given a tokenizer, the ids."""

import argparse
from collections.abc import Sequence

from megatron.commands.arguments import add_tokenizer_flags, tokenizer_of
from megatron.data.files.checksums import id_range
from megatron.data.files.labels import holds_labels
from megatron.data.files.token_file import TokenFile
from megatron.data.files.token_record import check_ids, check_token_file, read_record
from megatron.errors import UserError, exit_on_user_error
from megatron.preprocessing.merge import find_prefixes
from megatron.tokenizer import Tokenizer, build_tokenizer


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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", nargs="+", help="prefixes, folders or globs")
    add_tokenizer_flags(parser, required=False)
    arguments = parser.parse_args(argv)
    with exit_on_user_error():
        named = arguments.tokenizer_type or arguments.vocab_file
        tokenizer = build_tokenizer(tokenizer_of(arguments)) if named else None
        errors = []
        for prefix in find_prefixes(arguments.input):
            try:
                print(f"ok {prefix}: {verify(prefix, tokenizer)}", flush=True)
            except UserError as error:
                errors.append(str(error))
        if errors:
            raise UserError("\n".join(errors))
