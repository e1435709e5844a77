"""Validation and test loss."""

from itertools import repeat

import numpy as np

from megatron.config.data import SplitName
from megatron.engines import TorchEngine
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
        self._sets = {
            split: Batches(run, split, engine.mesh.data, engine.model.device)
            for split in run.data_plan.sets
            if split != "train"
        }

    def is_due(self, step: int) -> bool:
        return self._validations_by(step) > self._validations_by(max(step - 1, 0))

    def validate(self, step: int) -> None:
        self._evaluate("valid", step, self._validations_by(step) - 1, final=False)

    def conclude(self, step: int) -> None:
        self._evaluate("valid", step, self._validations_by(step), final=True)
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

    def _tokens_per_character(self, split: SplitName, first_sample: int) -> float:
        count = self._training.eval_iters * self._run.batching.size
        numbers = first_sample + np.arange(min(count, _SAMPLES_FOR_CHARACTER_RATE))
        scored = [row[row >= 0].tolist() for row in self._sets[split].samples.read(numbers)[1]]
        characters = sum(len(self._run.tokenizer.detokenize(ids)) for ids in scored)
        return sum(map(len, scored)) / max(characters, 1)
