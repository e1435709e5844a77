"""The scaling fit, on losses drawn from a known law."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config import Settings
from megatron.sweep import scaling_law
from megatron.sweep.scaling_law import ScalingLaw, Size
from megatron.sweep.summary import summarize
from tests.sweep.records import recorded
from tests.sweep.test_outcomes import write


def size(parameters, tokens):
    return Size(parameters, tokens, 6 * parameters * tokens)


def chinchilla(each, alpha=0.34, beta=0.28):
    return 1.69 + 406.4 / each.parameters**alpha + 410.7 / each.tokens**beta


GRID = [size(n * 10**7, d * 10**8) for n in (1, 2, 4, 8) for d in (2, 6, 18)]
LARGER = size(16 * 10**7, 36 * 10**8)


@settings(max_examples=10)
@given(st.floats(0.2, 0.5), st.floats(0.2, 0.45))
def test_exact_losses_give_the_law_and_its_optimal_size(alpha, beta):
    law = ScalingLaw.fit(GRID, [chinchilla(each, alpha, beta) for each in GRID])
    expected = {"E": 1.69, "A": 406.4, "B": 410.7, "alpha": alpha, "beta": beta}
    assert law.constants() == pytest.approx(expected, rel=0.02)
    candidates = [size(n, 1e21 / 6 / n) for n in np.geomspace(1e5, 1e14, 4000)]
    best = min(candidates, key=lambda each: chinchilla(each, alpha, beta))
    assert law.optimal(1e21) == pytest.approx(best, rel=0.03)
    assert abs(law.backtest()) < 1e-3


def test_the_interval_covers_the_loss_about_nine_times_in_ten(monkeypatch):
    monkeypatch.setattr(scaling_law, "_RESAMPLES", 30)
    random, covered, widths = np.random.default_rng(1), 0, []
    for _ in range(20):
        *losses, actual = [chinchilla(s) * random.lognormal(0, 0.003) for s in [*GRID, LARGER]]
        [prediction] = ScalingLaw.fit(GRID, losses).predict([LARGER])
        covered += prediction.low < actual < prediction.high
        widths.append(prediction.high / prediction.low - 1)
    assert covered >= 15
    assert np.median(widths) < 0.04


def test_a_ladder_predicts_along_itself_and_has_no_optimal_size():
    ladder = [size(n * 10**7, 20 * n * 10**7) for n in (1, 2, 4, 8, 16, 32)]
    law = ScalingLaw.fit(ladder[:-1], list(map(chinchilla, ladder[:-1])))
    assert law.variables == ("flops",)
    assert law.loss(ladder[-1]) == pytest.approx(chinchilla(ladder[-1]), rel=2e-3)
    assert law.optimal(1e21) is None
    assert law.covers(ladder[-1])
    assert not law.covers(size(10**7, 10**11))


def test_a_law_in_one_quantity_needs_the_other_to_stay():
    def variables(sizes):
        law = ScalingLaw.fit(sizes, list(map(chinchilla, sizes)))
        return law and law.variables

    assert variables(GRID[::3]) == ("parameters",)
    assert variables([size(10**7, d * 10**8) for d in (1, 2, 4, 8)]) == ("tokens",)
    assert variables([GRID[n] for n in (0, 3, 8, 11)]) is None


@pytest.mark.parametrize("sizes", [GRID[:1], GRID[:3], GRID[:6], GRID[::4]])
def test_too_few_sizes_give_no_law(sizes):
    assert ScalingLaw.fit(sizes, list(map(chinchilla, sizes))) is None


@pytest.mark.usefixtures("in_scratch_folder")
def test_a_sweep_fits_the_best_rate_of_each_size(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    points = [s._asdict() | {"lr": lr} for s in GRID for lr in (1, 2)]
    folder = recorded([*points, LARGER._asdict()])
    target = folder.record.trials.pop()
    for trial in folder.record.trials:
        penalty = (trial.values["lr"] == 2) == (trial.parameters > 3 * 10**7)
        write(folder, trial, [{"step": 1, "valid_loss": chinchilla(trial) + penalty}])
    summarize(folder, Settings(), [target])
    scaling = json.loads((folder.path / "results.json").read_text())["scaling"]
    asked, optimal = scaling["predictions"]
    assert asked["loss"] == pytest.approx(chinchilla(LARGER), rel=1e-4)
    assert optimal["flops"] == asked["flops"] and optimal["loss"] < asked["loss"]
    said = capsys.readouterr().out
    assert "valid_loss = 1.69 + 406.4 / parameters^0.340 + 410.7 /" in said
    assert "A fit without the largest run predicts that run 0.0% off." in said
    assert f"It extrapolates: the runs had {GRID[0].tokens:,} to {GRID[-1].tokens:,} tokens" in said
    assert max(len(line) for line in said.splitlines() if " " in line) <= 80
    assert said.count(" lr=1\n") == len(GRID)
