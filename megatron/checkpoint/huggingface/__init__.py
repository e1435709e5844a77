"""Hugging Face models, read and written without `transformers`."""

# ruff: noqa: F401
from megatron.checkpoint.huggingface import families
from megatron.checkpoint.huggingface.architecture import Architecture
from megatron.checkpoint.huggingface.checkpoint import HuggingFaceCheckpoint
from megatron.checkpoint.huggingface.config_rules import Layer, Only, Rule, Same
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.layer_rules import Mixers, Rotary, Window
from megatron.checkpoint.huggingface.tensor_rules import Modules, Parameters
