"""The config that the flags of `deepy init` give, checked as training would check it."""

import argparse
import math
from datetime import timedelta
from pathlib import Path

from megatron.commands.init import corpus, recipe
from megatron.commands.init.config_text import HEADING, KeyGroup, values_of
from megatron.commands.init.hardware import Hardware, fastest_layout, local_hardware
from megatron.commands.plan import MOST_RANKS
from megatron.config import Config, Settings
from megatron.errors import UserError
from megatron.model import count_parameters
from megatron.tokenizer import build_tokenizer
from megatron.training.run import plan_run

_LIMITS = {"size": 10**12, "tokens": 10**15, "seq_length": 2**24, "world_size": MOST_RANKS}
_MOST_SECONDS = 10**13  # that a timedelta holds


def draft(arguments: argparse.Namespace, run_folder: Path) -> tuple[list[KeyGroup], str]:
    """The config, and a sentence about it."""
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
    layout, seconds = fastest_layout(config.updated(train_batch_size=batch), vocab_size, hardware)

    passes = f"{tokens / available:,.2f}"
    shape = (
        f"Model: a Llama of {parameters:,} parameters, with a vocabulary of {vocab_size:,}. "
        "`max_position_embeddings` is also the length of a sample."
    )
    length = (
        f"Length: {steps * step_tokens:,} tokens, {step_tokens:,} in a step. That is "
        f"{tokens / parameters:,.3g} for each parameter, where {recipe.TOKENS_PER_PARAMETER} is "
        f"usual, and {passes} passes over the data."
    )
    outputs = "Outputs. The same command resumes from `save`; `deepy report` plots `log_dir`."
    groups = [
        KeyGroup(f"{HEADING} Edit it, or add --set KEY=VALUE to a run.", {}),
        KeyGroup(shape, model),
        data.group,
        KeyGroup("The tokenizer that made the data.", tokenizer.model_dump(exclude_none=True)),
        KeyGroup(length, {"train_iters": steps, "train_batch_size": batch}),
        recipe.optimizer(config.model.hidden_size, steps),
        layout,
        KeyGroup(outputs, {"save": f"{run_folder}/checkpoints", "log_dir": f"{run_folder}/logs"}),
        recipe.intervals(steps, seconds, data.valid_tokens / step_tokens),
    ]
    plan_run(Settings().updated(values_of(groups), "deepy init"), hardware.world_size)
    duration = timedelta(seconds=min(math.ceil(steps * seconds), _MOST_SECONDS))
    return groups, (
        f"{parameters:,} parameters, {steps:,} steps, {passes} passes over the data.\n"
        f"Roughly estimated time on {hardware.world_size:,} x {hardware.name}: {duration}"
    )


def _hardware(arguments: argparse.Namespace) -> Hardware:
    found = Hardware(arguments.device, world_size=1) if arguments.device else local_hardware()
    return found._replace(
        world_size=arguments.world_size or arguments.gpus_per_host or found.world_size,
        per_host=arguments.gpus_per_host or found.per_host,
    )
