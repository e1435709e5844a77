"""The files that a config is read from and names, none of which a command may replace."""

import re
from pathlib import Path

from megatron.config.parsing.settings import Settings

_FILE_KEYS = ("vocab_file", "merge_file", "hostfile", "sample_input_file", "plugins", "hf_config")
_DATA_KEY = re.compile(r"data_path|\w+_data_paths")
_TOKEN_FILE_ENDINGS = ("", ".bin", ".idx", ".meta.json", ".index", ".loss", ".metadata")


def config_inputs(settings: Settings) -> list[Path]:
    origins = (re.fullmatch(r"(.+):\d+", origin) for origin in settings.origins.values())
    names = {origin[1] for origin in origins if origin}
    for key, value in settings.values.items():
        named = [name for name in (value if isinstance(value, list) else [value]) if name]
        if key in _FILE_KEYS:
            names.update(map(str, named))
        elif _DATA_KEY.fullmatch(key):
            names.update(f"{name}{ending}" for name in named for ending in _TOKEN_FILE_ENDINGS)
    return sorted(map(Path, names))
