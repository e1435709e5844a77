"""A check for mistyped paths that runs before PyTorch has loaded.

The file's own reader gives the error message, and is imported only if the file is missing.
"""

from os.path import exists

from megatron.config import Settings, TrainingConfig, build_section
from megatron.config.data import SPLITS, DataConfig, TokenizerConfig
from megatron.config.task import objective_in


def check_training_files(settings: Settings) -> None:
    """Raise `UserError` for a missing tokenizer or token file, on a host that will run ranks."""
    _check_tokenizer(build_section(TokenizerConfig, settings))
    data, default = build_section(DataConfig, settings), objective_in(settings.values).data_source
    if (data.data_source.type if data.data_source else default) == "token_files":
        _check_token_files(data, evaluates=build_section(TrainingConfig, settings).eval_iters > 0)


def _check_tokenizer(config: TokenizerConfig) -> None:
    """Check local files only. Other names may be on the Hugging Face Hub."""
    name = config.vocab_file or ""
    files: dict[str, list[str | None]] = {
        "GPT2BPETokenizer": [name, config.merge_file],
        "SPMTokenizer": [name],
        "HFTokenizer": [name] if name.endswith(".json") or name.startswith("/") else [],
    }
    if not all(map(exists, filter(None, files.get(config.tokenizer_type, [])))):
        from megatron.tokenizer import build_tokenizer

        build_tokenizer(config)


def _check_token_files(data: DataConfig, evaluates: bool) -> None:
    named = {"data_path": [data.data_path] if data.data_path else []}
    for split in SPLITS if evaluates else SPLITS[:1]:
        named[f"{split}_data_paths"] = data.paths(split) + data.label_paths(split)
    for key, prefixes in named.items():
        for prefix in prefixes:
            # A file of that very name may hold examples, for a task that `load` sets.
            if not any(map(exists, [f"{prefix}.idx", prefix])):
                from megatron.data import TokenFile
                from megatron.data.corpora import blaming

                with blaming(key):
                    TokenFile(prefix)
