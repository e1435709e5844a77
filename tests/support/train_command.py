"""Giving the train command either as a user does, or quickly in forked ranks."""

from pathlib import Path

import pytest

from tests.support.checkpoints import attempt
from tests.support.harness import run_ranks, run_script, write_config

both_ways = pytest.mark.parametrize(
    "way", ["forked", pytest.param("deepy.py", marks=pytest.mark.slow)]
)


def give(values, way="forked"):
    """Returns the exit status, and all that was printed."""
    if way == "forked":
        [said] = run_ranks(1, attempt, values)
        return 2 * ("error: " in said), said
    folder = Path(values["log_dir"]).parent
    result = run_script("deepy.py", "train.py", write_config(folder / "config.yml", values))
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout + result.stderr


def contents(folder):
    """Without the launcher's logs, to which a refused job adds its message."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    launchers = ("rank0.log", "_stderr.txt")
    return {path: path.read_bytes() for path in files if not path.name.endswith(launchers)}
