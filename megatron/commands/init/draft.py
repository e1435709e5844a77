"""The config that the flags of `deepy init` give, checked as training would check it."""

import argparse
import math
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron.backends import select_backend
from megatron.commands.init import corpus, recipe
from megatron.commands.init.recipe import KeyGroup
from megatron.commands.plan import MOST_RANKS, hardware_named, likely_device
from megatron.config import Config, ParallelConfig, Settings
from megatron.errors import UserError
from megatron.model import count_parameters
from megatron.planner import GIB, GPUS, Search
from megatron.tokenizer import build_tokenizer
from megatron.training.run import plan_run

_FIRST_WITH_BF16 = (8, 0)
_LIMITS = {"size": 10**12, "tokens": 10**15, "seq_length": 2**24, "world_size": MOST_RANKS}
_VALID_BATCHES = 10
_MOST_SECONDS = 10**13  # that a timedelta holds


class Hardware(NamedTuple):
    name: str
    """The device's name for `deepy plan --device`."""
    world_size: int
    per_host: int | None = None
    memory_gib: float | None = None
    """The measured memory, which overrides the data sheet's."""
    has_bf16: bool = True

    @property
    def precision(self) -> str:
        return "fp32" if self.name == "cpu" else "bf16" if self.has_bf16 else "fp16"


def draft(
    arguments: argparse.Namespace, run_folder: Path, is_new: bool
) -> tuple[list[KeyGroup], str]:
    """The config, and a sentence about it. Only a new one is checked against `run_folder`."""
    for key, most in _LIMITS.items():
        if (getattr(arguments, key) or 0) > most:
            raise UserError(f"--{key.replace('_', '-')} can be at most {most:,}")
    train = corpus.open_files(arguments.data, "--data")
    valid = corpus.open_files(arguments.valid, "--valid") if arguments.valid else []
    tokenizer = corpus.tokenizer_for(train[0], arguments)
    vocab_size = build_tokenizer(tokenizer).vocab_size
    hardware = _hardware(arguments)

    size = arguments.size or (10**6 if hardware.name == "cpu" else 125 * 10**6)
    seq_length = arguments.seq_length or recipe.default_seq_length(size)
    model = recipe.model_keys(size, vocab_size, seq_length)
    config = Config.from_values(model | {"precision": hardware.precision})
    vocab_size = config.model.padded_vocab_size(vocab_size)
    parameters = count_parameters(config, vocab_size)

    data = corpus.describe_data(train, valid, seq_length)
    available = max(data.train_tokens, 1)
    tokens = arguments.tokens or min(
        recipe.TOKENS_PER_PARAMETER * parameters, recipe.MOST_EPOCHS * available
    )
    batch = recipe.batch_size(tokens, seq_length, hardware.world_size)
    step_tokens = batch * seq_length
    steps = math.ceil(tokens / step_tokens)
    training = recipe.optimizer(steps, with_muon=not hardware.name.startswith("trn"))
    places = {"save": f"{run_folder}/checkpoints", "log_dir": f"{run_folder}/logs"}
    # `save` counts too: a CPU rank needs memory for the copy that is being saved.
    config = config.updated(train_batch_size=batch, **training.keys, **places)
    layout, seconds = _fastest_layout(config, vocab_size, hardware)

    passes = f"{tokens / available:{',.2f' if tokens > available else '.2g'}}"
    shape = (
        f"Model: a Qwen3 of {parameters:,} parameters, with a vocabulary of {vocab_size:,}. muP "
        "keeps the best learning rate the same at every size. "
        "`max_position_embeddings` is also the length of a sample."
    )
    length = (
        f"Length: {steps * step_tokens:,} tokens, {step_tokens:,} in a step. That is "
        f"{tokens / parameters:,.3g} for each parameter, where {recipe.TOKENS_PER_PARAMETER} is "
        f"usual, and {passes} passes over the data."
    )
    outputs = "Outputs. The same command resumes from `save`; `deepy report` plots `log_dir`."
    groups = [
        KeyGroup(shape, model),
        data.group,
        KeyGroup("The tokenizer that made the data.", tokenizer.model_dump(exclude_none=True)),
        KeyGroup(length, {"train_tokens": tokens, "train_batch_size": batch}),
        training,
        layout,
        KeyGroup(outputs, places),
        recipe.intervals(steps, seconds, min(data.valid_tokens, _VALID_BATCHES * step_tokens)),
    ]
    values = {key: value for group in groups for key, value in group.keys.items()}
    if is_new:
        plan_run(Settings().updated(values, "deepy init"), hardware.world_size)
    duration = timedelta(seconds=min(math.ceil(steps * seconds), _MOST_SECONDS))
    return groups, (
        f"{parameters:,} parameters, {steps:,} steps, {passes} passes over the data.\n"
        f"Roughly estimated time on {hardware.world_size:,} x {hardware.name}: {duration}"
    )


