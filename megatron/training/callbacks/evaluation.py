"""When the validation and test sets are scored, and the `eval_tasks`."""

import torch

from megatron.config.data import SplitName
from megatron.engines import TorchEngine
from megatron.inference.language_model import LanguageModel
from megatron.inference.leader import Leader, lead
from megatron.inference.tasks import Tasks, metrics_of
from megatron.training.held_out import held_out_set
from megatron.training.logging.reporting import Reporter
from megatron.training.run import Run


class Evaluator:
    def __init__(self, run: Run, engine: TorchEngine, reporter: Reporter) -> None:
        self._run = run
        self._training = run.config.training
        self._reporter = reporter
        self._sets = {
            split: held_out_set(run, engine, split)
            for split in run.data_plan.sets
            if split != "train"
        }
        self._model = LanguageModel(engine.model, run.tokenizer)
        self._tasks = None
        if run.config.inference.eval_tasks:
            self._tasks = lead(self._model, lambda _: Tasks(run.config.inference))
        self._scored_step: int | None = None

    def is_due(self, step: int) -> bool:
        return self._validations_by(step) > self._validations_by(max(step - 1, 0))

    def validate(self, step: int) -> None:
        self._evaluate("valid", step, self._validations_by(step) - 1, final=False)
        self._score_tasks(step)

    def conclude(self, step: int) -> float | None:
        """Returns the validation loss, if there is a validation set."""
        loss = self._evaluate("valid", step, self._validations_by(step), final=True)
        self._score_tasks(step)
        self._evaluate("test", step, 0, final=True)
        return loss

    def _validations_by(self, step: int) -> int:
        interval = self._training.eval_interval
        return step // interval if interval else 0

    def _evaluate(self, split: SplitName, step: int, earlier: int, final: bool) -> float | None:
        if split not in self._sets:
            return None
        evaluation = self._sets[split].evaluate(step, earlier, final)
        self._reporter.evaluation(evaluation)
        return evaluation.loss

    def _score_tasks(self, step: int) -> None:
        if not self._run.config.inference.eval_tasks or step == self._scored_step:
            return
        self._scored_step = step
        # Every new length would compile the blocks again.
        with torch.compiler.set_stance("force_eager"):
            metrics = lead(self._model, self._task_metrics) or {}
        scores = "".join(f"{name} value: {value:.6E} | " for name, value in metrics.items())
        self._reporter.say(f" task results at iteration {step} | {scores}")
        self._reporter.values(step, {f"validation/{name}": v for name, v in metrics.items()})

    def _task_metrics(self, leader: Leader) -> dict[str, float]:
        assert self._tasks is not None
        return metrics_of(self._tasks.run(leader, with_errors=False))
