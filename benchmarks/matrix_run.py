"""One run of the end-to-end matrix: its folder, its config, and the commands given in it."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrix_cases import Keys
from turns import free_port, thread_limits

ROOT = Path(__file__).resolve().parents[1]
CONFIG = "config.yml"
_SECONDS_FOR_A_COMMAND = 600


class Failed(Exception):
    """A command failed, or its result is not the plain run's."""


@dataclass(frozen=True)
class Run:
    folder: Path
    keys: Keys
    deadline: float

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    def create(self) -> None:
        self.folder.mkdir(parents=True)
        (self.folder / CONFIG).write_text(json.dumps(self.keys, indent=1))
        self.log.touch()

    def deepy(self, command: str, *words: str, **changes: Any) -> None:
        self.python(ROOT / "deepy.py", command, *words, *_assignments(changes))

    def train(self, ranks: int, on_one_gpu: bool, **changes: Any) -> None:
        shared = {"DEEPY_RANKS_ON_ONE_GPU": str(ranks), "NCCL_IB_DISABLE": "1"}
        words = [ROOT / "deepy.py", "train", CONFIG, *_assignments(changes | {"num_gpus": ranks})]
        self.python(*words, **(shared if on_one_gpu else {}))

    def torchrun(self, ranks: int) -> None:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        self.python(*launcher, ROOT / "train.py", CONFIG)

    def python(self, *words: Any, **environment: str) -> None:
        seconds = min(self.deadline - time.monotonic(), _SECONDS_FOR_A_COMMAND)
        if seconds <= 0:
            raise Failed("out of time")
        with self.log.open("a") as log:
            print("$ python", *words, file=log, flush=True)
            process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | thread_limits(1) | environment,
            )
        try:
            if status := process.wait(seconds):
                raise Failed(f"exit status {status}")
        except subprocess.TimeoutExpired:
            raise Failed("out of time") from None
        finally:
            process.kill()  # The ranks of both launchers end with them.
            process.wait()

    def records(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def metric(self, key: str) -> list[float]:
        return [line[key] for line in self.records("logs/metrics.jsonl") if key in line]


def _assignments(changes: Keys) -> list[str]:
    words = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
    return ["--set", *words] if words else []
