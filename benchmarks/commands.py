"""How long the commands take that should answer at once, and `deepy report` on a long log."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import fields
from pathlib import Path

from megatron.errors import USER_ERROR_STATUS
from megatron.launch.commands import COMMANDS, TOOLS
from megatron.training.logging.records import Interval

DEEPY = Path(__file__).resolve().parents[1] / "deepy.py"
_TRAIN = "train laptop local_setup --set"
_TOKENS = f"{_TRAIN} tokenizer_type=CharLevelTokenizer vocab_file=null"
HELPS = ["--help", *(f"{name} --help" for name in (*COMMANDS, *TOOLS))]
ERRORS = [
    "trian laptop",
    "train absent.yml",
    f"{_TRAIN} hiden_size=1",
    f"{_TRAIN} hidden_size=130",
    f"{_TRAIN} hiden_size=1 plugins={DEEPY.parent}/examples/conv_mixer.py",
    f"{_TRAIN} vocab_file=absent.json",
    f"{_TRAIN} vocab_file=nobody/nothing",
    f"{_TOKENS} data_path=absent",
    f"{_TOKENS} load=absent",
    f"{_TOKENS} load=nobody/nothing",
    f"{_TOKENS} num_gpus=3 model_parallel_size=2",
    f"{_TOKENS} num_gpus=3",
    f"{_TOKENS} hostfile=absent",
    "generate --set load=checkpoints temperature=warm",
    "generate --set load=absent",
]


def seconds(command: str, folder: Path, repeats: int, status: int = 0) -> float:
    """The median time of a command, which must end with `status`. The Hub is not asked."""
    words = [sys.executable, str(DEEPY), *command.split()]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        times.append(time.perf_counter() - began)
        if done.returncode != status:
            sys.exit(f"deepy {command} ended with status {done.returncode}:\n{done.stderr}")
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
    parser.add_argument("--repeats", type=int, default=5, help="of each quick command")
    arguments = parser.parse_args()
    lines = arguments.lines
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text.jsonl").write_text('{"text": "some text"}\n')
        tokenize = "--output-prefix data/corpus --tokenizer-type CharLevelTokenizer"
        seconds(f"preprocess --input text.jsonl {tokenize}", folder, 1)
        for commands, status in [(HELPS, 0), (ERRORS, USER_ERROR_STATUS)]:
            for command in commands:
                took = seconds(command, folder, arguments.repeats, status)
                print(f"{took:5.2f} s  deepy {command}", flush=True)
        write_log(log := folder / "metrics.jsonl", lines)
        print(
            f"{seconds('report .', folder, 1):5.2f} s  deepy report: {lines:,} lines, "
            f"{log.stat().st_size / 1e6:,.0f} MB, to a page of "
            f"{(folder / 'report.html').stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
