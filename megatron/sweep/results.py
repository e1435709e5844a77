"""A sweep's results: its points, ranked by the mean over their seeds."""

import math
import shutil
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from megatron.errors import UserError
from megatron.report.logs import last_value, log_files
from megatron.storage.outputs import file_stamp
from megatron.sweep.folder import Outcome, SweepFolder, Trial
from megatron.sweep.space import MOST_RUNS, as_text, name_of, without_seed

_STATUSES = ("finished", "unfinished", "stopped", "diverged", "failed")
_LONGEST_DETAIL = 200
_INDENT = " " * len("rank  ")


@dataclass(frozen=True)
class Result:
    """The runs of one point, which differ only in their seeds."""

    values: dict[str, Any]
    status: str
    """The worst of its runs'."""
    detail: str
    mean: float | None
    """The metric's mean. None unless all its runs have finished, since the rest would flatter."""
    deviation: float | None
    parameters: int
    tokens: int
    flops: float
    runs: dict[str, float | None]


def final_value(log_dir: Path, metric: str) -> float | None:
    """NaN if the last value was not finite, and None if the log has none."""
    path = log_files(log_dir)[0].absolute()
    with suppress(UserError, OSError):
        return _read_once(path, metric, *file_stamp(path))
    return None


@lru_cache(MOST_RUNS)
def _read_once(path: Path, metric: str, *stamp: int) -> float | None:
    """Every later run, and every draw of a search, asks for each finished run's value."""
    return last_value(path, metric)


def ranked(folder: SweepFolder) -> list[Result]:
    """The best first."""
    by_point: dict[str, list[Trial]] = defaultdict(list)
    for trial in folder.record.trials:
        by_point[name_of(without_seed(trial.values))].append(trial)
    sign = -1 if folder.record.maximize else 1
    results = [result_of(folder, trials) for trials in by_point.values()]
    return sorted(results, key=lambda each: (_STATUSES.index(each.status), sign * (each.mean or 0)))


def result_of(folder: SweepFolder, trials: Sequence[Trial]) -> Result:
    metric, runs, ends = folder.record.metric, {}, []
    for trial in trials:
        outcome, value = folder.outcome(trial), None
        finished = outcome and outcome.status == "finished"
        if finished and (value := final_value(folder.log_dir(trial), metric)) is None:
            outcome = Outcome(status="failed", detail=f"its log has no {metric}; see --metric")
        elif value is not None and math.isnan(value):
            detail, value = f"its last {metric} is not finite", None
            outcome = Outcome(status="diverged", detail=detail)
        runs[trial.name] = value
        ends.append((outcome.status, outcome.detail) if outcome else ("unfinished", ""))
    status, detail = max(ends, key=lambda end: _STATUSES.index(end[0]))
    values = [value for value in runs.values() if value is not None and status == "finished"]
    return Result(
        values=without_seed(trials[0].values),
        status=status,
        detail=detail,
        mean=statistics.fmean(values) if values else None,
        deviation=statistics.stdev(values) if len(values) > 1 else None,
        parameters=trials[0].parameters,
        tokens=trials[0].tokens,
        flops=trials[0].flops,
        runs=runs,
    )


def rows(results: Sequence[Result], metric: str, with_keys: bool = True) -> list[list[str]]:
    """The ranking's cells, under a row of headings."""
    keys = list(dict.fromkeys(key for result in results for key in result.values)) * with_keys
    has_sizes = len({(result.parameters, result.tokens) for result in results}) > 1
    table = [["rank", *keys, metric, *["parameters", "tokens", "FLOPs"] * has_sizes, "status"]]
    for rank, result in enumerate(results, 1):
        score = "" if result.mean is None else f"{result.mean:.4f}"
        score += "" if result.deviation is None else f" +- {result.deviation:.4f}"
        sizes = [f"{result.parameters:,}", f"{result.tokens:,}", f"{result.flops:.2e}"] * has_sizes
        cells = [as_text(result.values.get(key, "")) for key in keys]
        status = summary(result.status, result.detail)
        table.append([str(rank) * bool(score), *cells, score, *sizes, status])
    return table


def summary(status: str, detail: str) -> str:
    """One line. That of a traceback is its last."""
    lines = [line for line in detail.splitlines() if not line.startswith("Not restarted")]
    line = lines[-1 if "Traceback" in detail else 0] if lines else ""
    return f"{status}: {line:.{_LONGEST_DETAIL}}" if line else status


def table(results: Sequence[Result], metric: str) -> str:
    """The ranking. If the terminal is too narrow for the swept keys, they go below each row."""
    lines = _aligned(rows(results, metric))
    needed = lines[0].rindex("status") + max((len(r.status) + 1 for r in results), default=0)
    if needed > shutil.get_terminal_size().columns:
        heading, *scores = _aligned(rows(results, metric, with_keys=False))
        lines = [heading]
        for line, result in zip(scores, results, strict=True):
            words = (f"{key}={as_text(value)}" for key, value in result.values.items())
            lines += [line, _INDENT + " ".join(words)]
    counts = Counter(result.status for result in results)
    lines.append(", ".join(f"{count} {status}" for status, count in counts.items()))
    return "\n".join(map(wrapped, lines))


def _aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def wrapped(line: str) -> str:
    """The line, broken between words. A terminal would break it anywhere."""
    width = shutil.get_terminal_size().columns
    return textwrap.fill(
        line, width, subsequent_indent=_INDENT, break_long_words=False, break_on_hyphens=False
    )


def notes(results: Sequence[Result]) -> list[str]:
    """Reasons to doubt the winner: noise, and a best value at the end of those tried."""
    scored = [result for result in results if result.mean is not None]
    if not scored:
        return []
    best, found = scored[0], []
    peers = [r for r in results if (r.parameters, r.tokens) == (best.parameters, best.tokens)]
    for key, value in best.values.items():
        tried = {r.values[key] for r in peers if type(r.values.get(key)) in (int, float)}
        if len(tried) > 2 and type(value) in (int, float) and value in (min(tried), max(tried)):
            end = "lowest" if value == min(tried) else "highest"
            found += [f"note: the best {key} is the {end} that was tried"] * bool(value)
    if len(scored) > 1 and best.deviation is not None and scored[1].deviation is not None:
        second = scored[1]
        error = math.sqrt(sum((r.deviation or 0) ** 2 / len(r.runs) for r in (best, second)))
        if abs((best.mean or 0) - (second.mean or 0)) < 2 * error:
            found.append("note: the first two are within two standard errors of each other")
    return found
