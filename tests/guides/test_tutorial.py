import json
import math
from pathlib import Path

from tests.support.harness import column, read_metrics


def test_the_tutorial_trains_a_model_that_transformers_runs(follow):
    printed = follow("tutorial.md")
    metrics = read_metrics("runs/config/logs")
    steps = [line["step"] for line in metrics if "loss" in line]
    assert steps[:29] == list(range(10, 300, 10))
    loss = column(metrics, "valid_loss")[-1]
    assert loss < 0.6 * math.log(2048)
    assert json.loads(Path("samples.jsonl").read_text())["text"].strip()
    assert f"{loss:.5g}" in Path("report.html").read_text()
    assert len(printed.of("deepy export").partition("\nimport")[2].strip()) > 10
