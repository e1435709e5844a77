"""A tokenizer folder as `AutoTokenizer` resolves it. Needs `transformers`, unless it is cached."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import tokenizers

from megatron.storage.atomic import replacing, user_cache
from megatron.tokenizer.hub import repository_of
from megatron.tokenizer.rules import TokenizerRules, digest
from megatron.tokenizer.serialized import SerializedTokenizer

CONFIG_FILE = "config.json"
_CACHE_FORMAT = 1


class Resolved(NamedTuple):
    tokenizer_json: str
    special_tokens: dict[str, Any]
    """`eos_token` and its like, with the defaults of the tokenizer's class."""
    rules_in_file: TokenizerRules | None
    """The rules of the folder's tokenizer.json, or of its vocabulary and merges, read alone."""


def resolve(
    folder: Path,
    files: Iterable[Path],
    default_class: str | None,
    overrides: dict[str, Any],
    read_alone: Callable[[], tokenizers.Tokenizer | None],
) -> Resolved:
    """Resolve a folder. The result is cached, since importing `transformers` takes seconds.

    `default_class` stands in for `AutoTokenizer` where the folder does not say what it holds.
    `overrides` replace settings, and must follow from the files.
    """
    contents = {path.name: digest(path.read_bytes()) for path in files}
    key = digest([_CACHE_FORMAT, version("transformers"), repository_of(folder), contents])
    cached = user_cache() / "auto_tokenizers" / f"{key}.json"
    with suppress(OSError, ValueError):
        text, special_tokens, rules = orjson.loads(cached.read_bytes())
        return Resolved(text, special_tokens, rules and TokenizerRules(*rules))
    theirs, alone = _load(folder, default_class, overrides), read_alone()
    if not isinstance(getattr(theirs, "backend_tokenizer", None), tokenizers.Tokenizer):
        raise ValueError(f"its class, {type(theirs).__name__}, does not run on `tokenizers`")
    special = {k: v for k, v in theirs.special_tokens_map.items() if isinstance(v, str)}
    resolved = Resolved(
        theirs.backend_tokenizer.to_str(),
        special,
        alone and TokenizerRules.of(SerializedTokenizer(alone)),
    )
    with suppress(OSError):  # a read-only home costs only time
        cached.parent.mkdir(parents=True, exist_ok=True)
        with replacing(cached) as scratch:
            scratch.write_bytes(orjson.dumps(resolved, default=list))
    return resolved


def _load(folder: Path, default_class: str | None, overrides: dict[str, Any]) -> Any:
    import transformers

    if default_class:
        return getattr(transformers, default_class).from_pretrained(folder, **overrides)
    # Mistral's own library is optional there, and does not run on `tokenizers`.
    options: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}
    if name := repository_of(folder):  # `transformers` corrects some repositories by name
        with suppress(OSError, ValueError):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config.name_or_path = name
            options["config"] = config
    return transformers.AutoTokenizer.from_pretrained(folder, **options | overrides)
