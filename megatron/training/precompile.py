"""Precompilation: a run whose device only collects graphs, and returns dummy results.

It takes a few steps of each shape and evaluates once. It judges no loss, and writes neither
checkpoints nor metrics.
"""

from megatron import print_rank_0
from megatron.backends import select_backend
from megatron.config import ParallelConfig, Settings, build_section
from megatron.training.starting import start_run

_STEPS_OF_A_SHAPE = 3
"""Several steps, since the first ones' graphs may differ from the later ones'."""


def only_compiles(settings: Settings) -> bool:
    return select_backend(build_section(ParallelConfig, settings).device).only_compiles()


def precompile(settings: Settings) -> None:
    unchecked = {"checkpoint_validation_with_forward_pass": False}
    run, engine = start_run(settings.updated(unchecked, "precompilation"))
    curriculum = run.config.training.curriculum_learning
    for stage, steps in run.stages_ahead():
        batches = run.loader("train", engine.model, batching=run.batching_of(stage))
        for length in dict.fromkeys(curriculum.length(step, stage.seq_length) for step in steps):
            print_rank_0(f"precompiling: steps of {length} tokens a sample; nothing is saved")
            for _ in range(_STEPS_OF_A_SHAPE):
                [batch] = batches.stream(stage.first_sample_of(steps.start), [length])
                engine.accumulate(batch)
                engine.update()
    if split := next((name for name in run.data_plan.sets if name != "train"), None):
        engine.evaluate(run.loader(split, engine.model).stream(0, [run.config.seq_length]))
