"""The table of `gpu.py`, printed and saved a row at a time, so that a cut-off run leaves it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_LOG_LINES = 12


class Outcome(NamedTuple):
    work: str
    result: str
    target: str = ""
    passed: bool = True
    logs: Sequence[Path] = ()


class Report:
    def __init__(self, heading: str, folder: Path | None) -> None:
        self.passed = True
        self._folder = folder
        self._saved_logs: set[Path] = set()
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self._write(f"\n{heading}\n\n| Work | Result | Target |\n|---|---|---|")

    def add(self, outcome: Outcome) -> None:
        self.passed &= outcome.passed
        self._write(f"| {outcome.work} | {outcome.result} | {outcome.target} |")
        for log in filter(Path.exists, outcome.logs):
            text = log.read_text(errors="replace")
            if not outcome.passed:
                print(*(f"    {line}" for line in text.splitlines()[-_LOG_LINES:]), sep="\n")
            if log not in self._saved_logs:
                self._saved_logs.add(log)
                self._append("jobs.log", f"\n=== {outcome.work}: {log.name}\n{text}")

    def _write(self, text: str) -> None:
        print(text, flush=True)
        self._append("table.md", f"{text}\n")

    def _append(self, name: str, text: str) -> None:
        if self._folder:
            with (self._folder / name).open("a") as file:
                file.write(text)
