"""The callback that decides when to save."""

from typing import Any

from megatron.checkpoint.native.callback_state import json_values
from megatron.training.callbacks import guards
from megatron.training.logging.records import Evaluation
from megatron.training.trainer import Callback, Trainer


class Checkpointing(Callback):
    """Saves at the configured steps, on request and at the end, and waits for the last save."""

    def on_start(self, trainer: Trainer) -> None:
        _poll(trainer)
        config, stored = trainer.config, trainer.run.start.callbacks.keys()
        for spec in config.callbacks.callbacks if trainer.step else ():
            if (name := spec.state_name) not in stored and trainer.callbacks[name].state_dict():
                trainer.reporter.print(f"callback {name} starts with no saved state")
        for name in sorted(stored - trainer.callbacks.keys()):
            trainer.reporter.print(f"warning: callback {name} was removed; its state is dropped")
        is_due = trainer.step == 0 and config.checkpoint.is_due(0)
        if is_due or config.guards.spike_threshold or trainer.save_requested:
            save(trainer)

    def after_step(self, trainer: Trainer) -> None:
        if trainer.step == trainer.run.start.counters.step + 1:
            json_values(_states(trainer))  # bad state fails now, and not at the first save
        if trainer.config.checkpoint.is_due(trainer.step):
            trainer.request_save()

    def between_steps(self, trainer: Trainer) -> None:
        _poll(trainer)
        if trainer.save_requested and guards.is_worth_saving(trainer.counters()):
            save(trainer)

    def on_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        if trainer.save_requested and trainer.saver.would_save(trainer.step):
            self.between_steps(trainer)

    def on_end(self, trainer: Trainer) -> None:
        save(trainer)

    def on_exit(self, trainer: Trainer) -> None:
        _poll(trainer, wait=True, has_ended=trainer.has_ended)
        if trainer.has_ended:
            trainer.reporter.note_finished(trainer.meter.last_read)


def _states(trainer: Trainer) -> dict[str, dict[str, Any]]:
    return {name: state for name, c in trainer.callbacks.items() if (state := c.state_dict())}


def save(trainer: Trainer) -> None:
    """Start a save of this step, unless it is saved already."""
    with trainer.meter.paused("save") as counters:
        if trainer.saver.would_save(counters.step):
            trainer.call("on_save")
        trainer.reporter.flush()
        _poll(trainer)
        trainer.reporter.print(*trainer.saver.save(counters, _states(trainer)))


def _poll(trainer: Trainer, wait: bool = False, has_ended: bool = False) -> None:
    """Print the writer's messages, and tell it which checkpoints a rollback may still need."""
    counters = trainer.meter.last_read
    trusted_step = guards.trusted_step(trainer.run, counters, has_ended)
    healthy_steps = guards.healthy_steps(counters, has_ended)
    trainer.reporter.print(*trainer.saver.poll(wait, trusted_step, healthy_steps))
    trainer.reporter.note_saves()
