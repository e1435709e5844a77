"""Finding the token files in a folder or of a glob, and reading them as one file."""

import fnmatch
import glob
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
import xxhash

from megatron.data.cache import cache_beside
from megatron.data.files.content import Content, exists, names_matching, resolved
from megatron.data.files.formats import FORMATS, format_of
from megatron.data.files.token_file import OPENED_AT_ONCE, Documents, TokenFile
from megatron.errors import UserError
from megatron.runtime.threads import map_in_threads
from megatron.storage.paths import is_url

LABEL_ENDING = "_label_document"
_COMPARED_TOKENS = 32
_SIDE_FILE = re.compile(r"\.(bin|idx|meta\.json)$|(?<=\.ds)\.(index|loss|metadata)$")


class StalePart(Exception):
    """A part has been written to. `has_new_stamp` then says so, and the files are opened again."""


class JoinedFiles(Documents):
    """Token files end to end, with the documents that `deepy merge-data` would give."""

    def __init__(self, name: str, parts: Sequence[TokenFile], cache_path: str | None) -> None:
        self.prefix, self._parts = name, parts
        self._firsts = list(accumulate(map(len, parts), initial=0))
        self._read_parts: set[TokenFile] = set()
        self.lengths = cache_beside(name, cache_path).get(
            "lengths",
            self.sampled_hash,
            lambda: {"all": np.concatenate([part.lengths for part in parts])},
        )["all"]
        masks = [part.mask for part in parts if part.mask is not None]
        if len(masks) == len(parts):
            self.mask = JoinedFiles(name, masks, cache_path)
        elif masks:
            plain = next(part for part in parts if part.mask is None)
            raise UserError(
                f"{masks[0].prefix} has a loss mask, but {plain.prefix} has none. Copy the missing "
                "mask, or list the two kinds as separate data paths"
            )

    @property
    def parts(self) -> Sequence[TokenFile]:
        return self._parts

    @cached_property
    def sampled_hash(self) -> str:
        hashes = " ".join(part.sampled_hash for part in self._parts)
        return xxhash.xxh3_128_hexdigest(hashes.encode())

    def piece(self, document: int) -> Content:
        number = bisect_right(self._firsts, document) - 1
        part = self._parts[number]
        if part not in self._read_parts:
            self._read_parts.add(part)
            if part.has_new_stamp():
                raise StalePart
        return part.piece(document - self._firsts[number])

    def has_new_stamp(self) -> bool:
        """Look only at the parts that were read since the last call, as there may be thousands."""
        parts, self._read_parts = self._read_parts, set()
        return any(part.has_new_stamp() for part in parts)


def prefixes_at(name: str) -> list[str]:
    """The prefixes that a prefix, one of its files, a folder or a glob names, sorted."""
    name = resolved(name)
    stem = _SIDE_FILE.sub("", name)
    for prefix in dict.fromkeys([name, stem]):
        is_pattern = is_url(prefix) and glob.has_magic(prefix)
        if not is_pattern and exists(prefix + format_of(prefix).index_ending):
            return [prefix]
    if is_url(name) and not glob.has_magic(name):
        stem = f"{name.rstrip('/')}/*"
    elif _is_folder(name):
        stem = f"{glob.escape(name.rstrip('/'))}/*"
    found, pattern = set(), stem.rpartition("/")[2]
    for path in names_matching(stem if stem.endswith("*") else f"{stem}*"):
        base = path.rpartition("/")[2]
        # By either file, so that half of a pair is noticed.
        for kind in FORMATS if not base.startswith(".") else ():
            for ending in (kind.data_ending, kind.index_ending):
                fits = fnmatch.fnmatchcase(base.removesuffix(ending), pattern)
                if fits and base.endswith(kind.prefix_ending + ending):
                    found.add(path.removesuffix(ending))
    return sorted(found)


def _is_folder(name: str) -> bool:
    return not is_url(name) and exists(f"{name}/.")


def corpus_prefixes(name: str, as_labels: bool = False) -> list[str]:
    """The files of a data path. Where it has both token and label files, only one kind counts."""
    prefixes = prefixes_at(name)
    return [each for each in prefixes if each.endswith(LABEL_ENDING) == as_labels] or prefixes


def open_documents(
    name: str, cache_path: str | None, by_sequence: bool = False, as_labels: bool = False
) -> Documents:
    """Open a data path. With `by_sequence`, sentences are not joined into documents."""
    prefixes = corpus_prefixes(name, as_labels)
    if not prefixes and (glob.has_magic(name) or _is_folder(name)):
        raise UserError(f"there is no .bin/.idx pair or .ds file at {name}")
    opened = partial(TokenFile, cache_path=cache_path, by_sequence=by_sequence)
    if len(prefixes) <= 1:
        return opened(next(iter(prefixes), name))
    parts = map_in_threads(opened, prefixes, OPENED_AT_ONCE if is_url(prefixes[0]) else 1)
    if not as_labels:
        _refuse_merge_among(parts)
    return JoinedFiles(resolved(name), parts, cache_path)


def _refuse_merge_among(parts: Sequence[TokenFile]) -> None:
    """Refuse the output of `deepy merge-data` beside its inputs. It begins with the first input."""
    longest: dict[tuple[int, ...], TokenFile] = {}
    for part in sorted(filter(len, parts), key=len, reverse=True):
        whole = longest.setdefault(tuple(part.first_tokens(_COMPARED_TOKENS).tolist()), part)
        last = len(part) - 1
        if (
            len(part) < len(whole)
            and np.array_equal(part.lengths, whole.lengths[: len(part)])
            and np.array_equal(part[last], whole[last])
        ):
            raise UserError(
                f"{whole.prefix} begins with the documents of {part.prefix}, which would come "
                "twice. Name only the merged file, or a glob that leaves it out"
            )
