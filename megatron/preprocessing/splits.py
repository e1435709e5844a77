"""Data sets that have splits: the folders of `save_to_disk`, and files named after a split."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress

from megatron.errors import UserError
from megatron.preprocessing import skips
from megatron.preprocessing.remote import Source, open_source
from megatron.preprocessing.skips import Skip

_SPLIT = re.compile(r"(?<![a-z])(train|valid|validation|val|dev|test)(?![a-z])", re.IGNORECASE)


def without_strays(files: list[Source]) -> tuple[list[Source], list[Skip]]:
    """Keep, of each folder that `save_to_disk` wrote, only the files that its state.json names.

    `datasets` leaves the results of `map` and `filter` in that folder too. Its own
    `load_from_disk` would download a remote folder whole, and takes a second to import.
    """
    if not any(file.name == "state.json" for file in files):
        return files, []
    by_place = {str(file): file for file in files}
    saved: dict[str, list[Source]] = {}
    for folder, state in _with_folders(files, "state.json"):
        names = _listed(state, "_data_files") if f"{folder}dataset_info.json" in by_place else None
        if names is not None:
            try:
                saved[folder] = [by_place[folder + name["filename"]] for name in names]
            except (KeyError, TypeError) as error:
                raise UserError(f"{state} names {error}, which is missing. Save it again") from None
    dictionaries = set()
    for folder, dictionary in _with_folders(files, "dataset_dict.json"):
        splits = [f"{folder}{split}" for split in _listed(dictionary, "splits") or []]
        if len(splits) > 1:
            raise UserError(
                f"{folder or '.'} holds a data set with {len(splits)} splits. Name the folder of "
                f"the split to read: {', '.join(splits)}"
            )
        dictionaries.add(dictionary)
    kept, ignored, folders = [], [], tuple(saved)
    wanted = {file for data in saved.values() for file in data}
    for file in files:
        if (place := str(file)).removesuffix("state.json") in saved:
            kept += saved[place.removesuffix("state.json")]
        elif not (place.startswith(folders) or file in dictionaries):
            kept.append(file)
        elif file not in wanted and file.name not in ("dataset_info.json", "dataset_dict.json"):
            ignored.append(Skip(skips.NOT_IN_STATE, place))
    return kept, ignored


def _with_folders(files: list[Source], name: str) -> list[tuple[str, Source]]:
    return [(str(file).removesuffix(name), file) for file in files if file.name == name]


def _listed(file: Source, key: str) -> list | None:
    with open_source(file) as content, suppress(ValueError, LookupError, TypeError):
        return list(json.loads(content.read(1 << 24))[key])
    return None


def mixed_splits(name: str, records: Sequence[Source]) -> str | None:
    """A warning if one input has files of training and of held-out records, by their names."""
    places = [str(file) for file in records]
    start = os.path.commonprefix(places).rfind("/") + 1  # noqa: RUF071  (URLs are no paths)
    first: dict[bool, str] = {}
    for place in places:
        if found := _SPLIT.search(place[start:]):
            first.setdefault(found[0].lower() == "train", place)
    if len(first) < 2:
        return None
    return (
        f"{name} seems to hold several splits, such as {first[True]} and {first[False]}, and all "
        "are read. To read one, name its files with a glob"
    )
