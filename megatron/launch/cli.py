"""The `deepy` command.

The help imports no config types, and PyTorch is imported only once the config is known to be valid.
"""

import argparse
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from megatron.errors import UserError, exit_on_closed_pipe, exit_on_user_error
from megatron.installation import VERSION
from megatron.launch.commands import COMMANDS, GROUPS, TOOLS, USERS_SCRIPT, Command, Tool
from megatron.launch.entry import PACKAGE_PARENT
from megatron.runtime.flags import config_parser

if TYPE_CHECKING:
    from megatron.config import Settings

_SCRIPTS = ("train", "generate", "predict", "eval")
_DEBUG = "--debug"
_EPILOG = """\
`deepy COMMAND --help` explains a command and its flags.
A Python file can take the place of COMMAND, as in GPT-NeoX:
  deepy train.py model.yml data.yml
  deepy my_script.py model.yml data.yml"""


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    is_debugging = _DEBUG in words
    rest = [word for word in words if word != _DEBUG]
    with exit_on_user_error(), exit_on_closed_pipe():
        if words and words[0] in TOOLS:
            sys.argv = [f"deepy {words[0]}", *words[1:]]  # argparse's messages show the first
            resolve_name(TOOLS[words[0]].main)(words[1:])
        elif rest and not rest[0].startswith("-"):
            _run_with_config(rest[0], rest[1:], is_debugging)
        else:
            _print_usage(rest)


def _print_usage(words: list[str]) -> None:
    entries: dict[str, Command | Tool] = {**COMMANDS, **TOOLS}
    width = max(map(len, entries))
    groups = (
        "\n".join([f"{title}:", *(f"  {name:<{width}}  {entries[name].summary}" for name in names)])
        for title, names in GROUPS.items()
    )
    parser = argparse.ArgumentParser(
        "deepy",
        usage="deepy COMMAND [CONFIG ...] [options]",
        description="\n\n".join(["Train language models, on one CPU or on many GPUs.", *groups]),
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"deepy {VERSION}")
    parser.parse_known_args(words or ["--help"])
    parser.error("name the command first, as in: deepy train model.yml data.yml")


def _run_with_config(script: str, arguments: list[str], is_debugging: bool) -> None:
    name = _command_name(script)
    command = COMMANDS.get(name, USERS_SCRIPT)
    parser = config_parser(f"deepy {script}", command.description)
    debugging = "run in one process, with pdb available, and write no checkpoint or log"
    parser.add_argument(_DEBUG, action="store_true", help=debugging)
    flags = command.options.items()
    keys = [parser.add_argument(flag, **keywords).dest for flag, keywords in flags]
    parsed = parser.parse_intermixed_args(arguments)
    options = {key: getattr(parsed, key) for key in keys}
    settings = _checked_settings(command, parsed)
    if command.before_launch and not resolve_name(command.before_launch)(settings, options):
        return
    if not command.on_ranks:
        command.run(settings, options)
    elif is_debugging:
        from megatron.launch.debug import debug

        debug(name, arguments, settings, options)
    else:
        from megatron.launch.job import launch

        sys.exit(launch(name, arguments, settings, options))


def _command_name(script: str) -> str:
    """A key of `COMMANDS`, or the absolute path of a user's own file."""
    path = Path(script)
    if script in COMMANDS and script not in _SCRIPTS:
        return script
    if path.stem in _SCRIPTS and (
        path.resolve() == Path(PACKAGE_PARENT, path.name).resolve()
        or (script in (path.name, path.stem) and not path.is_file())
    ):
        return path.stem
    if path.suffix.lower() in (".yml", ".yaml"):
        raise UserError(f"name the command before the config, as in: deepy train {script}")
    if not path.is_file():
        nearest = get_close_matches(path.stem, [*COMMANDS, *TOOLS], n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else "`deepy --help` lists the commands."
        raise UserError(f"there is no command or script {script}. {advice}")
    return str(path.absolute())


def _checked_settings(command: Command, parsed: argparse.Namespace) -> "Settings":
    """Read and validate the config. A model that it leaves out may come from a checkpoint."""
    from megatron.config.parsing.command_line import settings_from
    from megatron.config.root import Config, check_before_loading, check_before_plugins

    if command.checks_own_config:
        return settings_from(parsed)
    settings = settings_from(parsed, check_before_plugins)
    given = settings.values.get
    has_source = any(map(given, ["load", "save", "hf_config"]))
    if settings.describes_model or (command.needs_model and not has_source):
        Config.from_settings(settings)
    else:
        check_before_loading(settings)
    if command.needs_data and not any(map(given, ["data_path", "train_data_paths", "data_source"])):
        raise UserError(
            "there is no training data: set data_path or train_data_paths, or a data_source. "
            "`deepy init` writes a whole config for your token files."
        )
    return settings
