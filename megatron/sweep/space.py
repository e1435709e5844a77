"""The points of a sweep, as `--over` and `--list` give them."""

import itertools
import json
import math
import re
import shlex
from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from megatron.config import Settings
from megatron.config.optim.specs import SET_BY_DEEPY
from megatron.config.parsing.reader import with_assignments
from megatron.config.parsing.secrets import FREE_FORM_KEYS, is_secret_name, without_secrets
from megatron.config.parsing.settings import entry_of, normalise
from megatron.errors import UserError
from megatron.launch.environment import entries
from megatron.storage.outputs import digest

Point = dict[str, str]
"""Dotted keys, each with a value as `--set` takes it."""
MOST_RUNS = 10_000
_PLACES = ("save", "log_dir", "tensorboard_dir", "s3_path")
_LONGEST_NAME = 100
_MAY_BE_SECRET = "may hold a secret, and a sweep records its values"
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


def assignments(words: Iterable[str], flag: str) -> Point:
    point: Point = {}
    for word in words:
        path, equals, text = word.partition("=")
        if not (equals and path.strip() and text.strip()):
            raise UserError(f"{flag} {path}: write it as key=value, and name the configs first")
        first, *rest = path.strip().split(".")
        if (first := normalise(first)) in _PLACES:
            raise UserError(f"{flag}: the sweep sets {first} for each run. Use --output.")
        if (
            first in FREE_FORM_KEYS
            or any(map(is_secret_name, rest))
            or without_secrets(text) != text
        ):
            raise UserError(f"{flag}: {path} {_MAY_BE_SECRET}")
        key = ".".join([first, *rest])
        point = combined([point, {_short(key): text.strip()}])
    return point


def combined(parts: Iterable[Point]) -> Point:
    point: Point = {}
    for part in parts:
        if twice := point.keys() & part.keys():
            raise UserError(f"{min(twice)} is swept twice. Give all its values in one place.")
        point |= part
    return point


def axis(words: Sequence[str]) -> list[Point]:
    """The points of one `--over`, whose keys take their first values together, and so on."""
    columns = {key: split_values(text, key) for key, text in assignments(words, "--over").items()}
    if len(set(map(len, columns.values()))) > 1:
        counts = ", ".join(f"{key} has {len(values)}" for key, values in columns.items())
        raise UserError(
            f"the keys of one --over move together, and need as many values each: {counts}. "
            "For every combination, give each key an --over of its own."
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def split_values(text: str, key: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    if not all(values) or any(re.fullmatch(r"0\d\d", value) for value in values[1:]):
        raise UserError(f"{key}={text}: commas part the values, so write them as 500,1000,2000")
    return values


def listed(path: Path) -> list[Point]:
    """The points of a file with one on each line, written as the words after `--set`."""
    points = []
    for number, line in entries(path):
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise UserError(f"{path}:{number}: {str(error).lower()}") from None
        points.append(assignments(words, f"{path}:{number}"))
    if not points:
        raise UserError(f"{path} lists no run. Write one on each line, as key=value key=value.")
    return points


def grid(axes: Sequence[Sequence[Point]]) -> list[Point]:
    """Every combination. The middle values come first, since they are the likeliest to be best."""
    if (count := math.prod(map(len, axes))) > MOST_RUNS:
        raise UserError(f"the sweep has {count:,} runs, and may have {MOST_RUNS:,}")
    ranked = [[(abs(n - len(each) / 2), point) for n, point in enumerate(each)] for each in axes]
    rows = sorted(itertools.product(*ranked), key=lambda row: sum(far for far, _ in row))
    return [combined(point for _, point in row) for row in rows]


def applied(settings: Settings, point: Point) -> tuple[Settings, dict[str, Any]]:
    """The settings at a point, and the point's values as they were read."""
    changed = with_assignments(settings, [f"{key}={text}" for key, text in point.items()])
    swept = {settings.full_key(key).partition(".")[0] for key in point} & changed.origins.keys()
    changed = Settings(changed.values, changed.origins | dict.fromkeys(swept, "the sweep"))
    values = {}
    for key, text in point.items():
        value = reduce(entry_of, settings.full_key(key).split("."), changed.values)
        values[key] = text if value is None and "." in key else value  # an alias has moved
        if without_secrets(value) != value:
            raise UserError(f"{key} {_MAY_BE_SECRET}. Sweep single entries, by dotted keys.")
    return changed, values


def without_seed(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "seed"}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def name_of(values: dict[str, Any]) -> str:
    """A run's folder name: its keys and values, with a hash where those do not fit one."""
    text = ",".join(f"{key}={as_text(value)}" for key, value in sorted(values.items())) or "run"
    name = re.sub(r"[^A-Za-z0-9.=,+-]+", "_", text)[:_LONGEST_NAME]
    return name if name == text else f"{name.strip('._')}-{digest(text)[:8]}"


def _short(key: str) -> str:
    name = key.removeprefix("optimizer.params.")
    return name if name in SET_BY_DEEPY else key
