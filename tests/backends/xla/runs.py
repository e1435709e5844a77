"""Whole runs of the train loop, several to a process, with XLA's counters at each logged step."""

from dataclasses import dataclass

from megatron.backends import xla_backend
from megatron.config import Settings
from megatron.training import loop
from megatron.training.metrics import metric
from tests.support.harness import column, read_metrics, run_ranks


@dataclass
class Outcome:
    metrics: list
    graphs: list
    """For each rank, the graphs that its process had compiled by each logged step."""
    fallbacks: set

    def __getitem__(self, key):
        return column(self.metrics, key)


def _train_each(configs):
    counts, results = [], []

    @metric
    def count_graphs(engine, batch):
        if engine.model.device.type == "xla":
            counts.append(xla_backend().compiled_graphs())
        return {}

    for values in configs:
        loop.train(Settings().updated(values, "the test"))
        on_xla = values["device"] == "xla"
        results.append((counts.copy(), xla_backend().host_fallbacks() if on_xla else []))
        counts.clear()
    return results


def train_each(folder, ranks, device, configs):
    """Each run logs to a folder of its name. Unless told otherwise it saves there too."""
    complete = [
        {"device": device, "log_dir": str(folder / name), "save": str(folder / name / "save")} | c
        for name, c in configs.items()
    ]
    by_run = zip(*run_ranks(ranks, _train_each, complete), strict=True)
    return {
        name: Outcome(
            read_metrics(folder / name),
            [counts for counts, _ in by_rank],
            {name for _, fallbacks in by_rank for name in fallbacks},
        )
        for name, by_rank in zip(configs, by_run, strict=True)
    }


def largest_difference(actual, expected):
    assert len(actual) == len(expected) > 0
    return max(abs(a - b) for a, b in zip(actual, expected, strict=True))
