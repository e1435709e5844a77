"""The console: a live display on a terminal, and elsewhere GPT-NeoX's lines, for log parsers."""

import datetime
import os
import sys
from pathlib import Path

from rich.console import Console as RichConsole
from rich.console import Group
from rich.live import Live
from rich.text import Text
from tqdm import tqdm

from megatron.training.logging.metrics_file import append
from megatron.training.logging.records import Evaluation, Interval

_LONGEST_RULE = 200


class Console:
    """Writes to standard output, or in its place to the file `copy`."""

    def __init__(self, start_step: int, train_iters: int, copy: Path | None = None) -> None:
        self._train_iters = train_iters
        self._copy = copy
        self._live = None
        if not copy and sys.stdout.isatty() and os.environ.get("TTY_COMPATIBLE") != "0":
            self._live = Live(
                self._bar(start_step, "starting"), console=RichConsole(), auto_refresh=False
            )
            self._live.start(refresh=True)
            self._live.console.show_cursor()  # a killed rank could not bring it back

    def write(self, line: str, on_terminal: str | None = None) -> None:
        if self._live:
            self._live.console.print(Text(on_terminal or line))
        elif self._copy:
            append(self._copy, f"{line}\n")
        else:
            print(f"{line}\n", end="", flush=True)

    def interval(self, interval: Interval) -> None:
        brief = (
            f"step {interval.step:>{len(str(self._train_iters))}}  loss {interval.loss:.4f}  "
            f"lr {interval.lr:.2e}  grad norm {interval.grad_norm:.3f}"
        )
        if interval.skipped_steps:
            brief += f"  {interval.skipped_steps} skipped"
        self.write(self._neox_line(interval), on_terminal=brief)
        if self._live:
            speed = [
                f"loss {interval.loss:.4f}",
                f"{interval.tokens_per_second:,.0f} tokens/s",
                f"MFU {interval.mfu:.1%}" if interval.mfu else _flops(interval.flops_per_device),
                f"memory {interval.peak_memory / 2**30:.1f} GiB",
                f"{self._time_left(interval)} left",
            ]
            self._live.update(self._bar(interval.step, "  ".join(speed)), refresh=True)

    def evaluation(self, evaluation: Evaluation) -> None:
        name, data = ("validation", "val") if evaluation.split == "valid" else ("test", "test")
        when = f"iteration {evaluation.step}"
        if evaluation.final:
            when = f"the end of training for {data} data"
        results = evaluation.results()
        line = f" {name} results at {when} | " + "".join(
            f"{key} value: {value:.6E} | " for key, value in results.items()
        )
        others = {} if evaluation.cross_entropy is None else {"perplexity": results["lm_loss_ppl"]}
        others |= evaluation.metrics
        brief = (
            f"{'final ' * evaluation.final}{name} at step {evaluation.step}: "
            f"loss {evaluation.loss:.4f}"
        ) + "".join(f", {key} {round(value, 4):,}" for key, value in others.items())
        brief += "".join(f"\n  {loss:.4f}  {name}" for name, loss in evaluation.by_dataset.items())
        rule = "-" * min(len(line) + 1, _LONGEST_RULE)
        self.write(f"{rule}\n{line}\n{rule}", on_terminal=brief)

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _bar(self, step: int, status: str) -> Group:
        bar = tqdm.format_meter(step, self._train_iters, 0, bar_format="{bar:40} {n:,}/{total:,}")
        return Group(Text(bar), Text(status, style="bold"), Text())

    def _time_left(self, interval: Interval) -> datetime.timedelta:
        steps = self._train_iters - interval.step
        return datetime.timedelta(seconds=round(steps * interval.step_seconds))

    def _neox_line(self, interval: Interval) -> str:
        """GPT-NeoX's fields in its order, then ours."""
        fields = [
            f"samples/sec: {interval.samples_per_second:.3f}",
            f"iteration {interval.step:8d}/{self._train_iters:8d}",
            f"elapsed time per iteration (ms): {interval.step_seconds * 1000:.1f}",
            f"learning rate: {interval.lr:.3E}",
            f"approx flops per GPU: {_flops(interval.flops_per_device)}",
            interval.mfu and f"MFU: {interval.mfu:.2%}",
            interval.hfu and f"HFU: {interval.hfu:.2%}",
            f"lm_loss: {interval.loss:.6E}",
            interval.loss_scale and f"loss scale: {interval.loss_scale:.1f}",
            f"number of skipped iterations: {interval.skipped_steps:3d}",
            f"number of nan iterations: {interval.nan_steps:3d}",
            f"tokens/sec: {interval.tokens_per_second:.0f}",
            f"peak memory (GiB): {interval.peak_memory / 2**30:.2f}",
            f"time left: {self._time_left(interval)}",
        ]
        return "".join(f" {field} |" for field in fields if field)


def _flops(rate: float) -> str:
    prefixes = ["", "K", "M", "G", "T", "P"]
    power = min((len(str(int(rate))) - 1) // 3, len(prefixes) - 1)
    return f"{rate / 1000**power:.1f}{prefixes[power]}FLOPS"
