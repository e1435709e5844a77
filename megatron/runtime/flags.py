"""The flags of every command that reads configs. They are outside `config` for a quick `--help`."""

import argparse
from typing import Any

KEY_FLAGS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "plugins": (
        ["--plugins"],
        {"nargs": "+", "metavar": "FILE", "help": "your own Python files or modules to import"},
    ),
    "hostfile": (["-H", "--hostfile"], {"metavar": "FILE", "help": "a file that lists the hosts"}),
    "iteration": (
        ["--iteration"],
        {"type": int, "metavar": "STEP", "help": "load this step instead of the latest"},
    ),
    "wandb_group": (["--wandb_group"], {"metavar": "NAME", "help": "the W&B group"}),
    "wandb_run_name": (["--wandb_run_name"], {"metavar": "NAME", "help": "the W&B run's name"}),
    "wandb_team": (["--wandb_team"], {"metavar": "NAME", "help": "the W&B team (entity)"}),
    "eval_tasks": (
        ["--eval_tasks"],
        {"nargs": "+", "metavar": "TASK", "help": "the lm-eval tasks to score"},
    ),
    "eval_results_prefix": (
        ["--eval_results_prefix"],
        {"metavar": "PREFIX", "help": "eval: the start of the results file's name"},
    ),
    "sample_input_file": (
        ["-i", "--sample_input_file"],
        {"metavar": "FILE", "help": "generate, predict: the file of prompts or texts"},
    ),
    "sample_output_file": (
        ["-o", "--sample_output_file"],
        {"metavar": "FILE", "help": "generate, predict: the file to write, as JSON lines"},
    ),
    "autotuning_run": (["--autotuning"], {"choices": ["tune", "run"], "help": argparse.SUPPRESS}),
}
"""The flags that set one config key each, by key. All but `--plugins` are GPT-NeoX's."""


def config_parser(
    prog: str | None = None, description: str | None = None
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s [CONFIG ...] [--set KEY=VALUE ...] [options]",
        description=description,
        allow_abbrev=False,
    )
    parser.add_argument(
        "configs",
        nargs="*",
        metavar="CONFIG",
        help="a YAML file, or the name of a config that `deepy configs` lists; several are merged",
    )
    parser.add_argument(
        "--set",
        nargs="+",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override config keys; write a nested key with dots, as in zero_optimization.stage=1",
    )
    parser.add_argument(
        "-d", "--conf_dir", default="", metavar="DIR", help="look for the configs in this folder"
    )
    group = parser.add_argument_group("shortcuts for the config keys of the same name")
    for key, (flags, options) in KEY_FLAGS.items():
        group.add_argument(*flags, dest=key, **options)
    return parser
