"""The tokenizer types that run on the `tokenizers` library."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import tokenizers
from tokenizers import decoders, models

from megatron.config.data import TokenizerConfig, TokenizerType
from megatron.errors import UserError
from megatron.storage.atomic import user_cache
from megatron.tokenizer import auto, sentencepiece
from megatron.tokenizer.base import END_OF_TEXT, ArrayEncoder, Tokenizer, existing_file, loading
from megatron.tokenizer.bpe_training import byte_level_backend
from megatron.tokenizer.hub import HubRepository
from megatron.tokenizer.rules import RuleDigests, TokenizerRules, digest, surrounding_ids
from megatron.tokenizer.serialized import SerializedTokenizer

TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
ADDED_TOKENS_FILE = "added_tokens.json"
MERGES_FILE = "merges.txt"
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_SETTINGS_FILES = (SETTINGS_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE)
VOCABULARY_FILES = (TOKENIZER_FILE, "vocab.json", "vocab.txt", "tekken.json", "*.model")
_FILES_THAT_DECIDE_IDS = (*VOCABULARY_FILES, MERGES_FILE, *_SETTINGS_FILES, auto.CONFIG_FILE)
MODEL_FILES = (*_FILES_THAT_DECIDE_IDS, CHAT_TEMPLATE_FILE, _NAMED_TEMPLATES)
_OWN_KEY = "deepy"
"""Our key in a tokenizer_config.json. While its digest holds, tokenizer.json is final."""
_UNRESOLVED = {"digest": None}  # under `_OWN_KEY`, in a copy of files that are not final
_TOKEN_VARIABLE = re.compile(r"(?:bos|eos|unk|sep|pad|cls|mask)_token")
GPT2_MODEL = "openai-community/gpt2"
PADDING = "<|padding|>"
# A bare tokenizer.json does not say which token is its EOS. These are Llama's and Gemma's.
USUAL_EOS_TOKENS = ("<|end_of_text|>", "<eos>", "</s>")


class HuggingFaceTokenizer(Tokenizer):
    """A `tokenizers` object as `backend`, with its tokenizer_config.json as `settings`."""

    def __init__(
        self,
        name: str,
        backend: tokenizers.Tokenizer,
        settings: dict[str, Any],
        eod_candidates: Iterable[str | None],
        rules_in_file: TokenizerRules | None = None,
    ) -> None:
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self._serialized = SerializedTokenizer(backend)
        vocabulary = self._serialized.vocabulary
        eod_token = next((token for token in eod_candidates if token in vocabulary), None)
        eos_token = token_named(settings, "eos_token")
        self.backend = backend
        self._rules_in_file = rules_in_file
        self.settings = {key: value for key, value in settings.items() if key != _OWN_KEY}
        self.settings["eos_token"] = eos_token if eos_token in vocabulary else eod_token
        eod = None if eod_token is None else vocabulary[eod_token]
        super().__init__(name, max(vocabulary.values()) + 1, eod)

    @property
    def end_ids(self) -> list[int]:
        eos = self.settings["eos_token"]
        ids = [self.backend.token_to_id(eos) if eos else None, self._eod]
        return [token for token in dict.fromkeys(ids) if token is not None]

    @property
    def leading_ids(self) -> list[int]:
        return surrounding_ids(self.backend)[0]

    @property
    def added_ids(self) -> set[int]:
        return set(self.backend.get_added_tokens_decoder())

    def tokenize(self, text: str) -> list[int]:
        return self.backend.encode(text).ids

    def tokenize_plain(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def _batch_by_library(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts))]

    def array_encoder(self) -> ArrayEncoder:
        from megatron.tokenizer import accelerated  # pretraining has no use for it

        plain = ArrayEncoder(lambda text: np.array(self._batch_by_library([text])[0], np.uint32))
        return accelerated.for_hugging_face(plain, self._serialized)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self._serialized.vocabulary.items()}

    def rule_digests(self, size: int) -> RuleDigests:
        # GPT-2's vocabulary and merges are its tokenizer.json, but for this one added token.
        own, *others = (
            rules.digests(size, ignored_token=END_OF_TEXT)
            for rules in filter(None, (self._rules, self._rules_in_file))
        )
        return {name: [*dict.fromkeys(each[name] for each in (own, *others))] for name in own}

    @cached_property
    def _rules(self) -> TokenizerRules:
        return TokenizerRules.of(self._serialized)

    def inherit_settings(self, source: "HuggingFaceTokenizer") -> None:
        """Take a missing template, and a bare file's special tokens, from a model's tokenizer."""
        is_bare = self.settings.keys() <= {"eos_token", "chat_template"} and len(self.end_ids) < 2
        for key in ("bos_token", "eos_token", "pad_token", "unk_token") if is_bare else ():
            token = token_named(source.settings, key)
            if token and self.backend.token_to_id(token) is not None:
                self.settings[key] = token
        if not self.settings.get("chat_template"):
            self.take_chat_template(source.chat_settings)

    @property
    def chat_settings(self) -> dict[str, Any]:
        """The chat template and the special tokens that it names. Empty if there is no template."""
        if not (template := self.settings.get("chat_template")):
            return {}
        named = sorted(set(_TOKEN_VARIABLE.findall(str(template))))
        return {"chat_template": template} | {key: token_named(self.settings, key) for key in named}

    def take_chat_template(self, chat_settings: dict[str, Any]) -> None:
        """Use another tokenizer's template, so that it renders the same text as it did there.

        Special tokens that differ are set inside the template, since ours also end documents.
        """
        if not (template := chat_settings.get("chat_template")):
            return
        preamble = "".join(
            f"{{% set {key} = {json.dumps(token or '', ensure_ascii=False)} %}}\n"
            for key, token in chat_settings.items()
            if key != "chat_template" and token != token_named(self.settings, key)
        )
        if isinstance(template, list):
            template = [each | {"template": preamble + each["template"]} for each in template]
        elif isinstance(template, dict):
            template = {name: preamble + text for name, text in template.items()}
        else:
            template = preamble + template
        self.settings["chat_template"] = template

    def save(self, folder: Path) -> TokenizerConfig:
        self.write(folder, self.settings)
        return TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=".")

    def write(self, folder: Path, settings: dict[str, Any]) -> None:
        """Write tokenizer.json, and `settings` as tokenizer_config.json."""
        content = self._serialized.text
        own = {
            "digest": _digest_of_saved(content, settings),
            "end_of_document": None if self._eod is None else self.backend.id_to_token(self._eod),
            "rules_in_file": self._rules_in_file,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / TOKENIZER_FILE).write_bytes(content)
        (folder / SETTINGS_FILE).write_text(json.dumps(settings | {_OWN_KEY: own}, indent=2))


class UnresolvedTokenizer(HuggingFaceTokenizer):
    """A folder that needs `transformers`, on a host without it.

    Its vocabulary is known, which is enough to train from token files. Its rules are not, so it
    tokenizes no text, and it saves the folder's own files for `transformers` to resolve later.
    """

    def __init__(
        self, name: str, folder: Path, settings: dict[str, Any], added: Sequence[str], cause: str
    ) -> None:
        self.name, self._cause, self._has_padding = name, cause, bool(added)
        backend = _read_alone(folder)
        if not (backend or (folder / sentencepiece.SAVED_FILE).is_file()):
            self._refuse()
        backend = backend or _vocabulary_of_sentencepiece(folder)
        _add_listed_tokens(backend, folder, settings)
        backend.add_special_tokens(list(added))
        super().__init__(name, backend, settings, _eod_candidates(settings))
        self._files = {path.name: path.read_bytes() for path in _files_that_decide_ids(folder)}

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            f"the tokenizer {self.name} needs transformers to apply its folder's settings "
            f"({self._cause:.200}). Install transformers"
        )

    tokenize = tokenize_plain = tokenize_batch = array_encoder = write = _refuse

    def rule_digests(self, size: int) -> RuleDigests:
        has_rules = TOKENIZER_FILE in self._files or MERGES_FILE in self._files
        return super().rule_digests(size) if has_rules else {}

    def save(self, folder: Path) -> TokenizerConfig:
        settings = json.loads(self._files.get(SETTINGS_FILE, b"{}")) | {_OWN_KEY: _UNRESOLVED}
        if template := self.settings.get("chat_template"):
            settings["chat_template"] = template
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (self._files | {SETTINGS_FILE: json.dumps(settings).encode()}).items():
            (folder / name).write_bytes(content)
        kind: TokenizerType = "HFGPT2Tokenizer" if self._has_padding else "HFTokenizer"
        return TokenizerConfig(tokenizer_type=kind, vocab_file=".")


def token_named(settings: dict[str, Any], key: str) -> str | None:
    """The text of a setting such as `eos_token`."""
    token = settings.get(key)
    return token.get("content") if isinstance(token, dict) else token


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES)


def from_vocab_and_merges(vocab_file: str | None, merge_file: str | None) -> HuggingFaceTokenizer:
    vocab, merges = existing_file("vocab_file", vocab_file), existing_file("merge_file", merge_file)
    with loading(f"{vocab} with {merges}", "a GPT-2 vocabulary and its merges"):
        backend = byte_level_backend(models.BPE.from_file(str(vocab), str(merges)))
        return HuggingFaceTokenizer(str(vocab), backend, {}, [END_OF_TEXT, *USUAL_EOS_TOKENS])


def from_file_or_model(name: str | None) -> Tokenizer:
    """Load a tokenizer.json, a model's folder or a hub name."""
    if name is not None and not name.endswith(".json") and not Path(name).is_file():
        return from_model(name)
    path = existing_file("vocab_file", name)
    with loading(path, "a Hugging Face tokenizer.json"):
        # Settings beside a file of another name may belong to another tokenizer.
        settings = _read_settings(path.parent) if path.name == TOKENIZER_FILE else {}
        candidates = [END_OF_TEXT, token_named(settings, "eos_token"), *USUAL_EOS_TOKENS]
        backend = tokenizers.Tokenizer.from_file(str(path))
        return HuggingFaceTokenizer(str(path), backend, settings, candidates)


