"""One corpus divided among machines: each takes a run of the files, and names its outputs so."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from megatron.errors import UserError
from megatron.preprocessing.remote import Source

_NAME = re.compile(r"(.*)-(\d{5,})-of-(\d{5,})(_.*_document)")


class CorpusShard(NamedTuple):
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "CorpusShard":
        found = re.fullmatch(r"(\d{1,5})/(\d{1,5})", text)
        if not found or int(found[1]) >= int(found[2]):
            raise UserError(f"--shard is {text}; write I/N, with I from 0 to N - 1, such as 0/8")
        return cls(int(found[1]), int(found[2]))

    def files(self, paths: Sequence[Source]) -> Sequence[Source]:
        """This shard's files. They are consecutive, so merging the shards gives one job's bytes."""
        if len(paths) < self.total:
            raise UserError(
                f"--shard assigns whole files, and there are {len(paths)} for {self.total} "
                "shards. Ask for fewer shards, or cut the files with `split -n l/N`"
            )
        first, end = (len(paths) * at // self.total for at in (self.number, self.number + 1))
        return paths[first:end]

    def name(self, output_prefix: str) -> str:
        return f"{output_prefix}-{self.number:05}-of-{self.total:05}"


def listing_digest(paths: Sequence[Source]) -> str:
    """A hash of the input files' names, without their folder, which may differ between hosts."""
    return xxhash.xxh3_128_hexdigest(b"/".join(os.fsencode(path.name) for path in paths))


def check_complete(cut_from: Mapping[str, str | None]) -> None:
    """Refuse prefixes, each given with its listing, in which a shard is missing or repeated."""
    corpora: dict[str, list[_Found]] = defaultdict(list)
    for prefix, listing in cut_from.items():
        if name := _NAME.fullmatch(Path(prefix).name):
            shard = CorpusShard(int(name[2]), int(name[3]))
            corpora[name[1]].append(_Found(shard, name[4], listing))
    for stem, found in corpora.items():
        _check_shards(stem, found)


class _Found(NamedTuple):
    shard: CorpusShard
    ending: str
    listing: str | None


def _check_shards(stem: str, found: list[_Found]) -> None:
    totals = sorted({each.shard.total for each in found})
    if len(totals) > 1:
        raise UserError(
            f"{stem} was cut into {totals[0]} shards, and into {totals[1]}. Remove one set"
        )
    if len({each.ending for each in found}) > 1:
        raise UserError(
            f"the shards of {stem} hold several keys. Merge one at a time, as with "
            f"--input 'FOLDER/*{found[0].ending}'"
        )
    if len({each.listing for each in found} - {None}) > 1:
        raise UserError(
            f"the shards of {stem} were cut from different lists of files, so some files may "
            "be missing or doubled. Make them all again from one --input"
        )
    counts = Counter(each.shard for each in found)
    for shard in (CorpusShard(number, totals[0]) for number in range(totals[0])):
        name = shard.name(stem) + found[0].ending
        if counts[shard] > 1:
            raise UserError(f"--input has {name} twice. Leave one out")
        if not counts[shard]:
            raise UserError(
                f"{name} is missing or unfinished. "
                f"Preprocess it with --shard {shard.number}/{shard.total}"
            )
