"""How long the commands take that should answer at once, and `deepy report` on a long log."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import fields
from pathlib import Path

from megatron.training.logging.records import Interval

DEEPY = Path(__file__).resolve().parents[1] / "deepy.py"
QUICK = [
    "--help",
    "train laptop local_setup --set hiden_size=1",
    "generate --set load=checkpoints temperature=warm",
    "preprocess --help",
    "init --help",
]


def seconds(command: str, folder: Path, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        subprocess.run([sys.executable, DEEPY, *command.split()], cwd=folder, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def write_log(path: Path, lines: int) -> None:
    """With the keys of a dense model's run."""
    names = [field.name for field in fields(Interval)]
    keys = names[names.index("loss") : names.index("loss_scale")]
    tails = [json.dumps({key: random.random() for key in keys})[1:] for _ in range(10_007)]
    with path.open("w") as file:
        file.writelines(f'{{"step": {n + 1}, {tails[n % len(tails)]}\n' for n in range(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10**6, help="of the log")
    lines = parser.parse_args().lines
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for command in QUICK:
            print(f"{seconds(command, folder, 5):5.2f} s  deepy {command}")
        write_log(log := folder / "metrics.jsonl", lines)
        print(
            f"{seconds('report .', folder, 1):5.2f} s  deepy report: {lines:,} lines, "
            f"{log.stat().st_size / 1e6:,.0f} MB, to a page of "
            f"{(folder / 'report.html').stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