def from_model(name: str, added: Sequence[str] = ()) -> Tokenizer:
    with loading(name, "a Hugging Face model's folder or hub name"):
        folder = Path(name) if Path(name).is_dir() else _download(name)
        if not has_tokenizer(folder):
            raise UserError(f"vocab_file: {name} holds neither {TOKENIZER_FILE} nor a vocabulary")
        settings, rules_in_file, eod = _read_settings(folder), None, None
        if own := _saved_by_us(folder, settings):
            rules_in_file = own["rules_in_file"] and TokenizerRules(*own["rules_in_file"])
            eod = own["end_of_document"]
        if own or _needs_no_resolving(folder, settings):
            backend = _read_alone(folder)
        else:
            try:
                resolved = _resolve(folder, settings)
            except ImportError as error:
                return UnresolvedTokenizer(name, folder, settings, added, str(error).strip())
            backend = tokenizers.Tokenizer.from_str(resolved.tokenizer_json)
            settings, rules_in_file = settings | resolved.special_tokens, resolved.rules_in_file
        if backend is None:
            return sentencepiece.SentencePieceTokenizer(str(folder / sentencepiece.SAVED_FILE))
        backend.add_special_tokens(list(added))
        candidates = [eod, *_eod_candidates(settings)]
        return HuggingFaceTokenizer(name, backend, settings, candidates, rules_in_file)


