"""Mixture of experts: a router sends each token to a few of many MLPs."""

from megatron.model.ffn.moe.layer import MoE

__all__ = ["MoE"]
