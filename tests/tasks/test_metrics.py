import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference

from megatron.config.task import TaskConfig
from megatron.tasks import embedding, task_of

NAMES = ["a", "b", "c", "d"]


def classifier(kind):
    return task_of(TaskConfig(task="classification", problem_type=kind, label_names=NAMES))


@settings(max_examples=20)
@given(st.integers(1, 30), st.integers(0, 2**31))
def test_metrics_are_those_of_scikit_learn_on_the_predictions(count, seed):
    outputs, values = torch.randn(2, count, 4, generator=torch.Generator().manual_seed(seed))

    task, wanted = classifier("single_label_classification"), values.argmax(1)
    chosen = [NAMES.index(row["label"]) for row in task.predictions(outputs)]
    found = task.metrics(outputs[:, None], wanted)
    assert found["accuracy"] == reference.accuracy_score(wanted, chosen)
    assert found["f1"] == pytest.approx(reference.f1_score(wanted, chosen, average="macro"))

    task, wanted = classifier("multi_label_classification"), values > 0
    wanted[0] = True
    chosen = [[name in row["labels"] for name in NAMES] for row in task.predictions(outputs)]
    found = task.metrics(outputs[:, None], wanted)
    assert found["accuracy"] == reference.accuracy_score(wanted, chosen)
    for name, average in (("f1", "macro"), ("micro_f1", "micro")):
        assert found[name] == pytest.approx(reference.f1_score(wanted, chosen, average=average))

    task = classifier("regression")
    chosen = [list(row["values"].values()) for row in task.predictions(outputs)]
    found = task.metrics(outputs[:, None], values)
    squared = pytest.approx(reference.mean_squared_error(values, chosen), rel=1e-5)
    assert (found["loss"], found["rmse"] ** 2) == (squared, squared)
    assert found["mae"] == pytest.approx(reference.mean_absolute_error(values, chosen))


def test_texts_are_ranked_among_all_positives_and_ties_count_against_them(monkeypatch):
    task, none = task_of(TaskConfig(task="embedding")), torch.empty(4, 0)
    texts = torch.tensor([[1, 0, 0, 0], [0, 0.6, 0.8, 0], [0, 0, 1, 0], [0.5, 0.5, 0.5, 0.5]])
    outputs = torch.stack([texts, torch.eye(4)], dim=1)
    found = task.metrics(outputs, none)
    assert (found["accuracy"], found["mrr"]) == (0.5, (1 + 1 / 2 + 1 + 1 / 4) / 4)
    monkeypatch.setattr(embedding, "MAX_CANDIDATES", 3)
    assert task.metrics(outputs, none)["mrr"] == (1 + 1 + 1 + 1 / 2) / 4
