"""Muon against AdamW: each at its best learning rate, with Muon given fewer steps."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def train(configs: list[str], optimizer: str, rate: float, steps: int) -> tuple[float, float]:
    """The final validation loss, and the seconds that the steps take once compiled."""
    with tempfile.TemporaryDirectory() as folder:
        keys = [
            f"optimizer.type={optimizer}",
            f"optimizer.params.lr={rate}",
            f"min_lr={rate / 20}",
            f"train_iters={steps}",
            f"log_dir={folder}",
            *["log_interval=1", "eval_interval=0", "save=null", "load=null"],
        ]
        command = [sys.executable, str(ROOT / "deepy.py"), "train.py", *configs, "--set", *keys]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        lines = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    [loss] = [line["valid_loss"] for line in lines if "valid_loss" in line]
    return loss, steps * statistics.median(line["step_seconds"] for line in lines if "loss" in line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to deepy.py.")
    parser.add_argument("--steps", type=int, default=200, help="of AdamW")
    parser.add_argument("--muon-share", type=float, default=0.6, help="of those steps")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-3, 4e-3, 8e-3, 16e-3])
    options, configs = parser.parse_known_args()
    print(
        "| Optimizer | Steps | Learning rate | Validation loss | Seconds |\n|---|---|---|---|---|"
    )
    for optimizer, share in (("AdamW", 1), ("Muon", options.muon_share)):
        for rate in options.rates:
            steps = round(share * options.steps)
            loss, seconds = train(configs, optimizer, rate, steps)
            print(f"| {optimizer} | {steps} | {rate:g} | {loss:.3f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
