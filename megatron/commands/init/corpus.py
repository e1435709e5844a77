"""The user's token files, as config keys."""

import argparse
from pathlib import Path
from typing import NamedTuple

from megatron.commands.arguments import tokenizer_of
from megatron.commands.init.recipe import KeyGroup
from megatron.config import TokenizerConfig
from megatron.data.files.labels import holds_labels
from megatron.data.files.token_file import OPENED_AT_ONCE, TokenFile
from megatron.data.files.token_record import read_record, with_absolute_paths
from megatron.errors import UserError
from megatron.preprocessing.merge import find_prefixes
from megatron.runtime.threads import map_in_threads
from megatron.storage.paths import is_url

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_TOKENS = 10**7


class DataKeys(NamedTuple):
    group: KeyGroup
    train_tokens: int
    valid_tokens: int


def open_files(names: list[str], flag: str) -> list[TokenFile]:
    try:
        prefixes = find_prefixes(names)
    except UserError as error:
        raise UserError(
            f"{flag}: {error}. To make token files from text, run `deepy train-tokenizer` and "
            "then `deepy preprocess`."
        ) from None
    places: list[str | Path] = [
        prefix if is_url(prefix) else Path(prefix).absolute() for prefix in prefixes
    ]
    files = map_in_threads(TokenFile, places, OPENED_AT_ONCE)
    for file in files:
        if holds_labels(file, read_record(file)):
            raise UserError(
                f"{flag}: {file.prefix} holds labels, and a pretraining config scores every token. "
                "docs/reference/instruction-tuning.md has a config for such data."
            )
    return files


def tokenizer_for(file: TokenFile, arguments: argparse.Namespace) -> TokenizerConfig:
    if arguments.tokenizer_type or arguments.vocab_file:
        return with_absolute_paths(tokenizer_of(arguments))
    if record := read_record(file):
        return record.tokenizer
    if name := file.format.tokenizer_name(file.prefix):
        return with_absolute_paths(TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=name))
    raise UserError(
        f"{file.prefix} has no record of its tokenizer. Add --tokenizer-type and --vocab-file."
    )


def describe_data(train: list[TokenFile], valid: list[TokenFile], seq_length: int) -> DataKeys:
    tokens = sum(len(file.tokens) for file in train)
    if len(train) == 1 and not valid:
        return _split(train[0], seq_length)
    keys: dict[str, list[str] | list[int]] = {}
    for split, files in [("train", train), ("valid", valid)]:
        if files:
            keys[f"{split}_data_paths"] = [file.prefix for file in files]
        if len(files) > 1:
            keys[f"{split}_data_weights"] = [len(file.tokens) for file in files]
    comment = f"Data: {tokens:,} tokens to train on. Files are sampled in proportion to their size."
    if not valid:
        comment += " To validate, add valid_data_paths and remove eval_iters."
    return DataKeys(KeyGroup(comment, keys), tokens, sum(len(file.tokens) for file in valid))


def _split(file: TokenFile, seq_length: int) -> DataKeys:
    """Hold out the last documents, if they can fill a sample and leave most for training."""
    tokens, documents = len(file.tokens), len(file)
    count = max(round(documents * min(_HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS / max(tokens, 1))), 1)
    while (held_out := int(file.lengths[-count:].sum())) <= seq_length and count < documents:
        count *= 2
    comment = f"Data: {tokens:,} tokens. `split` counts training, validation and test documents."
    if 2 * held_out > tokens or held_out <= seq_length:
        count = held_out = 0
        comment += " There are too few to hold any out."
    keys = {"data_path": file.prefix, "split": f"{documents - count}, {count}, 0"}
    return DataKeys(KeyGroup(comment, keys), tokens - held_out, held_out)
