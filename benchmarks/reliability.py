"""The figures on failures and saving in docs/design/, from real jobs on this machine's CPU.

    python benchmarks/reliability.py [kills recovery memory damage cost] [--kills 100] [--seed 0]

It ends with status 1 if a killed run differs from the unbroken one.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import checkpoint_cost, checkpoint_damage  # noqa: E402
from benchmarks.kills import KillTrial  # noqa: E402
from benchmarks.watched_job import WatchedJob, tiny_config  # noqa: E402

XLA_PYTHON = ROOT / ".venv-xla/bin/python"


def _on_two_ranks(zero: int = 0, **keys: Any) -> dict[str, Any]:
    return {"num_gpus": 2, "zero_optimization": {"stage": zero}, **keys}


# Each with its share of the kills.
LAYOUTS: dict[str, tuple[float, dict[str, Any]]] = {
    "one rank": (0.16, {"num_gpus": 1}),
    "data, ZeRO-1, bf16": (0.18, _on_two_ranks(1, precision="bf16")),
    "data, ZeRO-3, fp16": (0.16, _on_two_ranks(3, precision="fp16")),
    "tensor + sequence": (0.16, _on_two_ranks(model_parallel_size=2, sequence_parallel=True)),
    "pipeline": (0.16, _on_two_ranks(pipe_parallel_size=2)),
    "DeepSpeed, ZeRO-2": (0.10, _on_two_ranks(2, engine="deepspeed")),
    "XLA, data, ZeRO-1": (0.08, _on_two_ranks(1, device="xla")),
}


def kills(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    trial, base = KillTrial(options.seed), tiny_config(folder)
    victims: Counter[str] = Counter()
    phases: list[str] = []
    failed = known_phases = 0
    for number, (name, (share, keys)) in enumerate(LAYOUTS.items()):
        python = options.xla_python if keys.get("device") == "xla" else sys.executable
        if not Path(python).exists():
            yield f"{name}: not run, since there is no {python}. `make test-xla` sets it up"
            continue
        count = max(round(share * options.kills), 2)
        outcome = trial.run(folder / str(number), base | keys, count, str(python))
        victims.update(outcome.victims)
        phases += outcome.phases
        failed += bool(outcome.differences)
        known_phases = known_phases or outcome.known_phases
        verdict = f"DIFFERS in {outcome.differences[:5]}" if outcome.differences else "bit-equal"
        yield f"{name}: {count} kills, {verdict}; {_seconds(outcome.recoveries)}"
    yield f"{victims.total()} kills at random moments: {dict(victims)}"
    yield f"{len(phases)} kills aimed at {len(set(phases))} of a save's {known_phases} phases"
    if failed:
        sys.exit(f"{failed} runs differ from their unbroken twins")


def recovery(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    """The unbroken run goes first, and so warms the compile cache."""
    values = tiny_config(folder) | _on_two_ranks(1, compile=True)
    outcome = KillTrial(options.seed).run(folder, values, 4)
    if outcome.differences:
        sys.exit(f"the compiled run differs in {outcome.differences[:5]}")
    yield f"compiled, on two ranks: {_seconds(outcome.recoveries)}"


def memory(folder: Path, _options: argparse.Namespace) -> Iterator[str]:
    keys = {"train_iters": 5200, "checkpoint_factor": 100, "eval_interval": 100, "num_layers": 1}
    keys |= {"train_batch_size": 4}
    values = tiny_config(folder) | _on_two_ranks(1) | keys
    job = WatchedJob(folder, values | {"tensorboard_dir": str(folder / "board")})
    for step in (150, 1150, 2150, 3150, 4150, 5150):
        job.wait_until(lambda step=step: job.step() >= step)  # type: ignore[misc]
        processes = [job.launcher, *sorted(job.ranks(), key=lambda rank: rank.name())]
        sizes = ", ".join(f"{each.memory_info().rss / 2**20:.1f}" for each in processes)
        yield f"step {step}: the launcher and each rank hold {sizes} MiB"
    job.finish()


def _seconds(recoveries: list[float]) -> str:
    median, longest = statistics.median(recoveries), max(recoveries)
    return f"kill to next step {median:.1f} s (median), {longest:.1f} s (longest)"


PARTS: dict[str, Callable[[Path, argparse.Namespace], Iterator[str]]] = {
    "kills": kills,
    "recovery": recovery,
    "memory": memory,
    "damage": lambda folder, _: checkpoint_damage.measure(folder),
    "cost": lambda folder, _: checkpoint_cost.measure(folder),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--xla-python", type=Path, default=XLA_PYTHON)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    for name in options.parts or PARTS:
        print(f"## {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for line in PARTS[name](Path(folder), options):
                print(line, flush=True)


if __name__ == "__main__":
    main()
