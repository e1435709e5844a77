"""MoE router statistics: how evenly the last step's tokens went to the experts."""

import torch

from megatron.engines import ShardedModel
from megatron.model.ffn.moe import MoE


def expert_metrics(model: ShardedModel) -> dict[str, float]:
    """All-reduce the statistics gathered since `reset_tallies`. Every rank calls this.

    All are ratios, so counts that tensor ranks or activation checkpointing repeat do no harm.
    """
    config = model.config.model
    if not config.is_moe:
        return {}
    experts = config.moe_num_experts
    table = torch.zeros(config.num_layers, experts + 3, device=model.device)
    for index, layer in _moe_layers(model).items():
        if layer.tally is not None:
            table[index, : len(layer.tally)] = layer.tally
    layers = list(filter(config.has_experts, range(config.num_layers)))
    counts, losses, scored = model.mesh.world.sum_(table).cpu()[layers].split([experts, 2, 1], 1)
    loads = counts / counts.mean(1, keepdim=True)
    metrics = {"expert_load_max": float(loads.max()), "expert_load_min": float(loads.min())}
    if scored.any():
        metrics["moe_aux_loss"], metrics["moe_z_loss"] = (losses / scored).mean(0).tolist()
    return metrics


def reset_tallies(model: ShardedModel) -> None:
    for layer in _moe_layers(model).values():
        layer.tally = None


def _moe_layers(model: ShardedModel) -> dict[int, MoE]:
    blocks = model.module.blocks
    return {block.index: block.mlp for block in blocks if isinstance(block.mlp, MoE)}
