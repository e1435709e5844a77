"""Write one HTML page with the curves of one run or several. It opens without a network.

Drag over a chart to zoom, and double-click to zoom out. The marks show restarts, rollbacks,
skipped steps and divergences. The browser must support DecompressionStream.
"""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megatron.errors import UserError
from megatron.report.comparison import Scored
from megatron.report.logs import log_files, read_log
from megatron.report.page import AXES, OPENING, Ranking, charted_keys, is_wanted, render
from megatron.storage.outputs import OutputFile, add_overwrite_flag, digest
from megatron.sweep import results
from megatron.sweep.folder import RECORD_FILE, SweepFolder


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "places",
        nargs="+",
        type=Path,
        metavar="LOG_DIR",
        help="a run's log_dir, or a sweep's folder",
    )
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("report.html"),
        help="the page to write (default: %(default)s)",
    )
    add(
        "--by",
        choices=list(AXES),
        type=str.lower,
        default="steps",
        help="the horizontal axis (default: %(default)s)",
    )
    add(
        "--steps",
        type=int,
        nargs=2,
        metavar=("FIRST", "LAST"),
        help="draw only this range of steps",
    )
    add_overwrite_flag(parser)
    arguments = parser.parse_intermixed_args(argv)
    files = [path for place in arguments.places for path in log_files(place)]
    places, ranking = _logs_and_ranking(list(dict.fromkeys(arguments.places)))
    # A page of the same logs may be replaced, even if they have grown.
    output = OutputFile(
        arguments.output,
        "--output",
        arguments.overwrite,
        [*files, *(path for place in places for path in log_files(place))],
        command="report",
        work=digest("report", sorted({path.resolve() for path in files})),
        opening=re.escape(OPENING).encode(),
        essence=lambda path: re.findall(rb"<title>.*?</title>", path.read_bytes())[0],
    )
    output.check()
    span = arguments.steps or (0, math.inf)
    logs = [read_log(place, span, is_wanted) for place in places]
    logs = [
        replace(log, name=name or log.name) for log, name in zip(logs, places.values(), strict=True)
    ]
    if not charted_keys(logs):
        remedy = "Widen --steps" if arguments.steps else "A run logs after log_interval steps"
        raise UserError(f"{', '.join(map(str, arguments.places))}: nothing to draw. {remedy}.")
    output.write([render(logs, arguments.by, ranking)])
    for log in logs:
        if log.unreadable_lines:
            print(f"{log.name}: unreadable lines: {log.unreadable_lines:,}", file=sys.stderr)
    print(f"wrote {arguments.output}")


def _logs_and_ranking(given: Sequence[Path]) -> tuple[dict[Path, str | None], Ranking | None]:
    """Each log folder, and a shorter name if it has one. A sweep's runs come best first."""
    places: dict[Path, str | None] = {}
    ranking = None
    for place in given:
        if not (place / RECORD_FILE).is_file():
            places[place] = None
            continue
        folder = SweepFolder.read(place)
        ranked, metric = results.ranked(folder), folder.record.metric
        log_dirs = {trial.name: folder.log_dir(trial) for trial in folder.record.trials}
        for name in (name for result in ranked for name in result.runs):
            if log_files(log_dirs[name])[0].is_file():
                places[log_dirs[name]] = name if len(given) == 1 else None
        if len(given) == 1:
            points = [Scored(each.values, each.mean) for each in ranked if each.mean is not None]
            ranking = Ranking(metric, results.rows(ranked, metric), results.notes(ranked), points)
    return places, ranking
