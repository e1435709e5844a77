"""`deepy plan`: check a config, and estimate and rank layouts, without data or an accelerator."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from megatron.checkpoint import config_with, open_checkpoint
from megatron.config import CheckpointConfig, Config, Settings, build_section
from megatron.config.parsing.as_typed import OVERRIDES
from megatron.config.parsing.inputs import config_inputs
from megatron.errors import UserError
from megatron.launch.cluster.hosts import planned_world_size
from megatron.model import count_parameters
from megatron.planner.devices import GPUS, TRAINIUM, Device, cpu_device
from megatron.planner.fitting import REDUCES_ONCE, largest_that_fits, reducing_once
from megatron.planner.job import Job
from megatron.planner.report import describe_estimate, ranking
from megatron.planner.search import Choice, Estimate, Search
from megatron.runtime.trainium import host
from megatron.storage.outputs import OutputFile
from megatron.training.budget import in_steps
from megatron.training.start_point import find_start_point
from megatron.training.summary import describe, likely_vocab_size

MOST_RANKS = 2**20
_ACCELERATORS = GPUS | TRAINIUM
_USUAL_DEVICES = {"auto": "h100", "cuda": "h100", "neuron": "trn2", "xla": "cpu", "cpu": "cpu"}
_HEADING = "# Written by deepy plan"
_LEGEND = """\
pipeline: its ranks, its schedule, and xN for N stages on each rank
ZeRO: the stage, and `in N` if it shards within groups of N ranks"""


def print_plan(
    settings: Settings,
    world_size: int | None,
    device: str | None = None,
    gpus_per_host: int | None = None,
    vocab_size: int | None = None,
    top: int = 5,
    output: str | None = None,
    overwrite: bool = False,
) -> None:
    """Print the estimates. Without `device` or `output`, a layout that cannot run is an error."""
    _check_options(world_size, gpus_per_host, vocab_size, top)
    file = _plan_file(Path(output), settings, overwrite) if output else None
    config, vocab_size = _model_of(settings, vocab_size)
    config = _with_resumed_batch(config)
    training = config.training
    world_size = world_size or planned_world_size(settings) or config.parallel.ranks_per_model
    name = (device or likely_device(config.parallel.device)).lower()
    hardware = hardware_named(config, name, world_size, gpus_per_host)
    if not (training.train_batch_size or training.train_micro_batch_size_per_gpu):
        remedy = "training needs train_micro_batch_size_per_gpu or train_batch_size"
        if output:
            raise UserError(f"--output: there is no batch to plan for; {remedy}")
        print(*describe(config, vocab_size, config.parallel.layout(world_size), None), sep="\n")
        print(f"batch: not set; {remedy}")
        return

    own: Job | None = None
    try:
        own = own_job(config, vocab_size, world_size, hardware)
    except UserError as error:
        if not (device or output):
            raise UserError(f"{error} To list other layouts, add --device.") from None
        if not training.train_batch_size:
            raise UserError(f"{error} Or set train_batch_size, to plan other layouts.") from None
        print(f"model: {count_parameters(config, vocab_size):,} parameters")
        print(f"the config's own layout does not run on {world_size:,} ranks: {error}")
        batch_size = training.train_batch_size
    else:
        batch_size = own.batching.size
        print(*describe(config, vocab_size, own.layout, own.batching), sep="\n")
        counted = in_steps(config, batch_size, vocab_size)
        if steps := counted.training.train_iters:
            tokens = f", {steps * batch_size * config.seq_length:,} tokens"
            print(f"run: {steps:,} steps{'' if counted.data.data_phases else tokens}")

    target = f"{world_size:,} x {name}"
    print(f"\nESTIMATES for {target}, {hardware.per_host} to a host. Nothing below was measured.")
    if own:
        switched = reducing_once(own)
        lines = [REDUCES_ONCE] * bool(switched) + [*describe_estimate(Estimate.of(switched or own))]
        print("\nThe config's own layout:", *lines, sep="\n")
    longest = max((phase.seq_length or 0 for phase in config.data.data_phases or ()), default=0)
    if longest > config.seq_length:
        config = config.updated(seq_length=longest)
        print(f"\nThe rest is for data_phases' longest samples: {longest:,} tokens.")
    choices = Search(config, vocab_size, batch_size, world_size, hardware).ranked(top)
    _print_choices(choices, f"the batch of {batch_size:,} samples on {target}", file)


def _check_options(ranks: int | None, per_host: int | None, vocab: int | None, top: int) -> None:
    for flag, value, most in [
        ("--world-size", ranks, MOST_RANKS),
        ("--gpus-per-host", per_host, MOST_RANKS),
        ("--vocab-size", vocab, 2**31),
        ("--top", top, 1000),
    ]:
        if value is not None and not 0 < value <= most:
            raise UserError(f"{flag} is {value}; give a number from 1 to {most:,}")


def _plan_file(path: Path, settings: Settings, overwrite: bool) -> OutputFile:
    if path.suffix.lower() not in (".yml", ".yaml"):
        raise UserError(f"--output: deepy reads {path} only if its name ends in .yml or .yaml")
    inputs = config_inputs(settings)
    file = OutputFile(path, "--output", overwrite, inputs, opening=_HEADING.encode())
    file.check()
    return file


def _model_of(settings: Settings, tokens: int | None) -> tuple[Config, int]:
    loading, checkpoint = build_section(CheckpointConfig, settings), None
    if not settings.describes_model and loading.load:
        checkpoint = open_checkpoint(loading.load, loading.iteration)
    config = config_with(settings, checkpoint)
    if tokens:
        return config, config.model.padded_vocab_size(tokens)
    return config, checkpoint.vocab_size if checkpoint else likely_vocab_size(config)


def _with_resumed_batch(config: Config) -> Config:
    """The config with the global batch that a resume will keep, if its checkpoint is on a disk."""
    saving, training = config.checkpoint, config.training
    local = {key: getattr(saving, key) for key in ("save", "load")}
    local = {key: path if path and Path(path).is_dir() else None for key, path in local.items()}
    size = None
    if any(local.values()) and not training.train_batch_size:
        with suppress(UserError):  # `deepy train` reports a checkpoint that does not open
            size = find_start_point(saving.model_copy(update=local), {}).batch_size
    if not size:
        return config
    if training.train_micro_batch_size_per_gpu:
        return config.updated(train_batch_size=size, gradient_accumulation_steps=None)
    return config.updated(train_batch_size=size)


def likely_device(key: str) -> str:
    if key in ("auto", "xla", "neuron") and host.has_trainium():
        return "trn1" if host.core().chip.family == "trn1" else "trn2"
    return _USUAL_DEVICES[key]


def hardware_named(config: Config, name: str, world_size: int, per_host: int | None) -> Device:
    if name == "cpu":
        device = cpu_device(per_host or world_size)
    elif name in _ACCELERATORS:
        device = replace(_ACCELERATORS[name], per_host=per_host or _ACCELERATORS[name].per_host)
    else:
        raise UserError(f"--device is {name}; choose {', '.join(_ACCELERATORS)} or cpu")
    if device.core and config.parallel.device == "xla":
        device = replace(device, backend="xla")
    if config.precision.fp8 and not device.has_fp8:
        raise UserError(f"--device {name} has no FP8. Plan it with --set precision=bf16.")
    return device.with_memory(config.training.memory_per_rank_gib)


def own_job(config: Config, vocab_size: int, world_size: int, device: Device) -> Job:
    layout = config.parallel.layout(world_size)
    device.check_connects(layout)
    device.check_runs(config)
    job = Job.of(config, vocab_size, layout, config.training.batching(layout.data), device)
    is_auto = config.training.train_micro_batch_size_per_gpu == "auto"
    return largest_that_fits(job) if is_auto else job


def _print_choices(choices: list[Choice], goal: str, output: OutputFile | None) -> None:
    if not choices:
        message = f"no layout fits {goal}. Try more devices, or another train_batch_size."
        if output:
            raise UserError(f"--output: {message}")
        print(f"\n{message[0].upper()}{message[1:]}")
        return
    print(f"\nThe fastest layouts that fit {goal}:")
    print(*ranking([choice.estimate for choice in choices]), _LEGEND, sep="\n")
    print("\nThe first of them:", *describe_estimate(choices[0].estimate), sep="\n")
    if output:
        _write(choices[0], goal, output)
        print(f"\nwrote {output.path}; to use it, list it after the same configs and --set keys")


def _write(choice: Choice, goal: str, output: OutputFile) -> None:
    keys = choice.overrides | _hardware_keys(choice.estimate.job)
    lines = yaml.safe_dump({OVERRIDES: keys}, sort_keys=False).splitlines()
    output.write([f"{_HEADING}, from estimates, for {goal}.", *lines])


def _hardware_keys(job: Job) -> dict[str, Any]:
    """The keys that start the planned ranks, in place of a config's keys for other hardware."""
    launch, ranks, keys = job.config.launch, job.layout.world_size, dict[str, Any]()
    if job.config.parallel.device in {"cpu", "cuda"} - {job.device.backend}:
        keys["device"] = job.device.backend
    per_host = min(ranks, job.device.per_host)
    if launch.include or launch.exclude or ranks % per_host:
        return keys
    if ranks == per_host or launch.ranks_per_host:
        keys["num_gpus"] = per_host
    if launch.num_nodes > 0:
        keys["num_nodes"] = ranks // per_host
    return keys
