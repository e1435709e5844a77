"""The config files that GPT-NeoX copies into a checkpoint."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron.config import (
    ModelConfig,
    OptimConfig,
    PrecisionConfig,
    Settings,
    TokenizerConfig,
    TrainingConfig,
    build_section,
    read_files,
)
from megatron.errors import UserError

_SECTIONS = (ModelConfig, TokenizerConfig, TrainingConfig, OptimConfig, PrecisionConfig)


def stored_settings(folder: Path) -> dict[str, Any]:
    """The keys of each section that is valid today. The files may come from any release or fork."""
    try:
        settings = read_files(sorted(folder.glob("configs/*")), as_neox=True)
    except UserError:
        return {}
    values: dict[str, Any] = {}
    for section in _SECTIONS:
        with suppress(UserError):
            build_section(section, settings)
            values |= {k: v for k, v in settings.values.items() if k in section.model_fields}
    return values


def stored_tokenizer(values: dict[str, Any]) -> TokenizerConfig | None:
    """The tokenizer that the stored keys name, if its files are on this host."""
    config = build_section(TokenizerConfig, Settings(values))
    files = [name for name in (config.vocab_file, config.merge_file) if name]
    is_named = bool(values.get("tokenizer_type") or files)
    return config if is_named and all(Path(name).exists() for name in files) else None
