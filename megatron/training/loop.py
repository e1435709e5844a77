"""The train loop, for every layout and device."""

import gc
from contextlib import ExitStack, closing, suppress
from typing import Protocol

from megatron.config import Settings
from megatron.engines import TorchEngine
from megatron.training.callbacks import guards
from megatron.training.callbacks.evaluation import Evaluator
from megatron.training.callbacks.preemption import Preemption
from megatron.training.callbacks.profiling import Profiler
from megatron.training.callbacks.saving import Saver
from megatron.training.data_loader import training_batches
from megatron.training.logging.reporting import Reporter
from megatron.training.meter import Meter
from megatron.training.metrics import measure
from megatron.training.out_of_memory import explaining_out_of_memory
from megatron.training.precompile import only_compiles, precompile
from megatron.training.run import Run
from megatron.training.starting import start_run


class HasSettings(Protocol):
    @property
    def settings(self) -> Settings: ...


def pretrain(neox_args: HasSettings) -> None:
    """Train, or carry on training, what a `Config` or a `NeoXArgs` describes."""
    train(neox_args.settings)


def train(settings: Settings) -> None:
    """After a rollback the run starts again, exactly as a resume would."""
    if only_compiles(settings):
        return precompile(settings)
    with Preemption() as preemption:
        model = None
        while True:
            run, engine = start_run(settings, model)
            with suppress(guards.RolledBack), ExitStack() as resources:
                return Trainer(run, engine, resources).train(preemption)
            model = engine.model
            del engine
            gc.collect()  # the old optimizer's state, before there is a new one


class Trainer:
    def __init__(self, run: Run, engine: TorchEngine, resources: ExitStack) -> None:
        self.run = run
        self.config = config = run.config
        self.engine = engine
        resources.enter_context(explaining_out_of_memory(run))
        # First, for its lock: a second job must not touch the first one's logs either.
        self.saver = resources.enter_context(closing(Saver(run, engine)))
        self.reporter = reporter = Reporter(run, engine.model, self.saver)
        resources.push(lambda kind, *_: reporter.close(kind not in (None, guards.RolledBack)))
        self.profiler = resources.enter_context(closing(Profiler(config.reporting, engine.model)))
        resources.enter_context(guards.recovering(run, self.saver, self.reporter))
        self.meter = Meter(run, engine.model, self.reporter)
        self.poll_saver()
        self.samples = run.samples("train")
        self.samples.prepare(run.start.counters.samples)
        self.evaluator = Evaluator(run, engine, self.reporter)

    def train(self, preemption: Preemption) -> None:
        config, engine, meter = self.config, self.engine, self.meter
        start = self.run.start.counters
        batches = training_batches(self.run, self.samples, engine.model)
        if config.guards.spike_threshold or (start.step == 0 and config.checkpoint.is_due(0)):
            self.save()
        if self.evaluator.is_due(start.step) and self.reporter.lacks_validation:
            self.validate()

        for step, batch in preemption.pace(self.run, engine.model, batches):
            self.profiler.before(step)
            engine.accumulate(batch)
            measured = measure(engine, batch) if step % config.reporting.log_interval == 0 else {}
            meter.add(engine.update(), batch.length, measured)
            self.profiler.after(step)

            self.reporter.say(*preemption.after_step(step))
            self.poll_saver()
            if preemption.must_save and guards.is_worth_saving(meter.counters()):
                self.save()
            if preemption.must_stop:  # a validation that is due waits for the resume
                return self.stop()
            if self.evaluator.is_due(step):
                self.validate()
            if config.training.exits_after(step) and step < self.run.train_iters:
                self.reporter.say(f"stopping after step {step} (exit_interval)")
                return self.stop()

        return self.conclude()

    def conclude(self) -> None:
        counters = self.meter.counters()
        guards.check_last_steps(self.run, counters, tolerated=1)
        self.save()
        guards.check_end(self.run, counters, self.evaluator.conclude(counters.step))
        self.poll_saver(wait=True, has_ended=True)
        self.reporter.note_finished()

    def stop(self) -> None:
        self.save()
        self.poll_saver(wait=True)

    def validate(self) -> None:
        with self.meter.paused() as counters:
            self.evaluator.validate(counters.step)

    def save(self) -> None:
        with self.meter.paused() as counters:
            self.reporter.flush()
            self.poll_saver()
            self.reporter.say(*self.saver.save(counters))

    def poll_saver(self, wait: bool = False, has_ended: bool = False) -> None:
        counters = self.meter.last_read
        trusted_step = guards.trusted_step(self.run, counters, has_ended)
        healthy_steps = guards.healthy_steps(counters, has_ended)
        self.reporter.say(*self.saver.poll(wait, trusted_step, healthy_steps))
        self.reporter.note_saves()
