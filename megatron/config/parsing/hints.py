"""What to say about a key that is unknown, or that looks like a setting and is none."""

from collections.abc import Iterable
from difflib import SequenceMatcher

from megatron.config.parsing.neox_keys import NEEDS_CONVERTING, RENAMED
from megatron.config.section import Section

_SAME_WORD = 0.75  # "layres" and "layers" reach it; "eval" and "valid" do not


def advice_for(key: str, known: Iterable[str]) -> str:
    """The key's counterpart, or the key that it misspells. Merely similar names are no hint."""
    if key in NEEDS_CONVERTING:
        return f"{NEEDS_CONVERTING[key]}."
    meant = RENAMED.get(key) or _nearest(key, known)
    return f"Did you mean {meant}?" if meant else "docs/config-keys.md lists the keys."


def advice_in_block(key: str, blocks: Iterable[type[Section]]) -> str:
    """The entry that `key` misspells, or all that its block takes."""
    known = [*dict.fromkeys(name for block in blocks for name in block.model_fields)]
    meant = _nearest(key, known)
    return f"Did you mean {meant}?" if meant else f"This block takes {', '.join(known)}."


def _nearest(key: str, known: Iterable[str]) -> str | None:
    spellings = (name for name in known if _misspells(key[:100], name))
    return max(spellings, key=lambda name: _likeness(key, name), default=None)


def _misspells(key: str, name: str) -> bool:
    typed, words = key.split("_"), name.split("_")
    if "".join(typed) == "".join(words) or sorted(typed) == sorted(words):
        return True
    return len(typed) == len(words) and min(map(_likeness, typed, words)) >= _SAME_WORD


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()
