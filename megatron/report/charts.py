"""The charts' data, downsampled to a size that does not grow with the log."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from megatron.errors import UserError
from megatron.report.logs import Event, Log

BUCKETS = 1000
MOST_CHARTS = 40
_MOST_MARKS = 200
"""The limit for one kind of event in one run."""


class Chart(NamedTuple):
    title: str
    scale: Literal["falling", "from zero", "free"] = "free"
    """The reader can make a `falling` one logarithmic."""
    unit: float = 1


CHARTS = {
    "loss": Chart("Training loss", "falling"),
    "valid_loss": Chart("Validation loss", "falling"),
    "grad_norm": Chart("Gradient norm", "falling"),
    "lr": Chart("Learning rate", "from zero"),
    "tokens_per_second": Chart("Tokens per second", "from zero"),
    "peak_memory": Chart("Peak memory, GiB", "from zero", unit=2**30),
    "mfu": Chart("Model FLOPs utilisation, %", "from zero", unit=0.01),
}
"""Any other key gets a chart too, under its own name."""
_REDUNDANT = {
    *("step", "step_seconds", "samples_per_second", "flops_per_device", "hfu"),
    *("seq_length", "nan_steps", "valid_examples"),
}
_FOR_THE_TABLE = ("tokens", "test_loss")


def is_wanted(key: str) -> bool:
    is_closing = key.startswith(("test_", "final_"))  # a single value makes no curve
    return key in _FOR_THE_TABLE or not (key in _REDUNDANT or is_closing)


def charted_keys(logs: Sequence[Log]) -> list[str]:
    present = dict.fromkeys(key for log in logs for key in log.series if key not in _FOR_THE_TABLE)
    return [key for key in CHARTS | present if key in present]


def chart(key: str, logs: Sequence[Log], axis: str) -> dict[str, Any]:
    title, scale, unit = CHARTS.get(key, Chart(key))
    lines = [
        {"run": run, **_line(_along(axis, log, series.steps), series.values / unit)}
        for run, log in enumerate(logs)
        if (series := log.series.get(key))
    ]
    return {"title": title, "scale": scale, "lines": lines}


def _line(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """A line's points. A long series becomes each bucket's mean, and its extreme points."""
    if len(x) <= 2 * BUCKETS:
        return {"points": _points(x, y)}
    edges = np.linspace(0, len(x), BUCKETS + 1).astype(int)
    buckets = [slice(start, stop) for start, stop in pairwise(edges)]
    picks = [each.start + pick(y[each]) for each in buckets for pick in (np.argmin, np.argmax)]
    extremes = np.unique([0, *picks, len(x) - 1])
    means = np.array([(x[each].mean(), y[each].mean()) for each in buckets])
    return {"points": _points(*means.T), "extremes": _points(x[extremes], y[extremes])}


def _points(x: np.ndarray, y: np.ndarray) -> dict[str, list[float]]:
    return {"x": [round(value) for value in x], "y": [float(f"{value:.5g}") for value in y]}


def marks(log: Log, axis: str) -> list[dict[str, Any]]:
    """The marks for each kind of event. Where there are too many, neighbours share one."""
    by_kind: dict[str, list[Event]] = defaultdict(list)
    for event in log.events:
        by_kind[event.kind].append(event)
    found = []
    for kind, events in by_kind.items():
        width = (events[-1].step - events[0].step) / _MOST_MARKS or 1
        groups: dict[float, list[Event]] = defaultdict(list)
        for number, event in enumerate(events):
            groups[event.step // width if len(events) > _MOST_MARKS else number].append(event)
        steps = np.array([group[0].step for group in groups.values()])
        x = [round(value) for value in _along(axis, log, steps)]
        found.append({"kind": kind, "x": x, "text": list(map(_describe, groups.values()))})
    return found


def _describe(group: list[Event]) -> str:
    first, what = group[0], group[0].kind.replace("_", " ")
    if len(group) > 1:
        times = sum(event.times for event in group)
        return f"steps {first.step:,.0f} to {group[-1].step:,.0f}: {what} {times:,} times"
    return f"step {first.step:,.0f}: {what}" + (f", {first.detail:.200}" if first.detail else "")


def _along(axis: str, log: Log, steps: np.ndarray) -> np.ndarray:
    if axis == "steps":
        return steps
    tokens = log.series.get("tokens")
    if tokens is None:
        raise UserError(f"the log in {log.name} counts no tokens. Leave out --by tokens.")
    return np.interp(steps, np.append(0, tokens.steps), np.append(0, tokens.values))
