"""Write one HTML page with the curves of one run or several. It opens without a network."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron.errors import UserError
from megatron.report.logs import log_files, read_log
from megatron.report.page import OPENING, charted_keys, is_wanted, render
from megatron.storage.outputs import OutputFile, add_overwrite_flag, digest


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("places", nargs="+", type=Path, metavar="LOG_DIR", help="folders with a metrics.jsonl")
    add("-o", "--output", type=Path, default=Path("report.html"), help="default: %(default)s")
    add("--by", choices=["steps", "tokens"], default="steps", help="the horizontal axis")
    add("--steps", type=int, nargs=2, metavar=("FIRST", "LAST"), help="draw these steps only")
    add_overwrite_flag(parser)
    arguments = parser.parse_intermixed_args(argv)
    files = [path for place in arguments.places for path in log_files(place)]
    # A page of the same logs may be replaced, even if they have grown.
    output = OutputFile(
        arguments.output,
        "--output",
        arguments.overwrite,
        files,
        command="report",
        work=digest("report", sorted({path.resolve() for path in files})),
        opening=re.escape(OPENING).encode(),
        essence=lambda path: re.findall(rb"<title>.*?</title>", path.read_bytes())[0],
    )
    output.check()
    span = arguments.steps or (0, math.inf)
    logs = [read_log(place, span, is_wanted) for place in dict.fromkeys(arguments.places)]
    if not charted_keys(logs):
        remedy = "Widen --steps" if arguments.steps else "A run logs after log_interval steps"
        raise UserError(f"{', '.join(log.name for log in logs)}: nothing to draw. {remedy}.")
    output.write([render(logs, arguments.by)])
    for log in logs:
        if log.unreadable_lines:
            print(f"{log.name}: unreadable lines: {log.unreadable_lines:,}", file=sys.stderr)
    print(f"wrote {arguments.output}")
