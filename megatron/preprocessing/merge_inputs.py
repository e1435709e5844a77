"""Which token files a merge takes, so that no document comes twice."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from megatron.data.chunks import chunks
from megatron.data.files.token_file import TokenFile
from megatron.data.files.token_record import read_record
from megatron.errors import UserError
from megatron.storage.outputs import is_same_file


def without_repeats(prefixes: Sequence[str], own_output: str | None) -> dict[str, str | None]:
    """For each prefix, why it is left out, or None.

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
