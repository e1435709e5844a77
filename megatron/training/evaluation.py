"""Validation and test loss, and the scores on `eval_tasks`."""

from itertools import repeat

import numpy as np
import torch

from megatron.config.data import SplitName
from megatron.engines import TorchEngine
from megatron.inference.language_model import LanguageModel
from megatron.inference.leader import Leader, lead
from megatron.inference.tasks import Tasks, metrics_of
from megatron.training.batches import Batches
from megatron.training.records import Evaluation
from megatron.training.reporting import Reporter
from megatron.training.run import Run

_SAMPLES_FOR_CHARACTER_RATE = 256


class Evaluator:
    def __init__(self, run: Run, engine: TorchEngine, reporter: Reporter) -> None:
        self._run = run
        self._training = run.config.training
        self._engine = engine
        self._reporter = reporter
        self._sets: dict[SplitName, Batches] = {
            split: Batches.of(run, split, engine.model)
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

    def conclude(self, step: int) -> None:
        self._evaluate("valid", step, self._validations_by(step), final=True)
        self._score_tasks(step)
        self._evaluate("test", step, 0, final=True)

    def _validations_by(self, step: int) -> int:
        interval = self._training.eval_interval
        return step // interval if interval else 0

    def _evaluate(self, split: SplitName, step: int, earlier: int, final: bool) -> None:
        """Each evaluation of a set reads on from where the `earlier` ones stopped."""
        if split not in self._sets:
            return
        config, count = self._run.config, self._training.eval_iters
        first_sample = earlier * count * self._run.batching.size
        batches = self._sets[split].stream(first_sample, repeat(config.seq_length, count))
        loss = self._engine.evaluate(batches)
        per_character = None
        if config.reporting.char_level_ppl:
            per_character = loss * self._tokens_per_character(split, first_sample)
        self._reporter.evaluation(Evaluation(step, split, final, loss, per_character))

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

    def _tokens_per_character(self, split: SplitName, first_sample: int) -> float:
        count = self._training.eval_iters * self._run.batching.size
        numbers = first_sample + np.arange(min(count, _SAMPLES_FOR_CHARACTER_RATE))
        scored = [row[row >= 0].tolist() for row in self._sets[split].samples.read(numbers)[1]]
        characters = sum(len(self._run.tokenizer.detokenize(ids)) for ids in scored)
        return sum(map(len, scored)) / max(characters, 1)
