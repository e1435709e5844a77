"""The `Callback` base class, and the `Trainer` that its hooks receive."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any, SupportsFloat

from megatron.checkpoint import Counters
from megatron.engines import TorchEngine
from megatron.engines.batch import StepBatch
from megatron.errors import UserError
from megatron.runtime import heartbeat, launcher_events
from megatron.training.logging.records import RESERVED_KEYS, Evaluation
from megatron.training.logging.reporting import Reporter
from megatron.training.meter import Meter
from megatron.training.run import Run
from megatron.training.saver import Saver


class Rollback(Exception):
    """Restarts the run, in the same process, from the checkpoint that `Saver.rewind` chose."""


class Callback:
    """Work around the training steps. Override the hooks that you need.

    Every rank calls each hook, so hooks may use collectives. The config's callbacks run in their
    listed order, before the built-in ones.
    """

    def __init_subclass__(cls) -> None:
        for name in vars(cls):
            if name.startswith(("on_", "before_", "after_")) and not hasattr(Callback, name):
                hooks = ", ".join(each for each in vars(Callback) if not each.startswith("_"))
                raise UserError(f"{cls.__name__}.{name} is not a hook. The hooks are {hooks}.")

    def on_start(self, trainer: "Trainer") -> None:
        """Runs before the first step of a job, and after a rollback. Any state is loaded."""

    def before_step(self, trainer: "Trainer", batch: StepBatch) -> None:
        """Runs before the forward pass, with this data rank's batch."""

    def before_update(self, trainer: "Trainer", batch: StepBatch) -> None:
        """Runs after the backward pass. `shard.values.grad` is still scaled, and not clipped."""

    def after_step(self, trainer: "Trainer") -> None:
        """Runs after the optimizer's update, before the step is logged, saved or evaluated."""

    def between_steps(self, trainer: "Trainer") -> None:
        """Runs after every `after_step`. The built-in callbacks save and evaluate here."""

    def on_loss(self, trainer: "Trainer", step: int, loss: float, skipped: bool) -> None:
        """Receives each step's loss, up to 50 steps late but always before a save."""

    def on_save(self, trainer: "Trainer") -> None:
        """Runs just before `state_dict` is taken for a checkpoint of this step."""

    def on_evaluation(self, trainer: "Trainer", evaluation: Evaluation) -> None:
        """Receives the result on the validation or test set.

        A step is saved before it is evaluated, so a resume from that step repeats this call.
        """

    def on_end(self, trainer: "Trainer") -> None:
        """Runs after the run's last step, before its final save and evaluations.

        It runs again if the command of a finished run is repeated.
        """

    def on_exit(self, trainer: "Trainer") -> None:
        """Runs last in a job that ends or stops without an error, once its last save has begun."""

    def close(self) -> None:
        """Release resources. This also runs after an error, and before a rollback."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save with each checkpoint, under keys that are identifiers.

        A value is JSON or a tensor, of which rank 0's is saved, or else a `dict[Shard, Tensor]`
        with tensors shaped like each `shard.values`, which resumes on any layout. A callback starts
        without state under `finetune` or `no_load_optim`, and from a milestone or an average.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the checkpoint's state, if it has any. Plain tensors arrive on the CPU."""


class Trainer:
    """A run in progress, as callbacks see it. All ranks must make the same requests."""

    def __init__(self, run: Run, engine: TorchEngine, resources: ExitStack) -> None:
        self.run, self.config, self.engine, self.model = run, run.config, engine, engine.model
        self.step = run.start.counters.step
        """The step in progress or just finished, counted from 1."""
        self.step_began = time.monotonic()
        self.callbacks: dict[str, Callback] = {}
        self.save_requested = self.evaluation_requested = False
        self.stop_reason: str | None = None
        self.stops_at_once = self.has_ended = False
        self._resources = resources
        # The saver comes first, for its lock: a second job must not touch the logs either.
        self.saver = resources.enter_context(closing(Saver(run, engine)))
        self.reporter = reporter = Reporter(run, engine.model, self.saver)
        resources.push(lambda kind, *_: reporter.close(kind not in (None, Rollback)))
        self.meter = Meter(run, engine.model, reporter, lambda *read: self.call("on_loss", *read))
        reporter.print(*self.saver.messages())

    @property
    def is_logged_step(self) -> bool:
        return self.step % self.config.reporting.log_interval == 0

    def counters(self) -> Counters:
        """Return the steps, samples and tokens so far. This waits for the device."""
        return self.meter.counters()

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Send rank 0's values to the trackers, and those without a `/` to `metrics.jsonl` too.

        A layer's value, such as `NAME/block3`, also goes to `metrics.jsonl`.
        Reading a device tensor waits for the device, so check `is_logged_step` first.
        """
        if taken := values.keys() & RESERVED_KEYS:
            raise UserError(f"a metric is called {min(taken)}, which deepy logs itself. Rename it.")
        numbers = {name: float(value) for name, value in values.items()}
        if self.meter.measured is None:
            self.reporter.extra_metrics(self.step, numbers, final=self.has_ended)
        else:
            self.meter.measured |= numbers

    def request_save(self) -> None:
        """Save a checkpoint of this step, unless `save` is unset or the last losses were bad."""
        self.save_requested = True

    def request_evaluation(self) -> None:
        """Score the validation set after this step."""
        self.evaluation_requested = True

    def request_stop(self, reason: str, at_once: bool = False) -> None:
        """Save and exit after this step. `at_once` leaves a due evaluation to the resume."""
        if self.step < self.run.train_iters:
            if self.stop_reason is None:
                self.stop_reason = reason
                self.reporter.print(f"stopping after step {self.step} ({reason})")
            self.stops_at_once |= at_once

    def add(self, name: str, callback: Callback) -> None:
        """Append a callback, and give it the state that the checkpoint holds under `name`."""
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks: build() of {name} must return a Callback")
        self.callbacks[name] = self._resources.enter_context(closing(callback))
        if state := self.run.callback_states.pop(name, None):
            callback.load_state_dict(state)

    def call(self, hook: str, *arguments: object) -> None:
        for callback in self.callbacks.values():
            getattr(callback, hook)(self, *arguments)

    def begin_step(self) -> None:
        self.step += 1
        self.step_began, launcher_events.activity.step = time.monotonic(), self.step
        heartbeat.beat()
        self.save_requested = self.evaluation_requested = False
        self.meter.measured = {} if self.is_logged_step else None
