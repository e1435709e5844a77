"""A tiny `deepy.py train.py` job, watched from outside through its files and processes."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from megatron.data import write_token_file

ROOT = Path(__file__).resolve().parents[1]
_TIMEOUT_SECONDS = 600
_VOCABULARY = 512


def tiny_config(folder: Path) -> dict[str, Any]:
    """With its corpus, of ids that fall off in frequency as words do."""
    draws = np.random.default_rng(0).random((2000, 100))
    write_token_file(str(folder / "ids"), (256**draws).astype(int).tolist(), _VOCABULARY)
    return {
        "tokenizer_type": "CharLevelTokenizer",
        "data_path": str(folder / "ids"),
        "split": "90,5,5",
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "max_position_embeddings": 32,
        "hidden_dropout": 0.1,
        "optimizer": {"type": "Adam", "params": {"lr": 3e-3}},
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "eval_interval": 10,
        "eval_iters": 1,
        "log_interval": 1,
        "checkpoint_factor": 4,
        "keep_last_n_checkpoints": 1,
        "device": "cpu",
        "compile": False,
    }


class WatchedJob:
    def __init__(
        self,
        folder: Path,
        values: Mapping[str, Any],
        python: str = sys.executable,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.save, self._logs = folder / "save", folder / "logs"
        config = folder / "job.yml"
        config.write_text(
            json.dumps({**values, "save": str(self.save), "log_dir": str(self._logs)})
        )
        self._command = [python, str(ROOT / "deepy.py"), "train.py", str(config)]
        self._environment = {**os.environ, **(environment or {})}
        self._output = folder / "output.txt"
        self.start()

    def start(self) -> None:
        with self._output.open("ab") as output:
            self.launcher = psutil.Popen(
                self._command, env=self._environment, stdout=output, stderr=subprocess.STDOUT
            )

    def ranks(self) -> list[psutil.Process]:
        found = []
        for child in self.launcher.children(recursive=True):
            with suppress(psutil.Error):
                if child.name().startswith("deepy-rank") and child.status() != psutil.STATUS_ZOMBIE:
                    found.append(child)
        return found

    def lines(self, name: str = "metrics") -> list[dict[str, Any]]:
        path = self._logs / f"{name}.jsonl"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def step(self) -> int:
        """The last one logged."""
        with suppress(OSError, IndexError), (self._logs / "metrics.jsonl").open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 4096, 0))
            return json.loads(file.read().split(b"\n")[-2])["step"]
        return 0

    def logs_opened_at(self) -> int:
        """Each start writes this file anew, once it has trimmed the log to its checkpoint."""
        return (self._logs / "metrics.run_id").stat().st_mtime_ns

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if self.launcher.poll() is not None and not condition():
                raise self._failure(f"ended with status {self.launcher.returncode}")
            if time.monotonic() > deadline:
                self.launcher.kill()
                raise self._failure("hangs")
            time.sleep(0.01)

    def finish(self) -> None:
        self.wait_until(lambda: self.launcher.poll() == 0)

    def _failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"the job {what}:\n{self._output.read_text()[-3000:]}")