def _hardware(arguments: argparse.Namespace) -> Hardware:
    found = Hardware(arguments.device, world_size=1) if arguments.device else _local_hardware()
    return found._replace(
        world_size=arguments.world_size or arguments.gpus_per_host or found.world_size,
        per_host=arguments.gpus_per_host or found.per_host,
    )


def _local_hardware() -> Hardware:
    backend = select_backend("auto")
    if backend.name == "cpu":
        return Hardware("cpu", world_size=1)  # whose threads use all the cores
    count = backend.device_count()
    assert count
    if backend.name != "cuda":
        return Hardware(likely_device(backend.name), count, count)
    gpu = torch.cuda.get_device_properties(0)
    # An unknown GPU is ranked by an A100's speeds, in its own memory.
    name = next((name for name in GPUS if name in gpu.name.lower()), "a100")
    has_bf16 = (gpu.major, gpu.minor) >= _FIRST_WITH_BF16
    return Hardware(name, count, count, gpu.total_memory / GIB, has_bf16)


def _fastest_layout(config: Config, vocab_size: int, hardware: Hardware) -> tuple[KeyGroup, float]:
    """The keys of the fastest layout, and its estimated seconds per step."""
    ranks, batch_size = hardware.world_size, config.training.train_batch_size
    assert batch_size
    device = hardware_named(config, hardware.name, ranks, hardware.per_host)
    device = device.with_memory(hardware.memory_gib)
    hosts, spare = divmod(ranks, per_host := min(ranks, device.per_host))
    if spare:
        raise UserError(f"--world-size {ranks} is no multiple of --gpus-per-host ({per_host})")
    config = config.updated(device=device.backend)
    choices = Search(config, vocab_size, batch_size, ranks, device).ranked(1)
    if not choices:
        raise UserError(
            f"a model of this size does not fit {ranks:,} x {hardware.name} with "
            f"{device.memory_gib:,.0f} GiB each. Lower --size or --seq-length, or plan for other "
            "hardware with --device and --world-size."
        )
    [(overrides, estimate)] = choices
    keys = {"device": device.backend, "num_gpus": per_host, "precision": hardware.precision}
    keys |= {"num_nodes": hosts} if hosts > 1 else {}
    comment = (
        f"Hardware: the fastest layout that fits {ranks:,} x {hardware.name}, at an estimated "
        f"{estimate.memory.total / GIB:,.1f} GiB for each rank. `num_gpus` counts the processes on "
        f"a host. `deepy plan --device {hardware.name}` shows the estimate, and with another "
        "device it finds another layout for the same run."
    )
    if hosts > 1:
        comment += " Start it in a Slurm allocation, or add a `hostfile`."
    return KeyGroup(comment, keys | _unusual(overrides)), estimate.speed.seconds


def _unusual(overrides: dict[str, Any]) -> dict[str, Any]:
    """The overrides that differ from the defaults. The batch size is written elsewhere."""
    usual = ParallelConfig(pipe_parallel_size=1).model_dump()
    return {
        key: value
        for key, value in overrides.items()
        if key != "train_batch_size" and value not in (None, usual.get(key))
    }
