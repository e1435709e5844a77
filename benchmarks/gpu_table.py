"""Running the matrix and the timed rows of `gpu.py`."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from gpu_report import Outcome, Report
from gpu_rows import Plan, Row
from matrix import Matrix
from matrix_data import Corpus
from turns import run_jobs

_RESERVED_GIB = 3


def measure(options: argparse.Namespace, folder: Path, deadline: float) -> bool:
    """Whether every row was measured, and every test passed."""
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"error: PyTorch {torch.__version__} finds no GPU. --device cpu checks the script."
        )
    hardware, gib = "CPU, tiny models: the speeds mean nothing", float("inf")
    if options.device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        hardware, gib = gpu.name, gpu.total_memory / 2**30 - _RESERVED_GIB
    report = Report(f"{hardware}; PyTorch {torch.__version__}", options.output)
    corpus = Corpus(folder / "corpus")
    timed = [group for group in options.rows if group != "matrix"]

    if "matrix" in options.rows:
        end = (time.monotonic() + deadline) / 2 if timed else deadline
        matrix = Matrix(options.device, torch.cuda.device_count(), corpus, folder / "matrix", end)
        for outcome in matrix.run(options.cases):
            report.add(outcome)
    plan = Plan(options.device, folder, options.peer_python, corpus)
    for outcome in _timed(
        [row for group in timed for row in getattr(plan, group)()], gib, deadline
    ):
        report.add(outcome)
    return report.passed


def _timed(rows: list[Row], gib: float, deadline: float) -> Iterator[Outcome]:
    """Yield each row's outcome once its last job has ended."""
    unfinished = {id(job): job for row in rows for job in row.jobs}
    for ended in run_jobs(list(unfinished.values()), gib, os.cpu_count() or 1, deadline):
        del unfinished[id(ended)]
        for row in [row for row in rows if not any(id(job) in unfinished for job in row.jobs)]:
            rows.remove(row)
            yield _outcome(row)
    yield from map(_outcome, rows)


def _outcome(row: Row) -> Outcome:
    if failed := [job for job in row.jobs if job.failure]:
        logs = [job.log for job in failed]
        return Outcome(row.work, f"not measured: {failed[0].failure}", row.target, False, logs)
    logs = [job.log for job in row.jobs]
    try:
        return Outcome(row.work, row.result(), row.target, True, logs)
    except ValueError as error:
        return Outcome(row.work, f"FAILED: {error}", row.target, False, logs)
