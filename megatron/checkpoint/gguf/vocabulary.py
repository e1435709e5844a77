"""A tokenizer as GGUF keys: its tokens, merges, special ids and chat template.

A GGUF file holds no splitting rule, only the name of one that is built into llama.cpp. The name is
chosen here from the rule itself, so a newly trained vocabulary works as well as a published one.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson
from gguf import GGUFWriter, TokenType

from megatron.errors import UserError
from megatron.tokenizer import HuggingFaceTokenizer
from megatron.tokenizer.chat import ChatTemplate
from megatron.tokenizer.huggingface import token_named
from megatron.tokenizer.patterns import LLAMA_3, QWEN_2

_Json = dict[str, Any]
_BYTE_LEVEL = {
    (("GPT-2's pattern", "bytes"), False): "gpt-2",
    (("digits", "GPT-2's pattern", "bytes"), False): "smollm",
    ((LLAMA_3, "bytes"), True): "llama-bpe",
    ((LLAMA_3, "bytes"), False): "dbrx",
    ((QWEN_2, "bytes"), False): "qwen2",
}
"""llama.cpp's name for a tokenizer's `_steps`, and for whether it looks whole words up first."""
_SENTENCEPIECE = {
    ("leading space", "spaces"): True,
    ("leading space if absent", "spaces"): True,
    ("spaces",): False,
}
"""Whether llama.cpp must put a space before the text, by the tokenizer's `_steps`."""


def add_vocabulary(
    writer: GGUFWriter, tokenizer: HuggingFaceTokenizer, size: int, stops: Sequence[int]
) -> list[str]:
    """Add the first `size` tokens. Returns warnings about what llama.cpp will do differently."""
    tokenizer.tokenize_plain("")  # refuses a tokenizer whose rules need `transformers` to resolve
    spec = orjson.loads(tokenizer.backend.to_str())
    model = spec["model"]
    steps = (*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"]))
    merges = [
        pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", [])
    ]
    pieces = tokenizer.pieces()
    tokens = [pieces.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in pieces else TokenType.UNUSED for index in range(size)]
    if merges and (name := _BYTE_LEVEL.get((steps, bool(model.get("ignore_merges"))))):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    elif merges and model.get("byte_fallback") and steps in _SENTENCEPIECE:
        # llama.cpp merges into the token with the highest score first.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(_SENTENCEPIECE[steps])
        types = [
            TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else kind
            for token, kind in zip(tokens, types, strict=True)
        ]
    else:
        raise UserError(
            f"llama.cpp has no rule that splits text as the tokenizer {tokenizer.name} does "
            f"({', '.join([model['type'], *steps]):.400}). GGUF export takes byte-level BPE in the "
            "style of GPT-2, SmolLM2, Llama 3 or Qwen2, and SentencePiece BPE in the style of "
            "Llama 2. Export to a folder instead."
        )
    added = [token for token in spec["added_tokens"] if token["id"] < size]
    for token in added:
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    warnings = list(_add_special_tokens(writer, tokenizer, stops))
    if "leading space if absent" in steps:
        warnings.append(
            "llama.cpp puts a space before every text and after every special token, and this "
            "tokenizer does not always do so. Send token ids where prompts must match exactly"
        )
    if any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in added):
        warnings.append("llama.cpp ignores the added tokens' lstrip, rstrip and single_word flags")
    return warnings


def _add_special_tokens(
    writer: GGUFWriter, tokenizer: HuggingFaceTokenizer, stops: Sequence[int]
) -> Iterator[str]:
    backend, leading = tokenizer.backend, tokenizer.leading_ids
    if len(leading) > 1:
        raise UserError(
            f"the tokenizer {tokenizer.name} puts {len(leading)} tokens before a text, and "
            "llama.cpp puts at most one. Export to a folder instead."
        )
    named = backend.token_to_id(token_named(tokenizer.settings, "bos_token") or "")
    bos = leading[0] if leading else tokenizer.eod if named is None else named
    eos, *others = dict.fromkeys([*tokenizer.end_ids, *stops] or [tokenizer.eod])
    writer.add_bos_token_id(bos)
    # llama.cpp has one setting for chats and plain prompts. A chat model is served by its template.
    omits_bos = bool(leading and tokenizer.chat_settings) and _chat_omits(tokenizer, bos)
    writer.add_add_bos_token(bool(leading) and not omits_bos)
    writer.add_eos_token_id(eos)
    writer.add_add_eos_token(False)
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if others[2:]:
        yield f"a GGUF file names three stop tokens, so llama.cpp may not stop at {others[2:]}"
    if chat_settings := tokenizer.chat_settings:
        # llama.cpp gives a template only these two tokens. The others are set inside it.
        given = {"bos_token": backend.id_to_token(bos), "eos_token": backend.id_to_token(eos)}
        served = HuggingFaceTokenizer(tokenizer.name, backend, given, [])
        served.take_chat_template(chat_settings)
        template = served.settings["chat_template"]
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)
    if omits_bos:
        yield (
            f"the chat template does not begin with {backend.id_to_token(bos)}, so llama.cpp will "
            "not add that token. Write it yourself at the start of a prompt that is not a chat"
        )


def _chat_omits(tokenizer: HuggingFaceTokenizer, bos: int) -> bool:
    with suppress(UserError, ValueError):  # the template may refuse a plain conversation
        return ChatTemplate(tokenizer).prompt([{"role": "user", "content": "Hi"}])[:1] != [bos]
    return False


def _steps(spec: _Json | None) -> Iterator[str]:
    """Name what a normalizer or a pre-tokenizer does, so that two spellings of a rule are equal."""
    match spec:
        case None | {"type": "NFC"}:  # llama.cpp never normalizes, and most text is in NFC already
            pass
        case {"normalizers": sequence} | {"pretokenizers": sequence}:
            for step in sequence:
                yield from _steps(step)
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            yield from ["GPT-2's pattern"] * splits + ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            yield "digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} | {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }:
            yield pattern
        case {"type": "Prepend", "prepend": "\u2581"}:
            yield "leading space"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
            yield "spaces"
        case {"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": when}:
            yield from ["leading space if absent"] * (when != "never") + ["spaces"]
        case {"type": kind}:
            yield kind
