"""Mixture of experts: a router sends each token to a few of many MLPs. No token is dropped."""

from megatron.model.ffn.moe.dispatch import Permutation
from megatron.model.ffn.moe.layer import MoE, Routed

__all__ = ["MoE", "Permutation", "Routed"]
