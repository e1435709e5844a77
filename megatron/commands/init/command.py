"""Write a commented starting config for a model size, token files and the local hardware."""

import argparse
import itertools
import os
import re
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path

import yaml

from megatron.commands.arguments import add_tokenizer_flags, positive_int
from megatron.commands.init.recipe import KeyGroup
from megatron.config import read_files
from megatron.config.section import parse_count
from megatron.errors import UserError
from megatron.storage.outputs import OtherWorkError, OutputFile, add_overwrite_flag

_HEADING = "A starting point from `deepy init`."


def main(argv: Sequence[str]) -> None:
    arguments = _parser().parse_args(argv)
    path = arguments.output
    if path.suffix.lower() not in (".yml", ".yaml"):
        raise UserError(f"--output: deepy reads {path} only if its name ends in .yml or .yaml")
    if path.is_symlink() and not path.exists():
        raise UserError(f"--output: {path} exists as a link that leads nowhere. Name another file.")
    inputs = [Path(name) for name in (arguments.vocab_file, arguments.merge_file) if name]
    opening = re.escape(f"# {_HEADING}").encode()
    output = OutputFile(path, "--output", arguments.overwrite, inputs, opening=opening)
    output.check()
    # PyTorch takes seconds to import, so the flags are checked first.
    from megatron.commands.init.draft import draft

    earlier = None if arguments.overwrite else _run_folder_in(path)
    run_folder = earlier or _new_run_folder(path)
    groups, summary = draft(arguments, run_folder, is_new=not earlier)
    heading = KeyGroup(f"{_HEADING} Edit it, or add --set KEY=VALUE to a run.", {})
    try:
        output.write(["\n".join(map(_as_yaml, [heading, *groups])).removesuffix("\n")])
    except OtherWorkError:
        raise UserError(
            f"{path} exists, and holds another config. Name a new file with -o NAME.yml, or pass "
            "--overwrite to replace it."
        ) from None
    print(f"wrote {path}: {summary}")
    print(f"The run will save its checkpoints and logs in {run_folder}")
    print(f"To train: {shlex.join(['deepy', 'train', str(path)])}")


def _parser() -> argparse.ArgumentParser:
    epilog = "The tokenizer flags are needed only for token files that deepy did not write."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    add = parser.add_argument
    add(
        "--data",
        nargs="+",
        required=True,
        help="token files to train on: prefixes, folders, globs or URLs; "
        "several are blended by size",
    )
    add(
        "--valid",
        nargs="+",
        help="token files to validate on (default: the last 5%% of the documents, up to about 10M "
        "tokens, if --data is one file; otherwise none)",
    )
    add(
        "--size",
        type=_count,
        help="the number of parameters, embeddings included, such as 350M or 7B; the nearest model "
        "shape is used (default: 1M on a CPU, otherwise 125M)",
    )
    add(
        "--tokens",
        type=_count,
        help="the number of tokens to train on (default: 20 for each parameter, or 4 passes over "
        "the data if that is less)",
    )
    add(
        "--seq-length", type=positive_int, help="tokens in a sample (default: 128 to 4096, by size)"
    )
    add(
        "--device",
        type=str.lower,
        help="the hardware to write the config for, such as h100 or cpu; `deepy plan --help` lists "
        "the names (default: this host's)",
    )
    add(
        "--world-size",
        type=positive_int,
        help="the number of ranks over all hosts (default: this host's accelerators, or 1)",
    )
    add(
        "--gpus-per-host",
        type=positive_int,
        help="ranks on each host (default: this host's accelerators, or the usual for --device)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("config.yml"),
        help="the file to write; checkpoints and logs go to a new folder under runs/ beside it "
        "(default: %(default)s)",
    )
    add_tokenizer_flags(parser, required=False)
    add_overwrite_flag(parser)
    return parser


def _count(text: str) -> int:
    if isinstance(count := parse_count(text), str) or count < 1:
        raise argparse.ArgumentTypeError(f"write a number such as 125M or 1.5B, not {text!r}")
    return count


def _as_yaml(group: KeyGroup) -> str:
    comment = textwrap.fill(group.comment, width=100, initial_indent="# ", subsequent_indent="# ")
    keys = yaml.safe_dump(group.keys, sort_keys=False, allow_unicode=True, width=2**16)
    return f"{comment}\n{keys if group.keys else ''}"


def _run_folder_in(config: Path) -> Path | None:
    """An earlier config's run folder, so that rerunning the command writes the same file."""
    save = read_files([config]).values.get("save") if config.exists() else None
    return Path(save).parent if isinstance(save, str) else None


def _new_run_folder(config: Path) -> Path:
    """A run folder that does not exist yet. An existing one would be resumed, or refused."""
    runs = config.absolute().parent / "runs"
    names = itertools.chain([config.stem], (f"{config.stem}-{n}" for n in itertools.count(2)))
    return next(runs / name for name in names if not os.path.lexists(runs / name))
