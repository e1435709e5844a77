"""The part of `deepy verify` that runs in the launcher: the conformance suite, if it applies."""

from typing import Any

from megatron.config import Settings
from megatron.config.launch import RankInfo
from megatron.config.plugins import PLUGINS


def run_if_wanted(settings: Settings, options: dict[str, Any]) -> bool:
    """Take `conformance` out of the options, and return whether the layout's check is still due.

    The suite replaces that check, which needs the real hardware and data, unless a flag of that
    check is given.
    """
    wanted = options.pop("conformance")
    if wanted is False or not (wanted or settings.values.get(PLUGINS)):
        return True
    if RankInfo.from_environment().world_size > 1 and not wanted:
        return True  # `srun deepy.py` has started the layout's ranks already
    from megatron.diagnostics.conformance.suite import run_suite

    has_run = bool(run_suite(settings, built_ins=bool(wanted)))
    if has_run and all(value is None or value is False for value in options.values()):
        print("To compare the config's own layout with one process, add --no-conformance.")
        return False
    return True
