"""Finding token files by name, and joining them into one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import xxhash

from megatron.data.files.checksums import checked_tokens
from megatron.data.files.content import chunks
from megatron.data.files.joined import prefixes_at
from megatron.data.files.suggestion import suggestion_for
from megatron.data.files.token_file import TokenCounts, TokenFile, TokenWriter
from megatron.data.files.token_record import TokenRecord, read_record
from megatron.errors import UserError
from megatron.preprocessing.files import split_names
from megatron.preprocessing.shards import check_complete
from megatron.preprocessing.token_output import TokenOutput
from megatron.storage.atomic import scratch_folder
from megatron.storage.outputs import is_same_file
from megatron.storage.paths import is_url
from megatron.tokenizer.rules import differing_rules

_PAIR = (".bin", ".idx")
_ENDING = re.compile(r"\.(bin|idx|meta\.json)$")


def find_prefixes(arguments: Iterable[str]) -> list[str]:
    """The prefixes of the names, each of which is a prefix, a file, a folder or a glob."""
    prefixes: list[str] = []
    for name in split_names(arguments):
        if not (found := prefixes_at(name)):
            raise UserError(
                f"there is no .bin/.idx pair at {name}, and no .ds file{suggestion_for(name)}. "
                "Name a prefix, folder or glob"
            )
        prefixes += found
    # The shell expands a glob to all the files of each prefix.
    return list(dict.fromkeys(prefixes))


def choose_inputs(arguments: Sequence[str], output_prefix: str) -> dict[str, str | None]:
    """Map each prefix that the arguments name to the reason why a merge skips it, or None."""
    named = (Path(_ENDING.sub("", name) + ".idx") for name in split_names(arguments))
    output, prefixes = Path(f"{output_prefix}.idx"), find_prefixes(arguments)
    for prefix in prefixes:
        if is_url(prefix) or prefix.endswith(".ds"):
            raise UserError(
                f"{prefix} is not a .bin/.idx pair on a disk. Training needs no merge: it reads a "
                "folder or a glob of token files as one"
            )
    is_named = any(is_same_file(path, output) for path in named)
    if not output.exists():  # a kill may have left the other half of this command's own pair
        half = Path(f"{output_prefix}.bin")
        prefixes = [p for p in prefixes if not is_same_file(Path(f"{p}.bin"), half)] or prefixes
    return without_repeats(prefixes, None if is_named else output_prefix)


def merge(
    prefixes: Sequence[str], output_prefix: str, overwrite: bool = False
) -> tuple[TokenCounts, TokenRecord | None]:
    """Join token files, and verify each on the way. The result has a record if every input does."""
    if not prefixes:
        raise UserError("--input is empty; name prefixes, folders or globs")
    for prefix in prefixes:
        if any(is_same_file(Path(prefix + end), Path(output_prefix + end)) for end in _PAIR):
            raise UserError(f"{output_prefix} is one of the inputs. Name another output")
    dtypes, records = set(), {}
    for prefix in prefixes:  # one at a time, as there may be thousands
        file = TokenFile(prefix)
        dtypes.add(file.tokens.dtype)
        if record := read_record(file):
            records[prefix] = record
    check_complete({p: records[p].cut_from if p in records else None for p in prefixes})
    _check_alike(records)
    dtype = np.result_type(*dtypes)
    with (
        scratch_folder(Path(f"{output_prefix}.bin")) as folder,
        closing(TokenWriter(folder, dtype)) as writer,
    ):
        output = TokenOutput(output_prefix, folder, dtype, overwrite)
        output.check([])
        for prefix in prefixes:
            file = TokenFile(prefix)
            for tokens in checked_tokens(file, records.get(prefix)):
                output.append(writer, tokens, [])
            for lengths in chunks(file.lengths):
                writer.append([], lengths)
        writer.finish()
        output.compare(writer)
        merged = None
        if len(records) == len(prefixes):
            widest = max(records.values(), key=lambda record: record.largest_id)
            chat = next(filter(None, (record.chat_settings for record in records.values())), {})
            update = writer.counts._asdict() | {"cut_from": None, "chat_settings": chat}
            merged = widest.model_copy(update=update)
        output.publish(writer, merged.to_json() if merged else None)
    return writer.counts, merged


def _check_alike(records: dict[str, TokenRecord]) -> None:
    if not records:
        return
    first = max(records, key=lambda prefix: records[prefix].largest_id)
    one = records[first]
    for prefix, other in records.items():
        # The digests of added tokens end at each file's largest id, and the vocabulary has them.
        rules = set(differing_rules(one.rule_digests, other.rule_digests)) - {"added tokens"}
        if rules or (
            other.vocabulary_digest != one.vocabulary_digest
            and other.used_vocabulary_digest != one.used_vocabulary_digest
        ):
            raise UserError(
                f"{first} was made with {one.maker}, but {prefix} with {other.maker}. "
                "Preprocess both with one tokenizer"
            )
        if other.holds_labels != one.holds_labels:
            raise UserError(
                f"only one of {first} and {prefix} holds labels. Merge the token files, and then "
                "the label files in the same order"
            )
        if other.eod != one.eod:
            raise UserError(
                f"{first} ends its documents with the id {one.eod}, but {prefix} with "
                f"{other.eod}. Preprocess both with one tokenizer and the same --append-eod"
            )


def without_repeats(prefixes: Sequence[str], own_output: str | None) -> dict[str, str | None]:
    """Map each prefix to the reason why it is skipped as a repeat, or None.

    An earlier merge is known by its content: it is other inputs end to end. A copy of one input
    counts as that only at `own_output`.
    """
    first_names: dict[tuple[int, int], str] = {}
    reasons: dict[str, str | None] = {}
    sizes: dict[str, int] = {}
    by_end: dict[int, dict[int, list[str]]] = {0: defaultdict(list), -1: defaultdict(list)}
    may_be_merges = []
    for prefix in prefixes:  # one at a time, as there may be thousands
        file, status = TokenFile(prefix), Path(f"{prefix}.bin").stat()
        first = first_names.setdefault((status.st_dev, status.st_ino), prefix)
        reasons[prefix] = None if first == prefix else f"it is {first} under another name"
        if first == prefix and len(file):
            sizes[prefix] = len(file)
            for end, index in by_end.items():
                index[_document_hash(file, end)].append(prefix)
            record = read_record(file)
            may_be_merges += [] if record and record.cut_from else [prefix]
    for prefix in may_be_merges:
        is_output = own_output and is_same_file(Path(f"{prefix}.bin"), Path(f"{own_output}.bin"))
        most = sizes[prefix] - (not is_output)
        if parts := _parts_of(prefix, by_end, sizes, most):
            more = f" and {len(parts) - 1:,} more" if parts[1:] else ""
            reasons[prefix] = f"it is an earlier merge of {parts[0]}{more}"
    return reasons


def _parts_of(
    prefix: str, by_end: Mapping[int, Mapping[int, list[str]]], sizes: Mapping[str, int], most: int
) -> list[str]:
    """The other inputs, of at most `most` documents, that make up the file."""
    whole = TokenFile(prefix)

    def candidates(end: int, document: int, room: int) -> list[str]:
        names = by_end[end].get(_document_hash(whole, document), [])
        fitting = [name for name in names if name != prefix and sizes[name] <= min(most, room)]
        return sorted(fitting, key=lambda name: -sizes[name])

    parts, at = [], 0
    while at < len(whole):
        found = (name for name in candidates(0, at, len(whole) - at) if _holds(whole, at, name))
        if not (part := next(found, None)):
            break
        parts.append(part)
        at += sizes[part]
    if at == len(whole):
        return parts
    parts += [name for name in candidates(-1, -1, most) if _holds(whole, -sizes[name], name)]
    if parts:
        raise UserError(
            f"{prefix} holds all the documents of {parts[0]}, which would then come twice. "
            "Leave one of them out of --input"
        )
    return []


def _holds(whole: TokenFile, first_document: int, prefix: str) -> bool:
    part = TokenFile(prefix)
    start = whole.offsets.item(first_document) // whole.tokens.itemsize
    lengths = whole.lengths[first_document:][: len(part)]
    tokens = whole.tokens[start : start + len(part.tokens)]
    pairs = zip(chunks(tokens), chunks(part.tokens), strict=False)
    return np.array_equal(lengths, part.lengths) and all(np.array_equal(*pair) for pair in pairs)


def _document_hash(file: TokenFile, document: int) -> int:
    return xxhash.xxh3_64_intdigest(file[document % len(file)].astype("<i8").data)
