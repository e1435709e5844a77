"""Choosing which members of an archive to read, and how, by the rules for a folder."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from megatron.preprocessing import skips
from megatron.preprocessing.formats import Format, NamedKind, format_of, is_description
from megatron.preprocessing.formats.archives import CopiedMember, Member
from megatron.preprocessing.skips import Skip, ignored_part
from megatron.preprocessing.trees import SMALL_BYTES, Tree, TreeFile

_MEMBER_COST = 1 << 10  # in bytes, so that no number of empty members counts as nothing

Readable = tuple[str, Format | None, IO[bytes]]
"""A member's place, its format and its content."""


class _Held(NamedTuple):
    place: str
    file: TreeFile
    open: Callable[[], IO[bytes]]


def members_to_read(
    source: str,
    members: Iterator[Member],
    stated: NamedKind | None,
    reads_hidden_lines: bool,
    has_keys: Callable[[str, Format | None, IO[bytes]], bool | None],
) -> Iterator[Readable | Skip]:
    """Yield the members in order. A tar has no listing, so each waits for `SMALL_BYTES` more."""
    # In a.jsonl.zst.tar, members need no ending of their own.
    usual = format_of(source.rpartition(".")[0])
    usual = usual if usual and usual.kind in ("jsonl", "json") else None
    tree, counted = Tree(), set()
    held: deque[tuple[int, _Held | Skip]] = deque()
    held_bytes = 0

    def released(keep: int) -> Iterator[Readable | Skip]:
        nonlocal held_bytes
        while held_bytes > keep:
            size, first = held.popleft()
            held_bytes -= size
            yield first if isinstance(first, Skip) else _settled(first, tree)

    def described(member: Member) -> _Held | Skip | None:
        # Some Windows tools write backslashes. pathlib is too slow for millions of members.
        *folders, name = member.name.replace("\\", "/").split("/")
        folders = [folder for folder in folders if folder != "."]
        place, form = f"{source}, member {member.name}", format_of(name, stated)
        holds_lines = form and form.kind in ("jsonl", "json") and not name.startswith("._")
        if not (reads_hidden_lines and holds_lines) and (ignored := ignored_part([*folders, name])):
            if ignored in counted:  # a hidden folder counts once
                return None
            counted.add(ignored)
            return Skip(ignored[0], f"{source}, member {ignored[1]}")
        if (content := member.content) is None:
            return Skip(skips.REPEATED, place)
        if usual and not (format_of(name) or is_description(name)):
            form = usual
        opened = CopiedMember(content).open if member.size <= SMALL_BYTES else lambda: content

        def probe() -> bool | None:  # an archive in an archive is never opened
            return None if form and form.is_archive else has_keys(place, form, opened())

        file = TreeFile("/".join(folders), name, form, lambda: member.size, probe)
        return _Held(place, file, opened)

    try:
        for member in members:
            if isinstance(entry := described(member), _Held) and member.size:
                tree.add(entry.file)
            if entry:
                size = _MEMBER_COST + (member.size if isinstance(entry, _Held) else 0)
                held.append((size, entry))
                held_bytes += size
            # A large member is not copied. It is over this limit alone, so it is read at once.
            yield from released(SMALL_BYTES)
    except Exception:
        yield from released(0)
        raise
    yield from released(0)


def _settled(member: _Held, tree: Tree) -> Readable | Skip:
    treatment = tree.treatment_of(member.file)
    if isinstance(treatment, str):
        return Skip(treatment, member.place)
    if treatment and (treatment.is_archive or treatment.kind in ("parquet", "arrow")):
        message = f"{member.place} cannot be read inside an archive. Unpack it"
        return Skip(skips.UNSUPPORTED_FILE, member.place, message)
    return member.place, treatment, member.open()
