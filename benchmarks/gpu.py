"""The end-to-end matrix, the GPU tests and the speed table, on an 80 GB GPU with no network.

It runs from a checkout with any Python that has PyTorch and Triton. Packages which that Python
lacks come from the wheels in `.whl/`, which `make wheels` fetches on a connected host.

Each model's last step is profiled, and `jobs.log` lists its 30 costliest kernels.
`step_profile.py logs/rank0.operators.json` prints the same for any profiled run.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from matrix_cases import CASES

ROOT = Path(__file__).resolve().parents[1]
GROUPS = [
    *("matrix", "tests", "models", "fp8", "kernels", "peers"),
    *("experts", "hybrid", "families", "recipe"),
]


def make_importable(site: Path) -> None:
    """This checkout and the wheels, here and in every child."""
    folders = [str(ROOT)]
    if wheels := sorted(ROOT.glob(".whl/*.whl")):
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target"]
        if subprocess.call([sys.executable, "-m", "pip", *install, site, *wheels]):
            sys.exit("error: .whl/ does not suit this Python. Run make wheels WHEEL_PYTHON=3.X.")
        folders.append(str(site))
    sys.path[1:1] = folders
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(folders + ([inherited] if inherited else []))
    for package in ("torch", "triton", "pydantic"):
        if not importlib.util.find_spec(package):
            sys.exit(f"error: {sys.executable} has no {package}. See docs/reference/gpu-check.md.")


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=[*CASES], metavar="CASE", help="of the matrix"
    )
    parser.add_argument("--seconds", type=float, default=5400, help="for the whole run")
    parser.add_argument("--output", type=Path, help="a folder for table.md and jobs.log")
    parser.add_argument("--peer-python", type=Path, default=Path(sys.executable))
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu checks this command itself"
    )
    options = parser.parse_args()
    options.peer_python = options.peer_python.absolute()
    options.output = options.output and options.output.absolute()
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        make_importable(Path(scratch, "site"))
        from gpu_table import measure  # It needs the wheels.

        sys.exit(0 if measure(options, Path(scratch), began + options.seconds) else 1)


if __name__ == "__main__":
    main()
