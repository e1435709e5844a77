"""A model's folder or cached Hub repository, and the generation settings that it holds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.checkpoint.base import Checkpoint
from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.config import Config
from megatron.errors import UserError
from megatron.mpu.consistency_checks import first_difference
from megatron.tokenizer import Tokenizer, huggingface
from megatron.tokenizer.auto import CONFIG_FILE
from megatron.tokenizer.chat import end_of_turn_ids
from megatron.tokenizer.hub import HubRepository, commit_of

GENERATION_FILE = "generation_config.json"
SAFETENSORS_FILE = "model.safetensors"
PICKLE_FILE = "pytorch_model.bin"
POOLING_FILE = "1_Pooling/config.json"
INDEX_SUFFIX = ".index.json"
_SMALL_FILES = (
    CONFIG_FILE,
    GENERATION_FILE,
    POOLING_FILE,
    SAFETENSORS_FILE + INDEX_SUFFIX,
    PICKLE_FILE + INDEX_SUFFIX,
    *huggingface.MODEL_FILES,
)
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Models from before generation_config.json keep these in config.json.
_SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def write_json(path: Path, content: dict[str, Any] | list[Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


class ModelFolder:
    """A model's folder or Hub repository. Weights are downloaded only when they are asked for."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._hub = None if Path(location).is_dir() else HubRepository(location)
        self.path = self._hub.path if self._hub else Path(location)
        self.fetch(_SMALL_FILES)

    @property
    def origin(self) -> tuple[str, str | None]:
        """The name and the revision by which `transformers` finds it, from any folder."""
        hub = self._hub
        return (hub.name, hub.revision) if hub else (str(self.path.resolve()), None)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def fetch(self, names: Sequence[str]) -> None:
        """Download those of the files that the repository has and the cache lacks."""
        if self._hub:
            self._hub.fetch(names)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise self.corrupt(name, f"it cannot be read: {error}") from None
        if not isinstance(content, dict):
            raise self.corrupt(name, "it holds no JSON object")
        return content

    def corrupt(self, name: str, reason: str) -> UserError:
        return UserError(
            f"{self.path / name} is missing or corrupt: {reason}. Copy or download it again."
        )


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


def check_same_commit(config: Config) -> None:
    """Check on all ranks that their hosts read one commit. A branch may move, or a cache be old."""
    names = [config.checkpoint.load, config.tokenizer.vocab_file]
    if difference := first_difference(list(map(commit_of, names))):
        rank, first, other = difference
        for name, ours, theirs in zip(names, first, other, strict=True):
            if ours and theirs and ours != theirs:
                raise UserError(
                    f"{name} is commit {ours} for rank 0, but {theirs} for rank {rank}. Name one "
                    "commit, as owner/name@commit, or give the hosts one HF_HOME."
                )
