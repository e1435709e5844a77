"""A JSON array, as JSON Lines. Only one item at a time has to fit in memory.

The `json` module finds the end of each item. ijson would refuse NaN, which Python writes, and
would turn half of a surrogate pair into a question mark.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import IO

from megatron.preprocessing import skips
from megatron.preprocessing.skips import Skip, too_large

OPENING = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
WINDOW_CHARACTERS = 1 << 19
_SPACE = re.compile(r"[ \t\n]*")
_LONGEST_LITERAL = len(r"\ud83d\ude00")


class _Window:
    """The unread part of a text, as far as it has been loaded."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._file = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        self.text, self.at, self.lines_before = "", 0, 0

    def extend(self) -> bool:
        """Drop what was read, and at least double the rest. False at the end of the file."""
        more = self._file.read(max(WINDOW_CHARACTERS, len(self.text) - self.at))
        if more:
            self.lines_before += self.text.count("\n", 0, self.at)
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """Move past white space, and return the next character, or "" at the end of the file."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.extend():
                return self.text[self.at : self.at + 1]

    def expect(self, characters: str) -> str:
        if not (found := self.peek()) or found not in characters:
            wanted = " or ".join(map(repr, characters))
            raise json.JSONDecodeError(f"Expecting {wanted}", self.text, self.at)
        self.at += 1
        return found


def items_as_json(source: str, stream: IO[bytes], max_mib: int) -> Iterator[bytes | Skip]:
    """Yield each item as one line. Nothing can be read past a syntax error."""
    window, number = _Window(stream), 1
    decode = json.JSONDecoder(parse_int=str).raw_decode
    try:
        window.expect("[")
        separator = window.expect("]") if window.peek() == "]" else ","
        while separator == "," and window.peek():
            try:
                end = decode(window.text, window.at)[1]
                if end + _LONGEST_LITERAL > len(window.text) and window.extend():
                    continue  # a number may go on
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated")
                if not is_cut and error.pos + _LONGEST_LITERAL < len(window.text):
                    raise
                if len(window.text) - window.at > max_mib << 21:
                    place = f"{source}, item {number} and all after it"
                    yield Skip(skips.CORRUPT, place, too_large(place, max_mib))
                    return
                if window.extend():
                    continue
                raise
            # Inside a JSON string, a line break is always escaped.
            yield window.text[window.at : end].replace("\n", " ").encode(errors="surrogateescape")
            window.at, number = end, number + 1
            separator = window.expect(",]")
        if separator == ",":
            window.expect("{")
        if window.peek():
            raise json.JSONDecodeError("More follows the array's end", window.text, window.at)
    except json.JSONDecodeError as error:
        place = f"{source}, line {window.lines_before + error.lineno}"
        problem = f"the JSON array is broken or cut short at item {number} ({error.msg})"
        yield Skip(skips.CORRUPT, place, f"{place}: {problem}. Fix it")
