"""`deepy text`: print what a step of a run trains on."""

import json

from megatron.config import ParallelConfig, Settings, build_section
from megatron.errors import UserError
from megatron.launch.cluster.hosts import planned_world_size
from megatron.training.run import Run, plan_run


def print_step(settings: Settings, step: int, world_size: int | None, as_json: bool) -> None:
    samples = list(_plan(settings, world_size).show_step(step))
    for number, sample in enumerate(samples, 1):
        if as_json:
            print(json.dumps(sample))
        else:
            print(f"--- step {step}, sample {number} of {len(samples)}: {sample['prefix']} ---")
            print(sample["text"])
            for answer in sample.get("answers", ()):
                print(f"scored: {answer!r}")


def _plan(settings: Settings, world_size: int | None) -> Run:
    """Plan the run. The number of ranks matters only where it decides the batch size."""
    fewest = build_section(ParallelConfig, settings).ranks_per_model
    if settings.values.get("train_batch_size"):
        any_layout = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": None}
        return plan_run(settings.updated(any_layout, "deepy text"), fewest)
    world_size = world_size or planned_world_size(settings)
    run = plan_run(settings, world_size or fewest)
    if not (world_size or run.start.counters.step):
        raise UserError(
            "the batch size depends on the number of ranks, which the config does not give. "
            "Add --world-size, or set train_batch_size"
        )
    return run
