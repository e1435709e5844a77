"""`deepy.py` on XLA's CPU device, as a user runs it."""

import pytest

from tests.backends.xla.runs import largest_difference
from tests.support.harness import column, read_metrics, run_script, train, write_config
from tests.support.probes import layout


@pytest.mark.parametrize(
    "keys",
    [
        layout(data=2, zero=1),
        pytest.param(
            layout(data=2, tensor=2, pipe=2, zero=1, sequence=True), marks=pytest.mark.slow
        ),
    ],
    ids=["data", "3d"],
)
def test_a_run_trains_as_on_the_cpu(base, tmp_path, keys):
    values = base | {"train_iters": 5, "compile": None, "log_dir": str(tmp_path / "xla")}
    config = write_config(tmp_path / "run.yml", values | keys | {"engine": "xla"})
    result = run_script("deepy.py", "train.py", config)
    assert result.returncode == 0, result.stderr
    assert "device: xla" in result.stdout
    metrics = read_metrics(values["log_dir"])
    expected = train(values | {"device": "cpu", "compile": False, "log_dir": str(tmp_path / "cpu")})
    difference = largest_difference(column(metrics, "loss"), column(expected, "loss"))
    print(f"within {difference:.1e}")
    assert difference < 1e-4


def test_verify_compares_xla_with_the_cpu_in_one_process(base, tmp_path):
    config = write_config(tmp_path / "run.yml", base | {"device": "xla", "num_layers": 1})
    result = run_script("deepy.py", "verify", config)
    assert result.returncode == 0, result.stderr
    assert "device: xla" in result.stdout and "the layout matches one process" in result.stdout
