"""Tiny runs at several learning rates: `deepy sweep` against a shell loop over `deepy train`.

On a CPU these runs are too short to be compiled by default. With `--set compile=true`, both find
the compile cache warm. No run is stopped early, and the losses must agree.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DEEPY = Path(__file__).resolve().parents[1] / "deepy.py"
MODEL = (
    *("num_layers=2", "hidden_size=64", "num_attention_heads=2", "max_position_embeddings=64"),
    *("train_batch_size=8", "eval_iters=8", "log_interval=10"),
)


def timed(*words: object) -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, DEEPY, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a config that names the data, as real_text.py writes it")
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--set", nargs="+", default=[], help="such as compile=true")
    options = parser.parse_args()
    config = [options.data, "--set", *MODEL, f"train_iters={options.steps}", "--set", "seed=1"]
    config += options.set
    rates = [float(f"{5e-4 * 2 ** (n / 4):.3g}") for n in range(options.runs)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        timed("train", *config, "--set", "train_iters=2")
        loop = sum(timed("train", *config, f"lr={r}", f"log_dir={folder / str(r)}") for r in rates)
        grid = ["--over", "lr=" + ",".join(map(str, rates)), "--no-stop-early"]
        sweep = timed("sweep", *config, *grid, "--output", folder / "sweep")
        differences = []
        for result in json.loads((folder / "sweep/results.json").read_text())["results"]:
            lines = (folder / str(result["values"]["lr"]) / "metrics.jsonl").read_text()
            losses = [json.loads(line).get("valid_loss") for line in lines.splitlines()]
            differences.append(abs(result["mean"] - next(filter(None, reversed(losses)))))
    print("| Runs | Shell loop | `deepy sweep` | Ratio | Largest difference in loss |")
    print("|--:|--:|--:|--:|--:|")
    figures = f"{loop:.0f} s | {sweep:.0f} s | {sweep / loop:.2f} | {max(differences):.1e}"
    print(f"| {options.runs} | {figures} |")


if __name__ == "__main__":
    main()
