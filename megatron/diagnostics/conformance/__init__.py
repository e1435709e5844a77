"""The conformance suite: it checks a config's plugins on CPU ranks, with a shrunken model.

`deepy verify` runs it. From Python or pytest, call `check_conformance`.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.config import Settings, read_files
from megatron.diagnostics.conformance.report import CheckResult, ConformanceError
from megatron.errors import UserError

__all__ = ["CheckResult", "ConformanceError", "check_conformance"]

_CHILD = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__}.suite import serve; serve(*pickle.load(sys.stdin.buffer))"
)


def check_conformance(
    *files: str | Path, only: Sequence[str] = (), built_ins: bool = False, **keys: Any
) -> list[CheckResult]:
    """Run the suite on config files, with `keys` on top. Raises `ConformanceError` on a failure.

    `only` keeps the checks whose names contain one of its words. `built_ins` also checks deepy's
    own components. The suite runs in a new process, so `plugins` must list every plugin.

    Each layout has two ranks. Gradients must match one process within 1e-4, updates within 1%, and
    the stated FLOPs within 10%. Stated memory and traffic are not checked. A run has four steps of
    128 tokens, so use `keys` to shorten any longer period or window. The resume checks also compare
    the public attributes of callbacks and layers: start a name with `_` to leave it out.
    """
    settings = read_files(files, overriding=Settings().updated(keys, "check_conformance()"))
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        request = (settings, built_ins, [only] if isinstance(only, str) else only, answer)
        search_path = [str(Path(__file__).parents[3]), *sys.path]
        data = pickle.dumps(search_path) + pickle.dumps(request)
        subprocess.run([sys.executable, "-c", _CHILD], input=data, check=True)
        outcome = pickle.loads(answer.read_bytes())
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
