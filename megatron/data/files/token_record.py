"""PREFIX.meta.json: which tokenizer made a token file, and what the file should hold."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt, ValidationError

from megatron.config.data import TokenizerConfig
from megatron.data.files.content import small_file
from megatron.data.files.joined import corpus_prefixes
from megatron.data.files.token_file import RECORD_ENDING, Documents, TokenCounts, TokenFile
from megatron.errors import UserError
from megatron.tokenizer import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.rules import RuleDigests, differing_rules

SEARCHED_WHOLE = 1 << 22  # tokens
_REMEDY = (
    "Set tokenizer_type and vocab_file to the tokenizer that made the file, "
    "or preprocess the text again with this one"
)


class TokenRecord(BaseModel, frozen=True):
    """The content of PREFIX.meta.json."""

    version: int = 1
    """The format's version. 2 added `rule_digests` and `chat_settings`."""
    tokenizer: TokenizerConfig
    vocab_size: int
    vocabulary_digest: str
    used_vocabulary_digest: str
    """A digest of the ids up to `largest_id`, which later tokens do not affect."""
    rule_digests: RuleDigests = {}
    """Digests of the merges, the normalizer and the other rules."""
    eod: int | None
    """The id that was appended to each document."""
    documents: int
    tokens: int
    largest_id: NonNegativeInt
    crc32: int
    """The checksum of the .bin."""
    cut_from: str | None = None
    """A shard's digest of the list of all the shards' input files."""
    holds_labels: bool = False
    chat_settings: dict[str, Any] = {}
    """The chat template that made the text, if any, and the special tokens that it names."""

    @classmethod
    def describing(
        cls,
        counts: TokenCounts,
        tokenizer: Tokenizer,
        config: TokenizerConfig,
        eod: int | None,
        cut_from: str | None = None,
        holds_labels: bool = False,
        chat_settings: dict[str, Any] | None = None,
    ) -> "TokenRecord":
        return cls(
            version=2,
            tokenizer=with_absolute_paths(config),
            vocab_size=tokenizer.vocab_size,
            vocabulary_digest=tokenizer.vocabulary_digest(tokenizer.vocab_size),
            used_vocabulary_digest=tokenizer.vocabulary_digest(counts.largest_id + 1),
            rule_digests=tokenizer.rule_digests(counts.largest_id + 1),
            eod=eod,
            cut_from=cut_from,
            holds_labels=holds_labels,
            chat_settings=chat_settings or {},
            **counts._asdict(),
        )

    @property
    def maker(self) -> str:
        name = filter(None, (self.tokenizer.tokenizer_type, self.tokenizer.vocab_file))
        return f"{' '.join(name)} ({self.vocab_size:,} tokens)"

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def with_absolute_paths(config: TokenizerConfig) -> TokenizerConfig:
    """Make local paths absolute. Other names, such as the hub's, stay as they are."""
    files = {key: getattr(config, key) for key in ("vocab_file", "merge_file")}
    local = {key: Path(name) for key, name in files.items() if name and Path(name).exists()}
    return config.model_copy(update={key: str(path.absolute()) for key, path in local.items()})


def read_record(file: TokenFile) -> TokenRecord | None:
    """A file's record, or None for a file without one, such as GPT-NeoX's."""
    path = file.prefix + RECORD_ENDING
    remedy = "Copy the three files again. If another tool wrote the pair, delete the record"
    try:
        record = TokenRecord.model_validate_json(small_file(path))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. {remedy}") from None
    except ValidationError:
        raise UserError(f"{path} is corrupt. {remedy}") from None
    if (record.documents, record.tokens) != (len(file), len(file.tokens)):
        raise UserError(
            f"{path} describes {record.documents:,} documents and {record.tokens:,} tokens, but "
            f"the pair beside it has {len(file):,} and {len(file.tokens):,}. {remedy}"
        )
    return record


def check_token_file(
    file: TokenFile,
    tokenizer: Tokenizer,
    vocab_size: int,
    *,
    needs_eod: bool = False,
    as_labels: bool = False,
) -> None:
    """Refuse a file that is not for this tokenizer, in a time that does not grow with the file.

    `vocab_size` counts the model's rows. `needs_eod` says that the run finds the ends of
    documents by the tokenizer's end-of-document id.
    """
    record = read_record(file)
    if record is None:
        is_searched = not file.is_remote and len(file.tokens) <= SEARCHED_WHOLE
        ids = np.asarray(file.tokens) if is_searched else file.probe()
        check_ids(file, int(ids.min(initial=0)), int(ids.max(initial=0)), vocab_size, as_labels)
        return
    if record.holds_labels and not as_labels:
        raise UserError(
            f"{file.prefix} holds labels. Name the token file that was written with it, and this "
            "one in train_label_data_paths or its valid or test sibling"
        )
    used = record.largest_id + 1
    if (
        used > tokenizer.vocab_size
        or tokenizer.vocabulary_digest(used) != record.used_vocabulary_digest
    ):
        raise UserError(
            f"{file.prefix}.bin was made with {record.maker}, and its ids mean something else "
            f"to {tokenizer.name} ({tokenizer.vocab_size:,} tokens). {_REMEDY}"
        )
    rules = tokenizer.rule_digests(used) if record.rule_digests else {}
    if names := differing_rules(record.rule_digests, rules):
        raise UserError(
            f"{file.prefix}.bin was made with {record.maker}, which differs from {tokenizer.name} "
            f"in its {' and '.join(names)}. {_REMEDY}"
        )
    if needs_eod and record.eod not in (None, tokenizer.eod):
        raise UserError(
            f"{file.prefix}.bin ends its documents with the id {record.eod}, as {record.maker} "
            f"does, but {tokenizer.name} looks for {tokenizer.eod}. {_REMEDY}"
        )


def check_ids(
    file: Documents, smallest: int, largest: int, vocab_size: int, as_labels: bool = False
) -> None:
    for token in (largest, smallest):
        if token >= vocab_size or (token < 0 and not as_labels):
            name = file.parts[0].data_path if len(file.parts) == 1 else file.prefix
            raise UserError(
                f"{name} holds the token id {token}, and the vocabulary has "
                f"{vocab_size} tokens. {_REMEDY}"
            )


def take_template_of_data(tokenizer: Tokenizer, names: Iterable[str]) -> None:
    """Give the tokenizer the files' first chat template, unless its own is among theirs."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return
    found = []
    for prefix in (each for name in dict.fromkeys(names) for each in corpus_prefixes(name)):
        with suppress(OSError, ValueError):  # no record, or a finished phase's file that is gone
            record = TokenRecord.model_validate_json(small_file(prefix + RECORD_ENDING))
            if record.chat_settings and record.chat_settings not in found:
                found.append(record.chat_settings)
    if found and tokenizer.chat_settings not in found:
        tokenizer.take_chat_template(found[0])
