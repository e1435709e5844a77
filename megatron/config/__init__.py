"""YAML files to typed, frozen sections. Nothing here imports PyTorch, so errors show at once."""

# ruff: noqa: F401
from megatron.config.callbacks import CallbackConfig, GuardConfig
from megatron.config.checkpoint import CheckpointConfig
from megatron.config.commands import InferenceConfig
from megatron.config.data import DataConfig, TokenizerConfig
from megatron.config.launch import LaunchConfig
from megatron.config.lora import LoraConfig
from megatron.config.model import ModelConfig
from megatron.config.optim import OptimConfig, Schedule
from megatron.config.parallel import Layout, ParallelConfig
from megatron.config.parsing.reader import read_files
from megatron.config.parsing.settings import Settings
from megatron.config.precision import PrecisionConfig
from megatron.config.reporting import ReportingConfig
from megatron.config.root import Config, build_section
from megatron.config.training import Batching, TrainingConfig
