"""A model's stop tokens and sampling settings, as generation_config.json holds them."""

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.model_folder import GENERATION_FILE, ModelFolder
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.chat import end_of_turn_ids

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Models from before generation_config.json keep these in config.json.
_SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def read_generation_config(folder: ModelFolder, config: Keys) -> Keys:
    """The model's generation settings. `config` is the content of its config.json."""
    given = {key: value for key, value in config.items() if value is not None}
    if not folder.has(GENERATION_FILE):
        return {key: given[key] for key in (*SPECIAL_IDS, *_SAMPLING_KEYS) if key in given}
    generation = folder.read_json(GENERATION_FILE)
    if generation.get("eos_token_id") is None and "eos_token_id" in given:
        generation["eos_token_id"] = given["eos_token_id"]
    return generation


def stop_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[int]:
    """The ids that end a generated text. A trained run's include its template's end of turn."""
    given = checkpoint.generation.get("eos_token_id")
    ids = [*(given if isinstance(given, list) else [given]), *tokenizer.end_ids]
    if checkpoint.progress:
        ids += end_of_turn_ids(tokenizer)
    return list(dict.fromkeys(token for token in ids if isinstance(token, int)))
