"""Texts on which tokenizers' implementations tend to differ."""

import random
import sys

from hypothesis import strategies as st

from megatron.tokenizer import END_OF_TEXT

FRAGMENTS = [
    *"ab1 \n\r\t\0\x04\x0b\x1c\x85\xa0\u2000\u2028\u3000\ufeff!/'<>\xb2\u0663\u65e5\U0001f600",
    *["'s", "'S", "'ll", "'\u017f", "   ", "1234", "\r\n", "aaaaa", "abab", "x" * 70],
    *[END_OF_TEXT, "<|padding|>", "<|endoftext", "<K>", "<\u212a>", "\u0338", "e\u0301", "\xe9"],
    # Letters of Unicode 17, marks newer than the normalizer's tables, and Hangul that composes.
    *["\u088f", "\U00010940", "\u1df6\u0334", "\U00011935\U00011930", "\u1100\u1161"],
    # Cases, a letter that lost its case, a sign that joins a space, and spaces in other forms.
    *["A", "Ab", "\u0416", "\u01c5", "\u0295", "\u0600", "\u2581", "\xb4", " " * 19, "\n\n"],
    *["<s>", "</s>", "<unk>", "<mask>", "[SEP]", "<0x41>", "> </", "{", "}", "``", "---", "000"],
    *".,_(",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8")).map("".join)
TRIPLES = [first + second + first for first in FRAGMENTS for second in FRAGMENTS]
HUGE_WORDS = ["a" * 70_000, f"a{' ' * 5000}b", "ab.-" * 20_000, "\n" * 5000, "\u65e5" * 9000]


def drawn(count, most_fragments, fragments=FRAGMENTS):
    draw = random.Random(0)
    return ["".join(draw.choices(fragments, k=n % most_fragments)) for n in range(count)]


def every_character():
    # Unicode has assigned nothing in planes 4 to 13, and 15 and 16 are for private use.
    points = [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE0200), sys.maxunicode]
    return [f"a{c} {c}1'{c}\u0301A{c}Ab!{c}" for c in map(chr, points)]


def assert_same_ids(encoder, encode, texts):
    for text, ids in zip(texts, encoder.batch(texts), strict=True):
        assert ids.tolist() == encode(text), ascii(text[:200])


def assert_same_offsets(encoder, backend, texts):
    """Most texts must have offsets, and those of `tokenizers` once widened to whole characters."""
    found = {text: offsets for text in texts if (offsets := encoder.with_offsets(text))}
    assert len(found) > len(texts) / 3
    for text, (ids, starts, ends) in found.items():
        character_at = [n for n, character in enumerate(text) for _ in character.encode()]
        spans = [
            (character_at[a], character_at[b - 1] + 1) for a, b in zip(starts, ends, strict=True)
        ]
        expected = backend.encode(text, add_special_tokens=False)
        assert (ids.tolist(), spans) == (expected.ids, expected.offsets), ascii(text)
