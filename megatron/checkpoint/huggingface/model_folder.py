"""A model's files: a folder here, or a hub repository as the local cache holds it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.errors import UserError
from megatron.tokenizer import huggingface
from megatron.tokenizer.auto import CONFIG_FILE
from megatron.tokenizer.hub import HubRepository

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
        return (
            (self._hub.name, self._hub.revision) if self._hub else (str(self.path.resolve()), None)
        )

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
