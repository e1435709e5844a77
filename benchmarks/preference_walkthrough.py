"""Follow docs/reference/preferences.md to an export, and report held-out accuracy.

It saves the files and runs the commands of that page's first section, in a temporary folder.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from megatron.config.parsing.reader import read_files
from megatron.engines.answer_batch import answer_log_probs
from megatron.training.preference_data import PreferenceData
from megatron.training.run import plan_run
from megatron.training.starting import build_engine

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"(?:`([^`\n]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
"""A code block, and the file that the sentence before it names."""


def follow(section: str) -> None:
    for name, language, body in BLOCK.findall(section):
        if language != "sh":
            Path(name).write_text(body)
            continue
        for line in body.replace("\\\n", "").splitlines():
            print(f"$ {line}", flush=True)
            program, *words = shlex.split(line, comments=True)
            script = ROOT / ("deepy.py" if program == "deepy" else words.pop(0))
            subprocess.run([sys.executable, script, *words], check=True, stdout=subprocess.DEVNULL)


def likelihood_accuracy(model: str) -> float:
    """The share of held-out pairs whose chosen answer has the higher log-probability per token."""
    run = plan_run(read_files(["dpo.yml"]).updated({"load": model, "save": None}, "the script"), 1)
    assert isinstance(run.data, PreferenceData)
    examples = run.data.sets["valid"]
    means = answer_log_probs(build_engine(run).model, examples).numpy() / examples.answer_lengths
    return float((means[:, 0] > means[:, 1]).mean())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        follow((ROOT / "docs/reference/preferences.md").read_text("utf-8").split("\n## ")[1])
        for line in map(json.loads, Path("runs/dpo-logs/metrics.jsonl").read_text().splitlines()):
            if "valid_accuracy" in line:
                print(
                    f"step {line['step']}: valid_accuracy {line['valid_accuracy']:.3f} "
                    f"on {line['valid_examples']:.0f} pairs"
                )
        for stage, model in {"before DPO": "runs/chat", "exported": "tuned"}.items():
            print(f"{stage}: the chosen answer is likelier in {likelihood_accuracy(model):.1%}")


if __name__ == "__main__":
    main()
