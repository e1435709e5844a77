"""The files that come with deepy, in a checkout or in an installed wheel. `setup.py` reads this."""

import shlex
import sys
from importlib.machinery import PathFinder
from pathlib import Path

VERSION = "0.4.0"
_PACKAGE = Path(__file__).absolute().parent


def shipped(folder: str) -> Path:
    """`configs` or `requirements`: a wheel has them inside the package, a checkout beside it."""
    inside = _PACKAGE / folder
    return inside if inside.is_dir() else _PACKAGE.parent / folder


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("configs").glob("*.yml"))}


def requirements(extra: str | None = None) -> list[str]:
    name = f"requirements-{extra}.txt" if extra else "requirements.txt"
    lines = (shipped("requirements") / name).read_text("utf-8").splitlines()
    return [line for line in lines if line and not line.startswith(("#", "-"))]


def install_command(extra: str) -> str:
    """The pip command that installs an extra's own packages, and leaves deepy as it is."""
    # `importlib.util.find_spec("pip")` would make setuptools unimportable, and so break compiling.
    if PathFinder.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv makes environments without pip
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*installer, *requirements(extra)])
