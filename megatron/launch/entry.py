"""The entry point that runs a module of `launch.node` from this copy of the package."""

import importlib
import sys
from pathlib import Path

PACKAGE_PARENT = str(Path(__file__).absolute().parents[2])


def command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-u", str(Path(__file__).absolute()), module, *arguments]


if __name__ == "__main__":
    sys.path[0] = PACKAGE_PARENT
    importlib.import_module(f"megatron.launch.node.{sys.argv[1]}").main(*sys.argv[2:])
