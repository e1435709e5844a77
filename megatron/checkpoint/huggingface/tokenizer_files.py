"""The tokenizer of an export, and the special ids that its configs repeat."""

from pathlib import Path
from typing import Any

from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.generation_config import SPECIAL_IDS
from megatron.errors import UserError
from megatron.tokenizer import HuggingFaceTokenizer

# With these, `transformers` rebuilds parts of tokenizer.json, and ids differ from training's.
_OVERRIDING_KEYS = ("add_bos_token", "add_eos_token", "add_prefix_space", "auto_map")


def write_tokenizer(
    folder: Path, tokenizer: HuggingFaceTokenizer, pad_token_id: int | None, overrides: Keys
) -> Keys:
    """Returns the values of `SPECIAL_IDS`."""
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
