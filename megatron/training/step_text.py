"""What a step of a run trains on, read as the run itself reads it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from megatron.data import IGNORED_LABEL
from megatron.data.files.labels import scored_runs
from megatron.errors import UserError
from megatron.tasks.examples import ExampleOrder
from megatron.training.run import Run


def samples_of_step(run: Run, step: int) -> Iterator[dict[str, Any]]:
    if not 1 <= step <= run.train_iters:
        raise UserError(f"--step is {step}, and the run has the steps 1 to {run.train_iters}")
    stage, samples = run.stage_at(step), run.samples("train")
    length = run.config.training.curriculum_learning.length(step, stage.seq_length)
    indices = stage.first_sample_of(step) + np.arange(stage.batch_size)
    if isinstance(samples, ExampleOrder):
        yield from samples.shown(indices, run.tokenizer)
        return
    rows = samples.read(indices)._asdict()
    for row, place in enumerate(samples.locate(indices)):
        fields = {key: ids[row, :length].tolist() for key, ids in rows.items() if ids is not None}
        if place.source.planned.labels:
            fields["answers"] = list(map(run.tokenizer.detokenize, scored_runs(fields["labels"])))
        yield {
            "prefix": place.source.planned.prefix,
            "text": run.tokenizer.detokenize(_seen(fields["tokens"], fields["labels"])),
            **fields,
        }


def _seen(tokens: list[int], labels: list[int]) -> list[int]:
    """Up to the last token that is predicted, and so without padding."""
    scored = [place for place, label in enumerate(labels) if label != IGNORED_LABEL]
    return [*tokens[: scored[-1] + 1], labels[scored[-1]]] if scored else tokens[:1]
