"""`deepy checkpoints`: list, verify and average a run's checkpoints."""

import argparse
from collections.abc import Sequence

from megatron.config.plugins import load_plugins
from megatron.storage.outputs import add_overwrite_flag
from megatron.storage.paths import locate


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description="List, verify or average checkpoints. Each PATH is a run's `save` folder or "
        "one step's folder, on disk or at a URL."
    )
    actions = parser.add_subparsers(dest="action", required=True)
    for name, summary in {
        "list": "show each checkpoint, and check its files' sizes",
        "verify": "read each checkpoint in full, and fail if any is corrupt",
        "average": "write the mean of the checkpoints' weights, without optimizer state",
    }.items():
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("paths", nargs="+", metavar="PATH")
    action.add_argument("--output", required=True, help="the folder to write; `load` accepts it")
    action.add_argument("--last", type=int, help="average only the last LAST steps of each run")
    action.add_argument(
        "--state", metavar="CALLBACK.KEY", help="use a callback's saved tensors as the weights"
    )
    action.add_argument("--plugins", nargs="+", default=[], help="the plugins that the model needs")
    add_overwrite_flag(action)
    arguments = parser.parse_args(argv)
    paths = [locate(path) for path in arguments.paths]
    from megatron.checkpoint.native import inspection

    if arguments.action == "average":
        load_plugins(arguments.plugins, "--plugins")
        inspection.average_steps(
            paths, arguments.last, locate(arguments.output), arguments.overwrite, arguments.state
        )
    else:
        inspection.show(paths, verify=arguments.action == "verify")
