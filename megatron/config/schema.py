"""The sections of a config, and the section that each top-level key belongs to."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_type_hints

from megatron.config.callbacks import CallbackConfig, GuardConfig
from megatron.config.checkpoint import CheckpointConfig
from megatron.config.commands import BenchConfig, InferenceConfig
from megatron.config.data import DataConfig, TokenizerConfig
from megatron.config.launch import LaunchConfig
from megatron.config.lora import LoraConfig
from megatron.config.model import ModelConfig
from megatron.config.optim import OptimConfig
from megatron.config.parallel import KernelConfig, ParallelConfig
from megatron.config.plugins import PluginConfig
from megatron.config.precision import PrecisionConfig
from megatron.config.registry import Spec
from megatron.config.reporting import ReportingConfig
from megatron.config.section import Section
from megatron.config.task import TaskConfig
from megatron.config.training import TrainingConfig


@dataclass(frozen=True)
class Sections:
    """Every section, each valid by itself. `Config` adds the checks that span several."""

    model: ModelConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    task: TaskConfig
    training: TrainingConfig
    lora: LoraConfig
    optim: OptimConfig
    precision: PrecisionConfig
    parallel: ParallelConfig
    kernels: KernelConfig
    checkpoint: CheckpointConfig
    guards: GuardConfig
    callbacks: CallbackConfig
    reporting: ReportingConfig
    inference: InferenceConfig
    bench: BenchConfig
    launch: LaunchConfig
    plugins: PluginConfig

    def components(self) -> Iterator[Spec]:
        """Every layer, objective, optimizer, data source and callback that the config selects."""
        for name in SECTIONS:
            yield from getattr(self, name).components()


SECTIONS: dict[str, type[Section]] = get_type_hints(Sections)
SECTION_OF_KEY = {key: name for name, kind in SECTIONS.items() for key in kind.model_fields}
