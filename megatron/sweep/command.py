"""The `deepy sweep` command: check every run, claim the folder, train, and summarize."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron.config import LaunchConfig, Settings, TrainingConfig, build_section
from megatron.config.parsing.inputs import config_inputs
from megatron.errors import USER_ERROR_STATUS, UserError
from megatron.launch.fault_tolerance.alerts import Alerts
from megatron.launch.ipc.messages import JobResult
from megatron.storage.atomic import check_writable, locked
from megatron.storage.outputs import OtherWorkError, refuse_own_input
from megatron.sweep import space
from megatron.sweep.folder import RECORD_FILE, SweepFolder, Trial
from megatron.sweep.local import LocalRunner
from megatron.sweep.planning import Planner
from megatron.sweep.results import result_of, summary
from megatron.sweep.search import Search
from megatron.sweep.slurm_array import SlurmRunner, is_queued
from megatron.sweep.space import Point, without_seed
from megatron.sweep.summary import BEST_FILE, RESULTS_FILE, summarize

_LOCK_FOLDER = ".lock"
_SLURM_SEARCH_JOBS = 4


def sweep(
    settings: Settings,
    *,
    over: list[list[str]] | None,
    listed: Path | None,
    search: list[str] | None,
    trials: int,
    seeds: int | None,
    output: Path,
    metric: str,
    maximize: bool,
    predict: list[list[str]] | None,
    jobs: int | None,
    slurm: str | None,
    stop_early: bool,
    dry_run: bool,
    overwrite: bool,
) -> None:
    alerts = Alerts(build_section(LaunchConfig, settings), True, None)
    settings = settings.updated({"on_failure": None, "on_finish": None}, "the sweep")
    planner = Planner(settings, output)
    runs = Runs(planner, _grid(settings, over, listed, seeds, search), search, trials)
    _check_validation(runs.examples, metric)
    targets = [planner.plan(space.assignments(words, "--predict")) for words in predict or ()]
    again = ("failed",) if stop_early else ("failed", "stopped")
    if dry_run:
        folder = _folder_at(output)
        print(runs.describe(folder, folder.named_as_recorded(runs.planned(folder)), again))
        for trial in runs.examples:
            print(f"{trial.name}: {trial.parameters:,} parameters, {trial.tokens:,} tokens")
        return
    inputs = config_inputs(settings) + ([listed] if listed else [])
    # Such as `load` or `teacher`, which may name a checkpoint of an earlier sweep.
    texts = {text for t in runs.examples for text in t.keys.values() if isinstance(text, str)}
    named = [Path(text) for text in texts if os.path.lexists(text)]
    _check_output(output, inputs, overwrite)
    with locked(output / _LOCK_FOLDER, output):
        folder = _folder_at(output)
        runner: LocalRunner | SlurmRunner
        if slurm is None:
            runner = LocalRunner(settings, folder, runs.examples * runs.rounds, jobs, stop_early)
        else:
            round_size = (jobs or _SLURM_SEARCH_JOBS) if search else None
            runner = SlurmRunner(settings, folder, slurm, jobs, stop_early, round_size)
        planned = folder.named_as_recorded(runs.planned(folder))
        if is_queued(folder) and (slurm is None or _differ(planned, folder.record.trials)):
            raise UserError(
                f"{output} has runs in Slurm's queue. Wait for them with the same command, or "
                f"run: scancel {' '.join(folder.record.slurm_jobs)}"
            )
        folder.keep_only(planned, overwrite, inputs + named)
        print(runs.describe(folder, planned, again), flush=True)
        folder.record.metric, folder.record.maximize = metric, maximize
        folder.add(planned)
        for trial in planned:
            if (outcome := folder.outcome(trial)) and outcome.status in again:
                folder.set_outcome(trial, None)
        failure = runner.run(runs.to_train(folder), lambda trial: _print_end(folder, trial))
        results = summarize(folder, settings, targets)
    result = JobResult()
    if failure:
        text = f"{failure.text}. The same command carries on."
        result = JobResult(failure.status, text, is_halt=bool(failure.signal))
    elif bad := [each for each in results if each.status in ("failed", "unfinished")]:
        text = f"{len(bad)} of {len(results)} points failed or are unfinished"
        result = JobResult(1, f"{text}. The same command tries them again.")
    elif results[0].mean is None:
        result = JobResult(USER_ERROR_STATUS, "every point diverged. Try lower learning rates.")
    alerts.ended(result, leads=True)
    sys.exit(result.status)


class Runs:
    """A sweep's runs: a grid's, or those that a search draws at each point of the grid."""

    def __init__(
        self, planner: Planner, grid: Sequence[Point], search: list[str] | None, count: int
    ) -> None:
        self._planner = planner
        self._search = Search(search, count) if search else None
        self.rounds = count if search else 1
        self._by_point: dict[str, list[Point]] = {}
        for point in grid:
            values = without_seed(space.applied(planner.settings, point)[1])
            self._by_point.setdefault(space.name_of(values), []).append(point)
        drawn = self._search.extremes() if self._search else [{}]
        checked = [self._plan(grid, part) for part in drawn]
        self.examples = checked[-1]
        """One run for each point of the grid and each seed."""

    def describe(self, folder: SweepFolder, planned: Sequence[Trial], again: Sequence[str]) -> str:
        """The work that is left. A run that ended with a status in `again` trains once more."""
        recorded = {trial.name: trial.keys for trial in folder.record.trials}
        ended = [
            trial
            for trial in planned
            if recorded.get(trial.name) == trial.keys
            and (outcome := folder.outcome(trial))
            and outcome.status not in again
        ]
        count = self.rounds * len(self.examples)
        flops = self.rounds * sum(trial.flops for trial in self.examples)
        if not ended:
            return f"{count} runs, {flops:.2e} FLOPs in all"
        if len(ended) >= count:
            return f"all {len(ended)} runs ended earlier"
        flops -= sum(trial.flops for trial in ended)
        return f"{count - len(ended)} of {count} runs are left to train, {flops:.2e} FLOPs in all"

    def planned(self, folder: SweepFolder) -> list[Trial]:
        """The runs that are known before any result is. A search's are those drawn earlier."""
        if not self._search:
            return self.examples
        points = self._by_point.values()
        return [
            t
            for seeds in points
            for part in self._drawn(folder, seeds)
            for t in self._plan(seeds, part)
        ]

    def to_train(self, folder: SweepFolder) -> Iterator[Trial]:
        """The runs that have not ended, the longest first. Each draw sees the results so far."""
        for trial in sorted(folder.record.trials, key=lambda trial: -trial.flops):
            if not folder.outcome(trial):
                yield trial
        for _ in range(self.rounds if self._search else 0):
            for seeds in self._by_point.values():
                yield from self._draw(folder, seeds)

    def _draw(self, folder: SweepFolder, seeds: Sequence[Point]) -> list[Trial]:
        assert self._search is not None
        parts = self._drawn(folder, seeds)
        if len(parts) >= self.rounds:
            return []
        tried: list[tuple[Point, float | None]] = []
        for part in parts:
            points = [seed | part for seed in seeds]
            result = result_of(folder, [t for t in folder.record.trials if t.point in points])
            score = (
                math.inf if result.mean is None else result.mean * (-1) ** folder.record.maximize
            )
            tried.append((part, None if result.status == "unfinished" else score))
        refusal = None
        for _ in range(self.rounds):
            if not (drawn := self._search.draw(tried)):
                break
            try:
                trials = self._plan(seeds, drawn)
            except UserError as error:  # such as a width that the heads do not divide
                tried.append((drawn, math.inf))
                refusal = error
                continue
            folder.add(trials)
            return trials
        if refusal:
            print(f"warning: the search found no new point that is valid: {refusal}", flush=True)
        return []

    def _drawn(self, folder: SweepFolder, seeds: Sequence[Point]) -> list[Point]:
        """The searched values of the recorded runs at one point of the grid."""
        assert self._search is not None
        parts: list[Point] = []
        for trial in folder.record.trials:
            part = self._search.drawn_part(trial.point)
            point = without_seed(trial.point)
            if part and part not in parts and any(without_seed(s | part) == point for s in seeds):
                parts.append(part)
        return parts

    def _plan(self, points: Sequence[Point], drawn: Point) -> list[Trial]:
        trials = (self._planner.plan(space.combined([point, drawn])) for point in points)
        return list({trial.name: trial for trial in trials}.values())


