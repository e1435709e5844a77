"""Mixture of experts: a router sends each token to a few of many MLPs. No token is dropped."""

from megatron.model.ffn.moe.dispatch import Placement
from megatron.model.ffn.moe.layer import Mixture, Routed

__all__ = ["Mixture", "Placement", "Routed"]
