"""The step lines, the progress bar and the estimate of the time left."""

import io
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.text import Text

from megatron.checkpoint import Counters
from megatron.config import Settings
from megatron.config.reporting import ReportingConfig
from megatron.engines import TorchEngine
from megatron.training import meter
from megatron.training.callbacks.evaluation import Evaluator
from megatron.training.logging.console import Console, duration
from megatron.training.logging.records import Evaluation, Interval
from megatron.training.logging.time_left import TimeLeft
from megatron.training.loop import train
from megatron.training.run import plan_run
from megatron.training.saver import Saver

INTERVAL = Interval(100, 3.5, 1e-3, 0.5, 1, 2.0, 4, 8192, 2048, 4e14, 0.4, 0.4, 2**31, None, 0, 0)
STEP_LINE = (
    "step  100/1000  loss 3.5000  lr 1.00e-03  grad norm 0.500  8,192 tokens/s  MFU 40.0%  "
    "30m 00s left"
)
VALIDATION_LINE = "validation at step 100: loss 3.0000  perplexity 20.09"


def show(interval=INTERVAL, train_iters=1000, seconds_left=1800, **keys):
    console = Console(ReportingConfig(**keys), 0, train_iters)
    console.interval(interval, seconds_left)
    console.evaluation(Evaluation(100, "valid", False, 3.0, None, {}, cross_entropy=3.0))
    console.close()


def test_a_log_has_neoxs_lines_and_short_ones(capsys):
    show()
    neox, step, rule, validation, second_rule, short = capsys.readouterr().out.splitlines()
    assert neox == (
        " samples/sec: 4.000 | iteration      100/    1000 | elapsed time per iteration (ms): "
        "2000.0 | learning rate: 1.000E-03 | approx flops per GPU: 400.0TFLOPS | MFU: 40.00% | "
        "HFU: 40.00% | lm_loss: 3.500000E+00 | number of skipped iterations:   0 | number of nan "
        "iterations:   0 | tokens/sec: 8192 | peak memory (GiB): 2.00 | time left: 0:30:00 |"
    )
    assert validation == (
        " validation results at iteration 100 | lm_loss value: 3.000000E+00 | "
        "lm_loss_ppl value: 2.008554E+01 | "
    )
    assert rule == second_rule == "-" * (len(validation) + 1)
    assert (step, short) == (STEP_LINE, VALIDATION_LINE)


def test_neoxs_lines_can_be_turned_off(capsys):
    show(neox_log_lines=False)
    assert capsys.readouterr().out.splitlines() == [STEP_LINE, VALIDATION_LINE]


def test_a_first_step_on_a_device_with_no_known_peak(capsys):
    show(replace(INTERVAL, mfu=None, hfu=None), seconds_left=None)
    neox, step, *_ = capsys.readouterr().out.splitlines()
    assert neox.endswith("| time left: 0:30:00 |")
    assert step.endswith("8,192 tokens/s  400.0 TFLOPS")


def test_the_bar_of_a_large_run_fits_80_columns(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    large = replace(INTERVAL, step=143_000, tokens_per_second=12e6, peak_memory=130 * 2**30)
    show(large, 1_430_000, 40 * 86400)
    lines = [Text.from_ansi(line).plain for line in screen.getvalue().splitlines()]
    assert "loss 3.5000  lr 1.00e-03  12,000,000 tokens/s  MFU 40.0%  memory 130.0 GiB" in lines
    bar = r" 10%\|.{20,}\| step 143000/1430000  40d 00h left"
    assert any(re.fullmatch(bar, line) for line in lines)
    assert VALIDATION_LINE in lines and "lm_loss" not in screen.getvalue()


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.2, "0s"), (59.7, "1m 00s"), (3900, "1h 05m"), (90000, "1d 01h")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize(("is_compiled", "expected"), [(True, 8), (False, 8 + 2 * 100)])
def test_an_evaluation_that_compiles_is_not_extrapolated(tiny, is_compiled, expected):
    estimate = TimeLeft(plan_run(Settings().updated(tiny, "the test"), 1), is_compiled)
    assert estimate.seconds_after(1) is None
    estimate.add_steps(Counters(), Counters(samples=8, tokens=128), seconds=1)
    estimate.add_pause("evaluation", 100)
    assert estimate.seconds_after(2) == expected  # 8 steps, and validations at steps 5 and 10


def test_time_left_leaves_out_compilation_and_counts_pauses_and_later_phases(
    tiny, tmp_path, monkeypatch, capsys
):
    """On a simulated clock, the estimate is compared with the time that then passes."""
    clock = SimpleNamespace(now=0.0, compilation=0.0, at_step=[])
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def slow_down(owner, name, seconds):
        original = getattr(owner, name)

        def slowed(*arguments, **keywords):
            clock.now += seconds(*arguments)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, slowed)

    def step_seconds(engine, batch):
        seconds, clock.compilation = clock.compilation + batch.tokens.numel() / 128, 0
        clock.at_step.append(clock.now + seconds)
        return seconds

    slow_down(TorchEngine, "accumulate", step_seconds)
    slow_down(Evaluator, "_evaluate", lambda *_: 7)
    slow_down(Saver, "save", lambda saver, counters, _: 3 * saver.would_save(counters.step))
    keys = {"train_iters": 20, "eval_interval": 2, "checkpoint_factor": 4, "exit_interval": 10}
    keys |= {"save": str(tmp_path / "save"), "log_interval": 2}
    keys |= {"data_phases": [{"step": 15, "train_batch_size": 16}]}
    for _ in range(2):
        clock.compilation = 1000
        train(Settings().updated(tiny | keys, "the test"))
    output = capsys.readouterr().out
    lines = re.findall(r"^step +(\d+)/20 .*  (?:(\d+)m )?(\d+)s left$", output, re.MULTILINE)
    left = {int(step): 60 * int(minutes or 0) + int(seconds) for step, minutes, seconds in lines}
    steps_alone = 6 * 2
    assert (left[2], left[12]) == (12 + steps_alone, 2 + steps_alone)
    end = clock.at_step[-1] + 7 + 3  # the last step's validation and save
    for step in (14, 16, 18, 20):
        assert left[step] == end - clock.at_step[step - 1]
    assert re.search(r"finished: 20 steps, 3,328 tokens; 10 of them took \d+s\n$", output)
