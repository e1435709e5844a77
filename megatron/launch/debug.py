"""`--debug`: a cluster's config in this one process, with the same batches."""

import bdb
import os
import pdb
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from megatron.backends import select_backend
from megatron.checkpoint import own_progress, starting_point
from megatron.config import (
    CheckpointConfig,
    LaunchConfig,
    ParallelConfig,
    Settings,
    TrainingConfig,
    build_section,
)
from megatron.config.launch import RANK_VARIABLES
from megatron.errors import USER_ERROR_STATUS, UserError
from megatron.launch.cluster.hosts import planned_world_size
from megatron.launch.commands import COMMANDS, USERS_SCRIPT, run_command
from megatron.mpu.startup import leave_job
from megatron.runtime.launch_arguments import LaunchArguments

_UNLESS_SET = {
    "device": None,
    "compile": False,
    "cuda_graphs": None,
    "attention_backend": None,
    "scan_backend": None,
}
_OUTPUT_KEYS = (
    *("s3_path", "log_dir", "tensorboard_dir", "use_wandb", "use_comet"),
    *("profile", "memory_profiling"),
)


def debug(
    command: str, arguments: list[str], settings: Settings, options: Mapping[str, Any]
) -> None:
    forced = ParallelConfig.ONE_PROCESS | dict.fromkeys([*LaunchConfig.model_fields, *_OUTPUT_KEYS])
    forced |= {k: v for k, v in _UNLESS_SET.items() if settings.origins.get(k) != "--set"}
    if COMMANDS.get(command, USERS_SCRIPT).trains:
        forced |= _same_run_unsaved(settings, forced)
    settings = settings.updated(forced, "--debug")
    for rank_variable, *_ in RANK_VARIABLES:
        os.environ.pop(rank_variable, None)
    os.environ["TTY_COMPATIBLE"] = "0"  # a live display would draw over the debugger's prompt
    given = LaunchArguments(arguments, settings.values, settings.origins, forced)
    try:
        run_command(command, given, options)
    except bdb.BdbQuit:
        sys.exit(1)
    except Exception as error:
        traceback.print_exc()
        if sys.stdin.isatty():
            pdb.post_mortem(error.__traceback__)
        sys.exit(USER_ERROR_STATUS if isinstance(error, UserError) else 1)
    leave_job()


def _same_run_unsaved(settings: Settings, forced: dict[str, Any]) -> dict[str, Any]:
    """The keys that start where the real run would, with its batch, and save nothing."""
    saving = build_section(CheckpointConfig, settings)
    own = own_progress(saving)
    source = own or starting_point(saving, {})
    changes: dict[str, Any] = {"save": None}
    if own:
        changes |= dict.fromkeys(["iteration", "finetune", "no_load_optim"])
    if own or not (source and saving.load):
        changes["load"] = source and source.location
    training = build_section(TrainingConfig, settings)
    is_resumed = own or (source and source.progress and not saving.finetune)
    if not (is_resumed or training.train_batch_size):
        if not training.train_micro_batch_size_per_gpu:
            return changes
        data_ranks = _data_ranks(settings, forced)
        changes["train_batch_size"] = training.batching(data_ranks).size
    if training.train_micro_batch_size_per_gpu:
        return changes | {"gradient_accumulation_steps": None}
    # The cluster's micro-batch was its data ranks' share, and the whole batch may not fit.
    return changes | {"gradient_accumulation_steps": None, "train_micro_batch_size_per_gpu": 1}


def _data_ranks(settings: Settings, forced: dict[str, Any]) -> int:
    """The real run's data-parallel size, which sets the batch where only the micro-batch is set."""
    parallel = build_section(ParallelConfig, settings)
    remedy = "--debug needs the batch: --set train_batch_size=N, or num_nodes and num_gpus"
    try:
        ranks = settings.values.get("global_num_gpus") or planned_world_size(settings)
    except UserError as error:
        raise UserError(f"{remedy}, since {error}") from None
    if not isinstance(ranks, int):
        if build_section(LaunchConfig, settings).num_nodes > 1:
            raise UserError(remedy)
        device = build_section(ParallelConfig, settings.updated(forced, "--debug")).device
        ranks = max(select_backend(device).device_count() or 0, parallel.ranks_per_model)
    print(f"note: using the global batch of {ranks} ranks; --set train_batch_size=N changes it")
    return parallel.layout(ranks).data
