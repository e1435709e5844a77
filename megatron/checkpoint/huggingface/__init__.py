"""Hugging Face models, read and written without `transformers`. See docs/huggingface.md."""

from megatron.checkpoint.huggingface import families
from megatron.checkpoint.huggingface.checkpoint import HuggingFaceCheckpoint
from megatron.checkpoint.huggingface.config_rules import Layer, Only, Rule, Same
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.tensor_rules import Modules

__all__ = [
    "Family",
    "HuggingFaceCheckpoint",
    "Layer",
    "Modules",
    "Only",
    "Rule",
    "Same",
    "families",
]
