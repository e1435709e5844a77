import json
from pathlib import Path

import pytest

from tests.support.harness import column, read_metrics


def test_the_sweeps_choose_a_learning_rate_and_predict_the_large_run(follow):
    follow("guides/sweep.md")
    rates, batches, sizes = (
        json.loads(Path("sweeps", name, "results.json").read_text())
        for name in ("lr", "batch", "scaling")
    )
    assert rates["results"][0]["values"] == {"lr": 0.01}
    assert column(batches["results"], "values")[-1] == {"train_batch_size": 16}
    loss = column(read_metrics("runs/base/logs"), "valid_loss")[-1]
    assert loss < min(column(sizes["results"], "mean"))
    assert loss == pytest.approx(sizes["scaling"]["predictions"][0]["loss"], rel=0.1)