def _eod_candidates(settings: dict[str, Any]) -> list[str | None]:
    return [token_named(settings, "eos_token"), END_OF_TEXT, *USUAL_EOS_TOKENS]


def _download(name: str) -> Path:
    if name.startswith((".", "/")):
        raise FileNotFoundError("there is no such folder")
    repository = HubRepository(name)
    repository.fetch(MODEL_FILES)
    return repository.path


def _saved_by_us(folder: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The record that `write` left, unless the files have changed since."""
    own = settings.get(_OWN_KEY)
    if not (own and (folder / TOKENIZER_FILE).is_file()) or (folder / ADDED_TOKENS_FILE).exists():
        return None
    found = _digest_of_saved((folder / TOKENIZER_FILE).read_bytes(), settings)
    return own if own["digest"] == found else None


def _digest_of_saved(tokenizer_json: bytes, settings: dict[str, Any]) -> str:
    deciding = {k: v for k, v in settings.items() if k not in (_OWN_KEY, "chat_template")}
    return digest(tokenizer_json + json.dumps(deciding, sort_keys=True).encode())


def _needs_no_resolving(folder: Path, settings: dict[str, Any]) -> bool:
    """Whether the folder has no settings to apply, or we wrote it before there was `_OWN_KEY`."""
    if settings.get(_OWN_KEY) == _UNRESOLVED:
        return False
    if (folder / ".deepy_export.json").is_file() and _OWN_KEY not in settings:
        return True
    if (folder.parent / "manifest.json").is_file() and folder.name == "tokenizer":
        return True
    if folder.parent == (user_cache() / "tokenizers").absolute():  # a remote checkpoint's copy
        return True
    is_whole = (folder / TOKENIZER_FILE).is_file() or not (folder / auto.CONFIG_FILE).is_file()
    return is_whole and not _has_settings(folder)


def _has_settings(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SETTINGS_FILES)


def _resolve(folder: Path, settings: dict[str, Any]) -> auto.Resolved:
    is_tiktoken = (folder / "tiktoken.model").is_file() and not (folder / TOKENIZER_FILE).is_file()
    if is_tiktoken and settings.get("auto_map"):  # Kimi's, which `transformers` splits as Llama 3
        raise UserError(
            f"the tokenizer in {folder} splits text by a pattern in its own code, which deepy does "
            f"not run. Set tokenizer_type: HFTokenizer, and vocab_file to a {TOKENIZER_FILE} that "
            "was converted with that pattern."
        )
    default_class = None
    if not (settings.get("tokenizer_class") or (folder / auto.CONFIG_FILE).is_file()):
        is_gpt2 = (folder / MERGES_FILE).is_file() and not (folder / TOKENIZER_FILE).is_file()
        default_class = "GPT2TokenizerFast" if is_gpt2 else "PreTrainedTokenizerFast"
    untyped = {  # `transformers` refuses these here, though it writes them so in other files
        key: token_named(settings, key)
        for key, value in _read_json(folder / SETTINGS_FILE).items()
        if key.endswith("_token") and isinstance(value, dict) and "__type" not in value
    }
    files = _files_that_decide_ids(folder)
    return auto.resolve(folder, files, default_class, untyped, partial(_read_alone, folder))


def _files_that_decide_ids(folder: Path) -> list[Path]:
    return [path for pattern in _FILES_THAT_DECIDE_IDS for path in folder.glob(pattern)]


def _read_alone(folder: Path) -> tokenizers.Tokenizer | None:
    """The folder's tokenizer.json, or its vocabulary and merges, with no settings applied."""
    if (folder / TOKENIZER_FILE).is_file():
        return tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    if not (folder / MERGES_FILE).is_file():
        return None
    backend = from_vocab_and_merges(str(folder / "vocab.json"), str(folder / MERGES_FILE)).backend
    if backend.token_to_id(END_OF_TEXT) is not None or not _has_settings(folder):
        backend.add_special_tokens([END_OF_TEXT])
    return backend


def _vocabulary_of_sentencepiece(folder: Path) -> tokenizers.Tokenizer:
    pieces = sentencepiece.SentencePieceTokenizer(str(folder / sentencepiece.SAVED_FILE)).pieces()
    backend = tokenizers.Tokenizer(models.BPE({text: id_ for id_, text in pieces.items()}, []))
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return backend


def _add_listed_tokens(
    backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]
) -> None:
    """Complete the vocabulary, so that it is that of token files made with `transformers`."""
    listed = {
        id_: {"content": text} for text, id_ in _read_json(folder / ADDED_TOKENS_FILE).items()
    }
    listed |= {int(id_): token for id_, token in settings.get("added_tokens_decoder", {}).items()}
    for _, token in sorted(listed.items()):
        flags = {key: value for key, value in token.items() if key != "__type"}
        backend.add_tokens([tokenizers.AddedToken(**flags)])


def _read_settings(folder: Path) -> dict[str, Any]:
    """Read the settings, parts of which some releases of `transformers` keep in separate files."""
    settings = _read_json(folder / SPECIAL_TOKENS_FILE) | _read_json(folder / SETTINGS_FILE)
    files = {"default": folder / CHAT_TEMPLATE_FILE}
    files |= {path.stem: path for path in sorted(folder.glob(_NAMED_TEMPLATES))}
    named = {name: path.read_text("utf-8-sig") for name, path in files.items() if path.is_file()}
    if named.keys() == {"default"}:
        settings["chat_template"] = named["default"]
    elif named:
        settings["chat_template"] = [{"name": k, "template": v} for k, v in named.items()]
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    with loading(path, "JSON"):
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
