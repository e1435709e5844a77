"""The opt-in metrics of each whole tensor, however it is split."""

import math
from collections import Counter, defaultdict

import torch

from megatron.backends import readable
from megatron.config import ReportingConfig
from megatron.engines import TorchEngine
from megatron.engines.gradients import gradient_of, sum_of_squares


def tensor_statistics(engine: TorchEngine, config: ReportingConfig) -> dict[str, float]:
    """Call on every rank, between the backward pass and the update."""
    wanted = (config.log_param_norm, config.log_grad_norm, config.log_optimizer_states)
    if not any(wanted) and not config.log_grad_pct_zeros:
        return {}
    scale = float(readable(engine.gradient_scale))
    shares: dict[str, float] = defaultdict(float)
    for shard in engine.model.trained_shards:
        name, gradient = shard.name, readable(gradient_of(shard))
        normed: dict[str, torch.Tensor] = {}
        if config.log_param_norm:
            normed[f"parameter_norms/{name}"] = shard.values
        if config.log_grad_norm:
            normed[f"gradient_norms/{name}"] = gradient / scale
        if config.log_optimizer_states:
            for key, state in engine.optimizer.state_of(shard.values).items():
                if state.shape == shard.values.shape:
                    normed[f"optimizer_state_norms/{name}_{key}"] = state
        for key, tensor in normed.items():
            parts = shard.owned_parts(readable(tensor))
            shares[key] += float(sum_of_squares(parts, torch.device("cpu")))
        if config.log_grad_pct_zeros:
            zeros = sum(int((part == 0).sum()) for part in shard.owned_parts(gradient))
            shares[f"pct_grad_zeros/{name}"] += 100 * zeros / math.prod(shard.sharding.shape)
    totals: Counter[str] = Counter()
    for rank_shares in engine.mesh.host.all_gather_object(shares):
        totals.update(rank_shares)
    return {key: total if key.startswith("pct") else total**0.5 for key, total in totals.items()}
