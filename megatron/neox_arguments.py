"""`NeoXArgs`: the config as the one flat object that scripts written for GPT-NeoX expect."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron.checkpoint import CorruptCheckpoints, config_with, own_progress, starting_point
from megatron.config import Batching, CheckpointConfig, Config, Settings, build_section, read_files
from megatron.config.launch import RankInfo
from megatron.config.parsing.command_line import changed_by_script, parse_settings
from megatron.config.parsing.neox_keys import REFUSED, WITHOUT_EFFECT
from megatron.config.schema import SECTION_OF_KEY
from megatron.mpu.startup import join_job, world_size
from megatron.tokenizer import Tokenizer, build_tokenizer

_Values = Mapping[str, Any] | None


class NeoXArgs:
    """A config whose keys are attributes. Assigning to one changes what `pretrain` runs."""

    def __init__(self, settings: Settings, overwrite_values: _Values = None) -> None:
        self.settings = changed_by_script(settings, overwrite_values)
        self.config  # noqa: B018  (a bad config fails here, not at its first use)

    @classmethod
    def consume_neox_args(
        cls, overwrite_values: _Values = None, input_args: Sequence[str] | None = None
    ) -> "NeoXArgs":
        """Read the command line that `deepy.py` passed on."""
        return cls(parse_settings(input_args), overwrite_values)

    @classmethod
    def from_ymls(
        cls, paths_to_yml_files: Iterable[str | Path], overwrite_values: _Values = None
    ) -> "NeoXArgs":
        changes = changed_by_script(Settings(), overwrite_values)
        return cls(read_files(paths_to_yml_files, overriding=changes))

    @classmethod
    def from_dict(cls, args_dict: Mapping[str, Any]) -> "NeoXArgs":
        return cls(Settings(), args_dict)

    @cached_property
    def config(self) -> Config:
        if self.settings.describes_model:
            return Config.from_settings(self.settings)
        saving = build_section(CheckpointConfig, self.settings)
        faults: CorruptCheckpoints = {}  # `pretrain` reports them
        source = own_progress(saving, faults) or starting_point(saving, faults)
        return config_with(self.settings, source)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return build_tokenizer(self.config.tokenizer)

    def configure_distributed_args(self) -> None:
        """Join the job, after which the `mpu` getters answer."""
        join_job(self.config)

    def build_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def initialize_tensorboard_writer(self) -> None:
        """Do nothing: `pretrain` opens the writer, once it knows the step to resume from."""

    def update_value(self, key: str, value: Any) -> None:
        self.update_values({key: value})

    def update_values(self, values: Mapping[str, Any]) -> None:
        """Set keys. They are checked when next read, so related keys can be set one by one."""
        self.settings = changed_by_script(self.settings, values)
        for stale in ("config", "tokenizer"):
            vars(self).pop(stale, None)

    def __setattr__(self, key: str, value: Any) -> None:
        if key in SECTION_OF_KEY or key in WITHOUT_EFFECT or key in REFUSED:
            self.update_value(key, value)
        else:
            super().__setattr__(key, value)

    def __getattr__(self, key: str) -> Any:
        if key in _DERIVED:
            return _DERIVED[key](self)
        if key in SECTION_OF_KEY:
            section = getattr(self.config, SECTION_OF_KEY[key])
            return section.model_dump(include={key})[key]
        if key in WITHOUT_EFFECT or key in REFUSED:
            return self.settings.values.get(key, REFUSED[key][0] if key in REFUSED else None)
        raise AttributeError(f"NeoXArgs has no key {key}")

    def _batching(self) -> Batching:
        return self.config.training.batching(self.config.parallel.layout(world_size()).data)


_DERIVED: dict[str, Any] = {
    "rank": lambda args: RankInfo.from_environment().rank,
    "local_rank": lambda args: RankInfo.from_environment().local_rank,
    "world_size": lambda args: world_size(),
    "global_num_gpus": lambda args: world_size(),
    "train_batch_size": lambda args: args._batching().size,
    "train_micro_batch_size_per_gpu": lambda args: args._batching().micro,
    "batch_size": lambda args: args._batching().micro,
    "gradient_accumulation_steps": lambda args: args._batching().accumulation,
    "seq_length": lambda args: args.config.seq_length,
    "padded_vocab_size": lambda args: args.config.model.padded_vocab_size(
        args.tokenizer.vocab_size
    ),
    "precision": lambda args: args.config.precision.compute.replace("bf16", "bfloat16"),
    "is_pipe_parallel": lambda args: args.pipe_parallel_size >= 1,
    "zero_stage": lambda args: args.config.parallel.zero_optimization.stage,
    "optimizer_type": lambda args: args.config.optim.optimizer_name,
    "clip_grad": lambda args: args.gradient_clipping,
}
