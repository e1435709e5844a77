"""The console: a progress bar on a terminal, and plain lines in a file or a batch job's log."""

import datetime
import os
import sys
from pathlib import Path

from rich.console import Console as RichConsole
from rich.console import Group
from rich.live import Live
from rich.text import Text
from tqdm import tqdm

from megatron.config.reporting import ReportingConfig
from megatron.training.logging.metrics_file import append
from megatron.training.logging.records import Evaluation, Interval

_LONGEST_RULE = 200
_WIDEST_BAR = 79


class Console:
    """Writes to standard output, or in its place to the file `copy`.

    In a log, GPT-NeoX's line comes before each short line. Scripts search for GPT-NeoX's words
    (`iteration`, `lm_loss`, `MFU:`), so the short lines must not contain them.
    """

    def __init__(
        self, config: ReportingConfig, start_step: int, train_iters: int, copy: Path | None = None
    ) -> None:
        self._train_iters = train_iters
        self._copy = copy
        self._has_neox_lines = config.neox_log_lines
        self._live: Live | None = None
        if not copy and sys.stdout.isatty() and os.environ.get("TTY_COMPATIBLE") != "0":
            self._live = Live(console=RichConsole(), auto_refresh=False, transient=True)
            self._live.start()
            self._live.console.show_cursor()  # a killed rank could not bring it back
            first = (start_step // config.log_interval + 1) * config.log_interval
            self._draw(start_step, "", f"the next update is at step {min(first, train_iters)}")

    def write(self, line: str) -> None:
        if self._live:
            self._live.console.print(Text(line))
        elif self._copy:
            append(self._copy, f"{line}\n")
        else:
            print(f"{line}\n", end="", flush=True)

    def interval(self, interval: Interval, seconds_left: float | None) -> None:
        step = f"step {interval.step:>{len(str(self._train_iters))}}"
        loss = f"loss {interval.loss:.4f}  lr {interval.lr:.2e}"
        gradient = f"grad norm {interval.grad_norm:.3f}"
        gradient += f"  {interval.skipped_steps} skipped" * bool(interval.skipped_steps)
        use = f"MFU {interval.mfu:.1%}" if interval.mfu else _flops(interval.flops_per_device, " ")
        speed = f"{interval.tokens_per_second:,.0f} tokens/s  {use}"
        left = "" if seconds_left is None else f"  {duration(seconds_left)} left"
        if self._live:
            self.write(f"{step}  {loss}  {gradient}")
            memory = f"{interval.peak_memory / 2**30:.1f} GiB"
            self._draw(interval.step, left, f"{loss}  {speed}  memory {memory}")
        else:
            short = f"{step}/{self._train_iters}  {loss}  {gradient}  {speed}{left}"
            self._write_both(self._neox_line(interval, seconds_left), short)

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
        title = f"final {name}" if evaluation.final else f"{name} at step {evaluation.step}"
        short = f"{title}: loss {evaluation.loss:.4f}"
        short += "".join(f"  {key} {_number(value)}" for key, value in others.items())
        short += "".join(f"\n  {loss:.4f}  {name}" for name, loss in evaluation.by_dataset.items())
        rule = "-" * min(len(line) + 1, _LONGEST_RULE)
        self._write_both(f"{rule}\n{line}\n{rule}", short)

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _write_both(self, neox: str, short: str) -> None:
        self.write(f"{neox}\n{short}" if self._has_neox_lines and not self._live else short)

    def _draw(self, step: int, left: str, status: str) -> None:
        assert self._live
        bar = tqdm.format_meter(
            step,
            self._train_iters,
            elapsed=0,
            ncols=min(self._live.console.width, _WIDEST_BAR),
            bar_format="{percentage:3.0f}%|{bar}| step {n}/{total}" + left,
        )
        self._live.update(Group(Text(bar), Text(status, style="bold"), Text()), refresh=True)

    def _neox_line(self, interval: Interval, seconds_left: float | None) -> str:
        """GPT-NeoX's fields in its order, then ours. Scripts parse it, so it must not change."""
        if seconds_left is None:
            seconds_left = (self._train_iters - interval.step) * interval.step_seconds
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
            f"time left: {datetime.timedelta(seconds=round(seconds_left))}",
        ]
        return "".join(f" {field} |" for field in fields if field)


def duration(seconds: float) -> str:
    """A time in its two largest units, such as `3h 05m`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def _number(value: float) -> str:
    return f"{round(value, 4 if abs(value) < 10 else 2):,}"


def _flops(rate: float, space: str = "") -> str:
    prefixes = ["", "K", "M", "G", "T", "P"]
    power = min((len(str(int(rate))) - 1) // 3, len(prefixes) - 1)
    return f"{rate / 1000**power:.1f}{space}{prefixes[power]}FLOPS"
