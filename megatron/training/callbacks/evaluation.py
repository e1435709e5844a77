"""The callback that scores the validation and test sets, and the `eval_tasks`."""

from dataclasses import replace
from typing import Any

import torch

from megatron.config.data import SplitName
from megatron.engines import TorchEngine
from megatron.inference.evaluation import Tasks, metrics_of
from megatron.inference.language_model import LanguageModel, Leader, lead
from megatron.training.held_out import ExampleSet, held_out_set
from megatron.training.logging.records import Evaluation
from megatron.training.run import Run
from megatron.training.token_set import TokenSet
from megatron.training.trainer import Callback, Trainer


class Evaluator(Callback):
    """Evaluates every `eval_interval` steps, on request, and at the end.

    A step is saved before it is evaluated. The checkpoint then records that the evaluation is
    pending, so that a resume repeats it for the config's callbacks, whose state lacks its result.
    """

    def __init__(self, run: Run, engine: TorchEngine) -> None:
        self._interval = run.config.training.eval_interval
        self._sets: dict[SplitName, TokenSet | ExampleSet] = {
            split: held_out_set(run, engine, split)
            for split in run.data_plan.sets
            if split != "train"
        }
        self._model = LanguageModel(engine.model, run.tokenizer)
        self._tasks = None
        if run.config.inference.eval_tasks:
            self._tasks = lead(self._model, lambda _: Tasks(run.config.inference))
        self._scored_step: int | None = None
        self._was_pending = self._is_pending = False
        self._last_validation: Evaluation | None = None
        # A callback may change the weights after the last validation, to their average, say.
        self._repeats_validation = (
            "valid" in self._sets
            and not run.config.callbacks.callbacks
            and (run.config.task.objective.reads_examples or bool(run.data_plan.valid_samples))
        )
        """Whether two validations at one step read the same samples and the same weights."""

    def on_start(self, trainer: Trainer) -> None:
        reporter = trainer.reporter
        is_missing = self._is_due(trainer.step) and reporter.has_start_validation is False
        if is_missing or self._was_pending or trainer.evaluation_requested:
            reporter.mutes_metrics, self._was_pending = bool(reporter.has_start_validation), False
            self._validate(trainer)
            reporter.mutes_metrics = False

    def after_step(self, trainer: Trainer) -> None:
        if self._is_due(trainer.step):
            trainer.request_evaluation()

    def between_steps(self, trainer: Trainer) -> None:
        if trainer.evaluation_requested and not trainer.stops_at_once:
            self._validate(trainer)

    def on_save(self, trainer: Trainer) -> None:
        is_pending = trainer.evaluation_requested or self._was_pending
        self._is_pending = is_pending and bool(trainer.config.callbacks.callbacks)

    def on_end(self, trainer: Trainer) -> None:
        self._evaluate(trainer, "valid", self._validations_by(trainer.step), final=True)
        self._evaluate(trainer, "test", 0, final=True)

    def state_dict(self) -> dict[str, Any]:
        return {"pending": True} if self._is_pending else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._was_pending = state["pending"]

    def _validations_by(self, step: int) -> int:
        return step // self._interval if self._interval else 0

    def _is_due(self, step: int) -> bool:
        return self._validations_by(step) > self._validations_by(max(step - 1, 0))

    def _validate(self, trainer: Trainer) -> None:
        """Score the validation set. An extra validation reads the next scheduled one's samples."""
        trainer.evaluation_requested = False
        with trainer.meter.paused("evaluation"):
            earlier = self._validations_by(max(trainer.step - 1, 0))
            self._evaluate(trainer, "valid", earlier, final=False)

    def _evaluate(self, trainer: Trainer, split: SplitName, earlier: int, final: bool) -> None:
        evaluation = None
        if split in self._sets:
            evaluation = self._score(trainer.step, split, earlier, final)
            trainer.reporter.evaluation(evaluation)
        if split == "valid":
            self._score_tasks(trainer)
        if evaluation:
            trainer.call("on_evaluation", evaluation)

    def _score(self, step: int, split: SplitName, earlier: int, final: bool) -> Evaluation:
        last = self._last_validation
        if split == "valid" and last and last.step == step:
            return replace(last, final=final)
        evaluation = self._sets[split].evaluate(step, earlier, final)
        if split == "valid" and self._repeats_validation:
            self._last_validation = evaluation
        return evaluation

    def _score_tasks(self, trainer: Trainer) -> None:
        step = trainer.step
        if not trainer.config.inference.eval_tasks or step == self._scored_step:
            return
        self._scored_step = step
        # Every new length would compile the blocks again.
        with torch.compiler.set_stance("force_eager"):
            metrics = lead(self._model, self._task_metrics) or {}
        scores = "".join(f"{name} value: {value:.6E} | " for name, value in metrics.items())
        trainer.reporter.print(f" task results at iteration {step} | {scores}")
        trainer.reporter.values(step, {f"validation/{name}": v for name, v in metrics.items()})

    def _task_metrics(self, leader: Leader) -> dict[str, float]:
        assert self._tasks is not None
        return metrics_of(self._tasks.run(leader, with_errors=False))
