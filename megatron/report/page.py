"""Rendering the HTML page. It embeds Plotly, compressed, and may load nothing."""

import base64
import gzip
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import jinja2
import numpy as np
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

from megatron.report import charts
from megatron.report.logs import Log

OPENING = "<!DOCTYPE html><!-- written by deepy report -->"
_MOST_LISTED_EVENTS = 200


def render(logs: Sequence[Log], axis: str) -> str:
    keys = charts.charted_keys(logs)
    runs = [
        {"name": log.name, "colour": colour, "marks": charts.marks(log, axis)}
        for log, colour in zip(logs, cycle(qualitative.D3))
    ]
    drawn = [charts.chart(key, logs, axis) for key in keys[: charts.MOST_CHARTS]]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return OPENING + templates.get_template("page.html").render(
        data={"axis": axis, "runs": runs, "charts": drawn},
        logs=logs,
        summaries=list(map(_summary, logs)),
        charts_left_out=len(keys) - len(drawn),
        is_thinned=any("extremes" in line for chart in drawn for line in chart["lines"]),
        most_events=_MOST_LISTED_EVENTS,
        plotly=base64.b64encode(gzip.compress(get_plotlyjs().encode(), 6, mtime=0)).decode(),
    )


def _summary(log: Log) -> dict[str, str]:
    def figure(key: str, pick: Callable[[np.ndarray], Any], form: str) -> str:
        return format(pick(log.series[key].values), form) if key in log.series else ""

    counts: Counter[str] = Counter()
    for event in log.events:
        counts[event.kind] += event.times
    last_step = max((series.steps[-1] for series in log.series.values()), default=0)
    return {
        "Step": f"{last_step:,.0f}",
        "Tokens": figure("tokens", np.max, ",.0f"),
        "Last loss": figure("loss", lambda values: values[-1], ".4f"),
        "Best validation": figure("valid_loss", np.min, ".4f"),
        "Test loss": figure("test_loss", lambda values: values[-1], ".4f"),
        "Median tokens/s": figure("tokens_per_second", np.median, ",.0f"),
        "Restarts": f"{counts['resumed']:,}",
        "Rollbacks": f"{counts['rolled_back']:,}",
        "Skipped": f"{counts['skipped']:,}",
    }
