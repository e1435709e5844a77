"""The `deepy` command. PyTorch is imported only once the config is known to be sound."""

import sys
from collections.abc import Sequence
from pathlib import Path

from megatron.config import Config, Settings
from megatron.config.command_line import config_parser, settings_from
from megatron.errors import UserError, exit_on_user_error

_DESCRIPTION = """\
Check the configs, then start SCRIPT on every rank. SCRIPT is one of:

  train.py      train, or carry on from the progress in `save`
  generate.py   write text with the model in `load`
  eval.py       score the model in `load` on lm-eval tasks
  bench         time the train step, on the config's data or on synthetic tokens
  plan          check and describe a config; needs no data, tokenizer or accelerator
  a file        your own script"""


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = config_parser("deepy SCRIPT", _DESCRIPTION)
    if not words or words[0].startswith("-"):
        parser.parse_args([word for word in words if word in ("-h", "--help")])
        parser.error("name the script first, as in: deepy train.py a.yml b.yml")
    script, *script_arguments = words
    if script == "plan":
        parser.add_argument("--world-size", type=int, help="number of ranks over all hosts")
    arguments = parser.parse_intermixed_args(script_arguments)
    with exit_on_user_error():
        command = script if script in ("plan", "bench") else _built_in(script)
        settings = settings_from(arguments)
        if not _may_take_model_from_checkpoint(settings):
            Config.from_settings(settings)
        if command == "plan":
            from megatron.launch.plan import print_plan

            print_plan(settings, arguments.world_size)
        else:
            from megatron.launch.job import launch

            sys.exit(launch(command, script, script_arguments, settings))


def _built_in(script: str) -> str | None:
    """Which of our commands `script` is, or None for a user's own file."""
    path = Path(script)
    ours = Path(__file__).parents[2] / path.name
    if path.stem in ("train", "generate", "eval") and (
        path.resolve() == ours.resolve()
        or (script in (path.name, path.stem) and not path.is_file())
    ):
        return path.stem
    if not path.is_file():
        raise UserError(
            f"there is no script {script}. Name train.py, generate.py, eval.py, bench or plan."
        )
    return None


def _may_take_model_from_checkpoint(settings: Settings) -> bool:
    values = settings.values
    return not settings.describes_model and bool(values.get("load") or values.get("save"))