def _folder_at(output: Path) -> SweepFolder:
    return SweepFolder.read(output) if (output / RECORD_FILE).exists() else SweepFolder(output)


def _grid(
    settings: Settings,
    over: list[list[str]] | None,
    listed: Path | None,
    seeds: int | None,
    search: list[str] | None,
) -> list[Point]:
    axes = [*([space.listed(listed)] if listed else []), *map(space.axis, over or ())]
    if not (axes or seeds or search):
        raise UserError("there is nothing to sweep. Add, for example: --over lr=1e-3,2e-3,4e-3")
    points = space.grid(axes)
    if not seeds:
        return points
    if len(points) * seeds > space.MOST_RUNS:
        raise UserError(f"--seeds {seeds} would make over {space.MOST_RUNS:,} runs")
    given = Settings({"seed": settings.values.get("seed")}, settings.origins)
    first = build_section(TrainingConfig, given).seed
    return [space.combined([p, {"seed": str(first + n)}]) for n in range(seeds) for p in points]


def _check_validation(trials: Sequence[Trial], metric: str) -> None:
    sizes = {trial.valid_tokens for trial in trials}
    if metric.startswith("valid_") and 0 in sizes:
        raise UserError(
            f"runs are ranked by {metric}, but the config has no validation set. Add one, or "
            "rank by the training loss with --metric loss."
        )
    if metric.startswith("valid_") and len(sizes) > 1:
        raise UserError(
            f"the runs would be validated on {min(sizes):,} to {max(sizes):,} tokens. Give them "
            f"one set, with --set valid_tokens={max(sizes)}."
        )


def _check_output(output: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    check_writable(output / RECORD_FILE, "--output")
    refuse_own_input("--output", [output / BEST_FILE, output / RESULTS_FILE], inputs)
    if not (overwrite or (output / RECORD_FILE).exists()) and any(output.glob("[!.]*")):
        raise OtherWorkError("--output", output, "holds files, and no sweep")


def _differ(planned: Sequence[Trial], recorded: Sequence[Trial]) -> bool:
    return {t.name: t.keys for t in planned} != {t.name: t.keys for t in recorded}


def _print_end(folder: SweepFolder, trial: Trial) -> None:
    result = result_of(folder, [trial])
    said = summary(result.status, result.detail)
    if result.mean is not None:
        said = f"{folder.record.metric} {result.mean:.4f}"
    elif result.status == "failed":
        said += f" (see {folder.log_dir(trial)})"
    print(f"{trial.name}: {said}", flush=True)
