"""Converting a tokenizer to the `tokenizers` library, and writing it for `AutoTokenizer`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.model_folder import SPECIAL_IDS
from megatron.errors import UserError, import_optional
from megatron.tokenizer import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.base import every_merge, spell_bytes
from megatron.tokenizer.sentencepiece import SentencePieceTokenizer
from megatron.tokenizer.tiktoken import TiktokenTokenizer

# With these, `transformers` rebuilds parts of tokenizer.json, and ids differ from training's.
_OVERRIDING_KEYS = ("add_bos_token", "add_eos_token", "add_prefix_space", "auto_map")
_SPACE = "\u2581"
_PROBES = (
    "The quick brown fox doesn't jump over 12345 lazy dogs.",
    "  def f(x):\n\n\treturn  x ** 2  ",
    "na\xefve \ufb01ne \u65e5\u672c\u8a9e \U0001f600",
)


def as_huggingface(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """Convert a tokenizer, and refuse the result if its ids differ on some sample texts."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    if isinstance(tokenizer, SentencePieceTokenizer):
        backend = _from_sentencepiece(tokenizer.model.serialized_model_proto())
    elif isinstance(tokenizer, TiktokenTokenizer):
        encoding = tokenizer.encoding
        backend = _from_ranks(
            encoding._mergeable_ranks, encoding._special_tokens, encoding._pat_str
        )
    else:
        backend = _from_ranks({bytes([byte]): byte for byte in range(1, 256)}, {"\0": 0}, ".+")
    for text in _PROBES:
        if backend.encode(text).ids != tokenizer.tokenize(text):
            raise UserError(f"{tokenizer.name} has no tokenizer.json that gives the same ids")
    return HuggingFaceTokenizer(tokenizer.name, backend, {}, [backend.id_to_token(tokenizer.eod)])


def _from_ranks(
    ranks: Mapping[bytes, int], special_tokens: Mapping[str, int], pattern: str
) -> tokenizers.Tokenizer:
    in_order = sorted(ranks, key=ranks.__getitem__)
    vocabulary = {spell_bytes(piece): ranks[piece] for piece in in_order}
    model = models.BPE(
        vocabulary | dict(special_tokens), every_merge(vocabulary), ignore_merges=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_for_oniguruma(pattern)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    return backend


def _for_oniguruma(pattern: str) -> str:
    """Rewrite a regex for Oniguruma, where `{1,3}+` is not possessive and `$` ends each line."""
    return re.sub(r"(\{\d+,\d+\})\+", r"\1", pattern).replace("+$", r"+\z")


def _from_sentencepiece(serialized: bytes) -> tokenizers.Tokenizer:
    schema = import_optional(
        "sentencepiece.sentencepiece_model_pb2", "Exporting an SPMTokenizer", "sentencepiece"
    )
    proto = schema.ModelProto.FromString(serialized)
    trained, kinds = proto.trainer_spec, schema.ModelProto.SentencePiece

    def pieces_of(*wanted: int) -> list[str]:
        by_score = sorted(proto.pieces, key=lambda piece: -piece.score)
        return [piece.piece for piece in by_score if piece.type in wanted]

    model: models.Model
    if trained.model_type == trained.BPE:
        model = models.BPE(
            {piece.piece: index for index, piece in enumerate(proto.pieces)},
            every_merge(pieces_of(kinds.NORMAL)),
            unk_token=trained.unk_piece,
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
            ignore_merges=True,
        )
    else:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        model = models.Unigram(scores, trained.unk_id, trained.byte_fallback)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = _sentencepiece_normalizer(proto.normalizer_spec)
    symbols = sorted(pieces_of(kinds.USER_DEFINED), key=len, reverse=True)
    if symbols and trained.model_type == trained.BPE:  # no merge makes these
        pattern = Regex("|".join(map(re.escape, symbols)))
        backend.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(proto.normalizer_spec.add_dummy_prefix)),
        ]
    )
    controls = pieces_of(kinds.CONTROL, kinds.UNKNOWN)
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in controls])
    return backend


def _sentencepiece_normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])


def write_tokenizer(
    folder: Path, tokenizer: HuggingFaceTokenizer, pad_token_id: int | None, overrides: Keys
) -> Keys:
    """Write the tokenizer's files, and return the values of `SPECIAL_IDS`."""
    backend = tokenizer.backend
    settings = {
        key: _as_text(value)
        for key, value in tokenizer.settings.items()
        if key not in _OVERRIDING_KEYS
    }
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    # Where the tokenizer puts nothing in front, a document followed the end of another.
    first = [*tokenizer.leading_ids, tokenizer.eod][0]
    if "bos_token" not in tokenizer.chat_settings:  # or the template would start to write it
        settings.setdefault("bos_token", backend.id_to_token(first))
    if pad_token_id is not None:
        if pad_token_id not in backend.get_vocab().values():
            raise UserError(f"--pad-token-id must be an id from 0 to {tokenizer.vocab_size - 1}")
        settings["pad_token"] = backend.id_to_token(pad_token_id)
    tokenizer.write(folder, settings | overrides)
    tokens = {key: settings.get(key.removesuffix("_id")) for key in SPECIAL_IDS}
    return {key: backend.token_to_id(token) if token else None for key, token in tokens.items()}


def _as_text(setting: Any) -> Any:
    """Special tokens as strings, which every release reads. tokenizer.json has their flags."""
    if isinstance(setting, list):
        return [_as_text(entry) for entry in setting]
    return setting.get("content", setting) if isinstance(setting, dict) else setting
