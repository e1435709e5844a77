"""Turning an out-of-memory error into a message that says what to change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron.config import Config
from megatron.errors import UserError
from megatron.training.run import Run

# Only the caching allocators raise `OutOfMemoryError`: not the CPU's, CUDA's libraries or XLA.
_SIGNS = re.compile(
    r"can't allocate memory|out of memory|ALLOC_FAILED|RESOURCE_EXHAUSTED|bad_alloc", re.IGNORECASE
)


@contextmanager
def explaining_out_of_memory(run: Run) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (
            isinstance(error, (MemoryError, torch.OutOfMemoryError)) or _SIGNS.search(str(error))
        ):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        remedies = "".join(f"\n  - {remedy}" for remedy in _remedies(run))
        raise UserError(
            f"out of memory: {cause}\nThese keep the run's losses, and it resumes from its last "
            f"checkpoint:{remedies}\n`deepy plan`, with the same config files, lists what fits."
        ) from None


def _allows_zero_stage(config: Config, stage: int) -> bool:
    """Whether the config allows a ZeRO stage. XLA and some pipeline schedules stop at 1."""
    try:
        config.updated(zero_optimization={"stage": stage})
    except UserError:
        return False
    return True


def _remedies(run: Run) -> Iterator[str]:
    """The ways to save memory that the config does not use yet, the cheapest first."""
    parallel, batching = run.config.parallel, run.batching
    stage = parallel.zero_optimization.stage
    if batching.micro > 1:
        yield (
            f"train_micro_batch_size_per_gpu below {batching.micro}, or auto, with "
            f"train_batch_size: {batching.size} and no gradient_accumulation_steps"
        )
    if stage == 2 and parallel.zero_reduce_once and parallel.engine == "torch":
        yield "zero_reduce_once: false"
    if run.layout.data > 1 and _allows_zero_stage(run.config, stage + 1):
        yield f"zero_optimization.stage: {stage + 1}"
    if not parallel.checkpoint_activations:
        yield "checkpoint_activations: true"
    if run.layout.tensor > 1 and not parallel.sequence_parallel:
        yield "sequence_parallel: true"
    yield (
        f"more devices for each copy of the model: model_parallel_size above {run.layout.tensor}, "
        f"or pipe_parallel_size above {run.layout.pipe}"
    )
