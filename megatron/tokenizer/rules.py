"""The rules by which a tokenizer splits text, as digests that two tokenizers are compared by."""

from typing import Any, NamedTuple

import orjson
import tokenizers
import xxhash

from megatron.tokenizer.serialized import SerializedTokenizer

RuleDigests = dict[str, list[str]]
"""Each rule's digest, followed by that of the rule in tokenizer.json where the two differ.

`AutoTokenizer` may rebuild a rule. The file alone and its folder still count as one tokenizer.
"""
# The vocabulary is compared apart, and these options leave the ids of known text as they are.
_IGNORED_MODEL_KEYS = ("vocab", "unk_token", "fuse_unk")
_NO_TOKEN = 2**32 - 1


class TokenizerRules(NamedTuple):
    parts: dict[str, str]
    added_tokens: list[list[Any]]
    """Each added token's id, text and matching flags."""

    @classmethod
    def of(cls, serialized: SerializedTokenizer) -> "TokenizerRules":
        spec = serialized.spec
        model = {
            k: v for k, v in serialized.whole_model().items() if v and k not in _IGNORED_MODEL_KEYS
        }
        if model["type"] == "Unigram":
            model["scores"] = [round(score, 5) for _, score in spec["model"]["vocab"]]
        parts = {
            "merges": model,
            "normalizer": serialized.normalizers,
            "pre-tokenizer": serialized.pre_tokenizers,
            "beginning and end tokens": surrounding_ids(serialized.backend),
        }
        flags = ["lstrip", "rstrip", "single_word", *["normalized"] * bool(parts["normalizer"])]
        added = [
            [token["id"], token["content"], *filter(token.get, flags)]
            for token in spec["added_tokens"]
        ]
        return cls({name: digest(part) for name, part in parts.items()}, sorted(added))

    def digests(self, size: int, ignored_token: str) -> dict[str, str]:
        """The digest of each rule. Added tokens count only below the id `size`."""
        added = [t for t in self.added_tokens if t[0] < size and t[1] != ignored_token]
        return self.parts | {"added tokens": digest(added)}


def differing_rules(one: RuleDigests, other: RuleDigests) -> list[str]:
    """The names of the rules that differ. Two libraries' tokenizers have none in common."""
    return [
        name
        for name in one
        if name in other and one[name][0] not in other[name] and other[name][0] not in one[name]
    ]


def surrounding_ids(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after every text."""
    text = backend.encode("", add_special_tokens=False)
    text.pad(1, pad_id=_NO_TOKEN)
    ids = backend.post_process(text).ids
    at = ids.index(_NO_TOKEN)
    return ids[:at], ids[at + 1 :]


def digest(value: Any) -> str:
    if not isinstance(value, bytes):
        value = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    return xxhash.xxh3_128_hexdigest(value)
