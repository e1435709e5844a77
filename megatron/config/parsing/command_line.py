"""From the command line of `deepy.py`, or of a script that it starts, to `Settings`."""

import argparse
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from megatron.config.parsing.cooldown import with_cooldown
from megatron.config.parsing.reader import read_files, with_assignments
from megatron.config.parsing.settings import Settings, normalise
from megatron.config.plugins import PLUGINS
from megatron.errors import UserError
from megatron.installation import shipped_configs
from megatron.runtime import launch_arguments
from megatron.runtime.flags import KEY_FLAGS, config_parser

_ENDINGS = (".yml", ".yaml", ".json")


def settings_from(
    arguments: argparse.Namespace, before_plugins: Callable[[Settings], None] = lambda _: None
) -> Settings:
    """Read the parsed command line. `before_plugins` may refuse it before plugins are imported."""
    # Files may follow `--set key=value`, which takes every word up to the next flag.
    for group in arguments.set:
        _refuse_repeated_keys(group)
    words = list(chain.from_iterable(arguments.set))
    assignments = [word for word in words if not _is_file_name(word)]
    names = [*arguments.configs, *filter(_is_file_name, words)]
    flags = {key: value for key in KEY_FLAGS if (value := getattr(arguments, key)) is not None}
    # The plugins come first, since their keys' types decide how the other values are read.
    plugins = [word for word in assignments if normalise(word).startswith(f"{PLUGINS}=")]
    first = with_assignments(Settings().updated(flags, "the command line"), plugins)
    paths = [_config_path(arguments.conf_dir, name) for name in names]

    def completed(settings: Settings) -> Settings:
        return with_cooldown(with_assignments(settings, assignments))

    return completed(
        read_files(paths, overriding=first, before_plugins=lambda s: before_plugins(completed(s)))
    )


def parse_settings(argv: Sequence[str] | None) -> Settings:
    words, given = list(sys.argv[1:] if argv is None else argv), launch_arguments.received
    if given and words == given.arguments:
        settings = Settings(given.values, given.origins)
        settings.load_plugins()
        return settings
    return settings_from(config_parser().parse_intermixed_args(words))


def changed_by_script(settings: Settings, values: Mapping[str, Any] | None) -> Settings:
    """Apply a script's values, which override all but what `--debug` forces."""
    forced = launch_arguments.received.forced if launch_arguments.received else {}
    settings = settings.updated(values or {}, "the script").updated(forced, "--debug")
    settings.load_plugins()
    return settings


def _refuse_repeated_keys(words: Sequence[str]) -> None:
    """Refuse a key given twice in one `--set`. A later `--set` overrides an earlier one."""
    values: dict[str, str] = {}
    for path, equals, value in (word.partition("=") for word in words):
        key = normalise(path.strip())
        if equals and values.setdefault(key, value) != value:
            raise UserError(
                f"{key} is set twice in one --set. Remove one, or give the second its own --set."
            )


def _is_file_name(word: str) -> bool:
    return "=" not in word and bool(word.lower().endswith(_ENDINGS) or _shipped(word))


def _config_path(folder: str, name: str) -> Path:
    """A config's file. Only a bare name means a shipped config, so none hides a missing file."""
    path = Path(folder, name if name.lower().endswith(_ENDINGS) else f"{name}.yml")
    if os.path.lexists(path) or not (namesake := _shipped(path.stem)):
        return path
    if folder or name != path.stem:
        raise UserError(
            f"cannot read the config file {path}: there is no such file. For the one that comes "
            f"with deepy, write {namesake.stem} alone, with no folder or extension."
        )
    return namesake


def _shipped(name: str) -> Path | None:
    return {key.lower(): path for key, path in shipped_configs().items()}.get(name.lower())
