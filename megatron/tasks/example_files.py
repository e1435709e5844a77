"""The list of a set's example files. A resumed run keeps the ones that it began with."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron.preprocessing.files import format_of, input_files, list_inputs, matching, split_names
from megatron.tasks.base import Record
from megatron.tasks.reading import read_records

# Earlier releases skipped any file or folder with such a name.
_STARTS = ("readme", "license", "_success", "__macosx")
_ENDINGS = ("~", ".bin", ".idx", ".meta.json", ".partial")

logger = logging.getLogger(__name__)


def example_files(paths: Sequence[str], count_before: int | None) -> list[Path]:
    """List the files. A resumed run had `count_before`, and its data plan checks their content."""
    files = list_inputs(paths).of_examples()
    if count_before in (None, len(files)):
        return files
    earlier = [file for name in split_names(paths) for file in _as_in_earlier_releases(name)]
    if len(earlier) != count_before:
        return files
    first = min(set(files) - set(earlier), default=None)
    logger.warning(
        "%d files stay out, as the run began without them; the first is %s",
        *(len(files) - len(earlier), first),
    )
    return earlier


def records_in(file: Path, keys: Sequence[str], count_before: int | None) -> Iterator[list[Record]]:
    """Read a file's records, with an archive's hidden members if the run began with them."""
    form = format_of(file.name)
    if count_before and form and form.kind in ("zip", "tar"):
        has_fewer = sum(map(len, read_records([file], keys))) < count_before
        return read_records([file], keys, reads_hidden_lines=has_fewer)
    return read_records([file], keys)


def _as_in_earlier_releases(name: str) -> Iterator[Path]:
    named = Path(name)
    matches = set() if named.exists() else set(matching(name))
    for file in input_files([name]):
        for path in (file, *file.parents):
            if path != named and _was_skipped(path.name):
                break
            if path == named or path in matches:
                yield file
                break


def _was_skipped(name: str) -> bool:
    name, form = name.lower(), format_of(name)
    is_prose = not form or name.removesuffix(form.compression).endswith((".md", ".rst"))
    return name.endswith(_ENDINGS) or (name.startswith(_STARTS) and is_prose)
