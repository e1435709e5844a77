"""Choosing how to read each file of a folder, glob or archive, given the other files in it.

A data set has records, with perhaps a README and a script that are no documents. A source tree has
source files, with perhaps a package.json and test data that hold no records.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from megatron.preprocessing import skips
from megatron.preprocessing.formats import (
    Format,
    compression_of,
    endings_of,
    is_description,
    is_named_as_data,
    uncompressed_name,
)

SMALL_BYTES = 16 << 20
"""A larger file of data is never skipped as test data or as a script: it may be the corpus."""

_JSON = Format("json")
_BINARY_TABLES = (Format("arrow"), Format("parquet"))
_SOURCE = Format("unknown", may_be_binary=True)
_TEXT = Format("text", may_be_binary=True)
# Data sets have these as often as source trees do, so they say nothing about an input.
_MEDIA = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf", ".mp3", ".mp4", ".wav", ".flac"}


@dataclass(slots=True)
class TreeFile:
    folder: str
    name: str
    form: Format | None
    size: Callable[[], int]
    has_keys: Callable[[], bool | None]
    """A function that says whether the first record has the keys, or None if it is no record."""
    is_keyless: bool = False
    is_misnamed: bool = False
    """Whether it has a binary table's ending and is no such table, as inputrc.arrows is not."""

    def is_small(self) -> bool:
        return self.size() <= SMALL_BYTES


class Tree:
    """The files of one input that have been seen so far."""

    def __init__(self, is_named: bool = False) -> None:
        """`is_named` is for the files that `--input` names one by one."""
        self.counts: Counter[str] = Counter()
        self.is_named = is_named
        self.spare_bytes = 0
        """The size of the files that are not data, less that of the data that lacks the keys."""
        self._unsettled: list[TreeFile] = []
        self._above_json: set[str] = set()
        self._above_data: set[str] = set()

    def add(self, file: TreeFile) -> None:
        if file.form and not file.form.is_text:
            self._unsettled.append(file)
            self.counts["json" if file.form == _JSON else "data"] += 1
            return
        self.spare_bytes += min(file.size(), SMALL_BYTES)
        if is_description(file.name) or endings_of(file.name)[1] in _MEDIA:
            self.counts["other"] += 1
        elif file.form:
            self.counts["text"] += 1
        else:
            self.counts["data" if is_named_as_data(file.name) else "source"] += 1

    def treatment_of(self, file: TreeFile) -> Format | str | None:
        """The format to read a file in, or the cause for skipping it. None if it is unsupported."""
        is_source_tree = self.counts["source"] > self.counts["data"]
        if self._unsettled:
            self._settle(is_source_tree)
        form = file.form
        is_above_data = file.folder in self._above_data and not self.is_named
        if file.is_keyless:
            if form != _JSON:
                return _SOURCE if file.is_misnamed else skips.TEST_DATA
            return _TEXT if is_source_tree else skips.BESIDE_RECORDS
        if form and (form.may_be_binary or not form.is_text):
            # Under --format, a README has the stated format too.
            is_readme = not (self.is_named or form.is_text) and is_description(file.name)
            return skips.DESCRIPTION if is_readme else form
        is_described = not form or is_above_data or file.folder in self._above_json
        if is_described and not self.is_named and is_description(file.name):
            return skips.DESCRIPTION
        if form:
            is_mostly_source = is_source_tree and self.counts["source"] > self.counts["text"]
            return form._replace(may_be_binary=True) if is_mostly_source else form
        # NEWS.gz is read as NEWS would be. But beside records, or if large, it may be records too.
        compression = compression_of(file.name)
        is_beside_records = is_above_data or file.folder in self._above_json
        if is_named_as_data(uncompressed_name(file.name)):
            return _SOURCE if is_source_tree and file.is_small() and not self.is_named else None
        if compression and (not file.is_small() or (is_beside_records and not is_source_tree)):
            return None
        if is_above_data and not is_source_tree:
            return skips.BESIDE_RECORDS if file.is_small() else None
        return Format("unknown", compression, not self.is_named or self.counts.total() > 1)

    def _settle(self, is_source_tree: bool) -> None:
        """Find out which of the files that are named as data hold records."""
        for file in sorted(self._unsettled, key=lambda file: file.form == _JSON):
            is_json = file.form == _JSON
            if self.is_named:
                is_in_doubt = is_json and is_source_tree
            else:
                is_in_doubt = is_source_tree or (is_json and file.folder in self._above_data)
            if is_in_doubt and file.is_small() and not (has_keys := file.has_keys()):
                # Records that outweigh the source code are the corpus, and must not be skipped.
                is_data = is_source_tree and (has_keys is False or not is_json)
                file.is_keyless = not is_data or file.size() <= self.spare_bytes
                self.spare_bytes -= file.size() * (is_data and file.is_keyless)
                file.is_misnamed = has_keys is None and file.form in _BINARY_TABLES
            folder, folders = file.folder, self._above_json if is_json else self._above_data
            while not file.is_keyless and folder not in folders:
                folders.add(folder)
                folder = folder.rpartition("/")[0]
        self._unsettled.clear()
