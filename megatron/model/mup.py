"""muP's scaling of each parameter, derived from its declaration."""

import math

from megatron.config import ModelConfig
from megatron.config.optim.specs import MupScaling
from megatron.mpu import ParamSpec


def fan_in_ratio(config: ModelConfig, spec: ParamSpec) -> float | None:
    """A matrix's fan-in over that of the base model. None for what scales as a vector does.

    A matrix that writes to the residual stream is taken to widen with the model. Any other goes by
    its own fan-in, so a latent's rank may grow with the model or stay as it is.
    """
    is_wide = spec.role == "other" and spec.shape[-1] >= config.hidden_size
    if len(spec.shape) != 2 or not (spec.role in ("matrix", "head") or is_wide):
        return None
    return config.width_ratio if spec.init == "output" else spec.shape[1] / config.base_hidden_size


def mup_scaling(config: ModelConfig, name: str, spec: ParamSpec) -> MupScaling:
    """How the parameter `name` differs from its like in the base model."""
    if not config.use_mup or spec.role == "adapter":
        return MupScaling()
    hidden, base = config.hidden_size, config.base_hidden_size
    depth = config.depth_ratio if name.startswith("block") or ".block." in name else 1
    if (fan_in := fan_in_ratio(config, spec)) is None:
        return MupScaling(gradient=base / min(math.prod(spec.shape), hidden) / depth)
    fan_out = hidden if spec.init == "output" else min(spec.matrix_shape[0], hidden)
    rank = min(*spec.matrix_shape, hidden) / base
    return MupScaling(fan_in, rank, gradient=base / fan_out / depth)
