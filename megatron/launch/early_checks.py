"""Checks that find a mistyped path, name or layout in the launcher, before PyTorch has loaded.

The ranks check all of this again, so a case that needs a checkpoint or a device is left to them.
"""

from os.path import exists
from pathlib import Path

from megatron.config import (
    CheckpointConfig,
    LaunchConfig,
    ParallelConfig,
    Settings,
    TrainingConfig,
    build_section,
)
from megatron.config.data import SPLITS, DataConfig, TokenizerConfig
from megatron.config.task import objective_in
from megatron.errors import UserError
from megatron.launch.cluster.hosts import Host, assign_slots
from megatron.launch.commands import Command
from megatron.storage.hub_names import is_hub_name
from megatron.storage.paths import is_url, locate, names_in

_NO_CHECKPOINT = (
    "load: there is no checkpoint at {}. Name a deepy or GPT-NeoX run or step, or a Hugging Face "
    "folder or model."
)
_NO_CONFIG = (
    "hf_config: there is nothing at {}. Name a config.json, its folder, or a model on the Hugging "
    "Face Hub."
)


def check_early(
    command: Command, settings: Settings, launch: LaunchConfig, hosts: list[Host]
) -> None:
    """Check what this host can tell about a job on `hosts`."""
    if not command.reads_load:
        _check_layout(settings, launch, hosts, keeps_batch=False)
        return
    saving = build_section(CheckpointConfig, settings)
    is_here = hosts[0].has_our_name
    # A run's own progress replaces `load`, and has a batch of its own.
    may_resume = bool(
        saving.save and (not is_here or is_url(saving.save) or _has_files(saving.save))
    )
    if is_here:
        # Ranks on other hosts may get their Hub token or proxy from `.deepspeed_env`.
        asks_hub = len(hosts) == 1 and not launch.force_multi
        if command.needs_data:
            _check_tokenizer(build_section(TokenizerConfig, settings), asks_hub)
            _check_token_files(settings)
        if saving.hf_config:
            _check_model(saving.hf_config, _NO_CONFIG, asks_hub)
        is_own = any(_is_same(saving.load, own) for own in (saving.save, saving.s3_path))
        if saving.load and not may_resume and not is_own:
            _check_model(saving.load, _NO_CHECKPOINT, asks_hub)
    starts_afresh = not may_resume and (saving.finetune or saving.load in (None, saving.save))
    _check_layout(settings, launch, hosts, keeps_batch=command.needs_data and starts_afresh)


def _has_files(folder: str) -> bool:
    return bool(names_in(locate(folder)))


def _check_layout(
    settings: Settings, launch: LaunchConfig, hosts: list[Host], keeps_batch: bool
) -> None:
    """Check the layout, and the config's batch if the run `keeps_batch`, given a count of ranks."""
    # What `exclude` leaves of a host without a slot count depends on its devices.
    if all(host.slots or (launch.ranks_per_host and not host.excluded) for host in hosts):
        parallel = build_section(ParallelConfig, settings)
        slots = assign_slots(hosts, [None] * len(hosts), launch, parallel)
        if keeps_batch:
            data_ranks = parallel.layout(sum(map(len, slots))).data
            build_section(TrainingConfig, settings).batching(data_ranks)


def _is_same(path: str | None, other: str | None) -> bool:
    return bool(path and other and Path(path).resolve() == Path(other).resolve())


def _check_model(location: str, problem: str, asks_hub: bool) -> None:
    if is_url(location) or exists(location):  # noqa: PTH110  (never raises)
        return
    if not is_hub_name(location) or location.lower().endswith(".json"):
        raise UserError(problem.format(location))
    if asks_hub:
        _ask_hub(location)


def _check_tokenizer(config: TokenizerConfig, asks_hub: bool) -> None:
    name = config.vocab_file or ""
    is_path = name.endswith(".json") or name.startswith((".", "/"))
    files: dict[str, list[str | None]] = {
        "GPT2BPETokenizer": [name, config.merge_file],
        "SPMTokenizer": [name],
        "HFTokenizer": [name] if is_path else [],
    }
    if not all(map(exists, filter(None, files.get(config.tokenizer_type, [])))):
        from megatron.tokenizer import build_tokenizer

        build_tokenizer(config)  # for its message
    elif config.tokenizer_type == "HFTokenizer" and name and asks_hub and not exists(name):  # noqa: PTH110
        _ask_hub(name)


def _ask_hub(name: str) -> None:
    """List the repository. The ranks find the listing in the cache, and do not ask again."""
    from megatron.tokenizer.hub import HubRepository

    HubRepository(name)


def _check_token_files(settings: Settings) -> None:
    data, default = build_section(DataConfig, settings), objective_in(settings.values).data_source
    if (data.data_source.type if data.data_source else default) != "token_files":
        return
    named = {"data_path": [data.data_path] if data.data_path else []}
    for split in SPLITS if build_section(TrainingConfig, settings).eval_iters else SPLITS[:1]:
        named[f"{split}_data_paths"] = data.paths(split) + data.label_paths(split)
    for key, prefixes in named.items():
        for prefix in prefixes:
            if is_url(prefix) or set(prefix) & set("*?["):
                continue  # the ranks look up URLs and globs
            # A file of that very name may hold examples, for a task that `load` sets.
            if not any(map(exists, [f"{prefix}.idx", prefix])):
                from megatron.data import TokenFile
                from megatron.data.corpora import blaming

                with blaming(key):
                    TokenFile(prefix)  # for its message
