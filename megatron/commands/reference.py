"""The command reference, made from each command's `--help`. `make reference` rewrites it."""

import argparse
import io
import os
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path

from megatron.launch.cli import main
from megatron.launch.commands import COMMANDS, TOOLS, Command

PAGE = "docs/reference/commands.md"
COLUMNS = "90"
_INTRODUCTION = """# Commands

Generated from each command's `--help` by `make reference`.
"""
_SHARED = """
## Flags of all commands that take configs

These commands take [config files](config.md) and the flags below: {names}.
Most of their settings are [config keys](config-keys.md).
"""


def markdown() -> str:
    names = ", ".join(f"`{name}`" for name in COMMANDS)
    parts = [_INTRODUCTION, _fenced(_help()), _SHARED.format(names=names)]
    parts.append(_fenced(_help("train").split("\n\n", 2)[2]))  # without its usage and summary
    for name, command in COMMANDS.items():
        parts += [f"\n## deepy {name}\n", _fenced(_own_help(name, command))]
    for name in TOOLS:
        text = _help(name)
        parts += [f"\n## deepy {name}\n", _fenced(text)]
        if subcommands := re.search(r"\{(\S+)\} \.\.\.", text):
            parts += [_fenced(_help(name, each)) for each in subcommands[1].split(",")]
    return "".join(parts)


def _help(*words: str) -> str:
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        main([*words, "--help"])
    return text.getvalue()


def _own_help(name: str, command: Command) -> str:
    """The help of a command that takes configs, without the flags that all of them have."""
    usage = "%(prog)s [CONFIG ...] [FLAG ...]"
    parser = argparse.ArgumentParser(f"deepy {name}", usage, command.description, add_help=False)
    for flag, keywords in command.options.items():
        parser.add_argument(flag, **keywords)
    return parser.format_help()


def _fenced(text: str) -> str:
    return f"\n```text\n{text}```\n"


if __name__ == "__main__":
    os.environ["COLUMNS"] = COLUMNS
    Path(PAGE).write_text(markdown(), "utf-8")
