"""The end of a sweep: the ranked table, the scaling law, and the files that hold them."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import yaml

from megatron.config import Settings
from megatron.sweep.folder import SweepFolder, Trial
from megatron.sweep.results import Result, notes, ranked, table, wrapped
from megatron.sweep.scaling_law import ScalingLaw, Size

RESULTS_FILE, BEST_FILE = "results.json", "best.yml"
_OPTIMAL = "compute-optimal"
_BATCH_SPLIT_KEYS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_COMPUTE_FACTORS = (4, 16, 64)
_INCOMPARABLE = ("the data's checksum", "task")


def summarize(folder: SweepFolder, settings: Settings, targets: Sequence[Trial]) -> list[Result]:
    """Print and write the results. `targets` are the runs whose losses are to be predicted."""
    results, record = ranked(folder), folder.record
    print("", table(results, record.metric), *notes(results), sep="\n")
    scaling = None
    if law := fitted_law(folder, results):
        scaling = _scaling(law, targets)
        print("", *map(wrapped, _describe(scaling, record.metric, law.sizes)), sep="\n")
    elif targets:
        print(
            "\nno prediction: a scaling law needs finished runs on the same data, of 3 sizes and "
            "3 budgets in 6 combinations or more, or of 4 sizes or 4 budgets"
        )
    content = {"metric": record.metric, "results": list(map(asdict, results)), "scaling": scaling}
    folder.write(RESULTS_FILE, json.dumps({"version": 1} | content, indent=1))
    written = [RESULTS_FILE]
    if results and results[0].mean is not None:
        best = {settings.full_key(key): value for key, value in results[0].values.items()}
        if "train_batch_size" in best:  # the config's own split may not divide the best batch
            best = {key: settings.values.get(key) for key in _BATCH_SPLIT_KEYS} | best
        folder.write(BEST_FILE, yaml.safe_dump({"overrides": best}, sort_keys=False).rstrip())
        written.append(BEST_FILE)
    else:
        (folder.path / BEST_FILE).unlink(missing_ok=True)
    print(f"\nwrote {' and '.join(str(folder.path / name) for name in written)}")
    return results


def fitted_law(folder: SweepFolder, results: Sequence[Result]) -> ScalingLaw | None:
    """The law of the best result at each size and budget."""
    record, best = folder.record, {}
    kinds = {json.dumps([trial.keys.get(key) for key in _INCOMPARABLE]) for trial in record.trials}
    if record.maximize or len(kinds) > 1:
        return None
    for result in reversed(results):
        if result.mean is not None:
            size = Size(result.parameters, result.tokens, result.flops)
            # Batch sizes round one budget to slightly different numbers of tokens.
            best[result.parameters, round(20 * math.log(result.tokens))] = size, result.mean
    return ScalingLaw.fit(*zip(*best.values(), strict=True)) if best else None


def _scaling(law: ScalingLaw, targets: Sequence[Trial]) -> dict[str, Any]:
    largest = max(law.sizes, key=lambda size: size.flops)
    wanted: list[tuple[str, Size | None]] = []
    for target in targets:
        size = Size(target.parameters, target.tokens, target.flops)
        wanted.append((target.name, size if law.covers(size) else None))
        if not law.covers(size):
            print(f"note: to predict {target.name}, sweep sizes and budgets separately")
        wanted.append((f"{_OPTIMAL} for those FLOPs", law.optimal(target.flops)))
    for factor in () if targets else _COMPUTE_FACTORS:
        flops = factor * largest.flops
        wanted.append((f"{_OPTIMAL} at {factor}x the largest run", law.optimal(flops)))
    sizes = [(name, size) for name, size in wanted if size]
    predictions = law.predict([size for _, size in sizes]) if sizes else []
    return {
        "variables": law.variables,
        "constants": law.constants(),
        "points": len(law.sizes),
        "error": law.error,
        "backtest_error": law.backtest(),
        "predictions": [
            {"name": name, **size._asdict(), **prediction._asdict()}
            for (name, size), prediction in zip(sizes, predictions, strict=True)
        ],
    }


def _describe(scaling: dict[str, Any], metric: str, runs: Sequence[Size]) -> list[str]:
    floor, *rest = scaling["constants"].values()
    names = scaling["variables"]
    terms = zip(rest, names, rest[len(names) :], strict=False)
    formula = "".join(f" + {factor:.4g} / {name}^{power:.3f}" for factor, name, power in terms)
    lines = [f"scaling law: {metric} = {floor:.4g}{formula}"]
    lines.append(f"  The {scaling['points']} points deviate from it by {scaling['error']:.2%}.")
    if (missed := scaling["backtest_error"]) is not None:
        lines.append(f"  A fit without the largest run predicts that run {abs(missed):.1%} off.")
    for each in scaling["predictions"]:
        lines += [
            f"{each['name']}:",
            f"  {each['parameters']:,.0f} parameters, {each['tokens']:,.0f} tokens, "
            f"{each['flops']:.2e} FLOPs",
            f"  predicted {metric} {each['loss']:.4f}, "
            f"90% interval {each['low']:.4f} to {each['high']:.4f}",
        ]
    optimal = [each for each in scaling["predictions"] if each["name"].startswith(_OPTIMAL)]
    return lines + _explain_optimal(optimal, runs) if optimal else lines


def _explain_optimal(optimal: Sequence[dict[str, Any]], runs: Sequence[Size]) -> list[str]:
    lines = [f"note: {_OPTIMAL} is the size and budget with the lowest predicted loss."]
    for name in ("parameters", "tokens"):
        low, high = (end(getattr(run, name) for run in runs) for end in (min, max))
        if not all(low <= each[name] <= high for each in optimal):
            lines.append(f"  It extrapolates: the runs had {low:,.0f} to {high:,.0f} {name}.")
    return lines
