"""ZeRO: sharding across replicas, and the fp32 master weights behind the compute weights.

| stage | master weights, optimizer | gradients | compute weights       | class          |
| 0     | whole                     | whole     | whole                 | `ResidentZero` |
| 1     | split                     | whole     | whole                 | `ResidentZero` |
| 2     | split                     | split     | whole during the step | `FsdpZero`     |
| 3     | split                     | split     | one block at a time   | `FsdpZero`     |

Under `engine: deepspeed`, `DeepSpeedZero` runs stages 1 to 3. On XLA, `XlaZero` runs 0 and 1.
"""

import torch

from megatron.config import Config
from megatron.engines.zero.base import Zero
from megatron.engines.zero.deepspeed import DeepSpeedZero
from megatron.engines.zero.resident import ResidentZero
from megatron.engines.zero.xla import XlaZero
from megatron.model import Transformer
from megatron.mpu import Mesh


def apply_zero(model: Transformer, config: Config, mesh: Mesh, device: torch.device) -> Zero:
    """Allocate a model that is on the meta device. Its weights start undefined."""
    if device.type == "xla":
        return XlaZero(model, config, mesh, device)
    if config.parallel.engine == "deepspeed":
        return DeepSpeedZero(model, config, mesh, device)
    if config.parallel.zero_optimization.stage < 2 or mesh.replicas.within.size == 1:
        return ResidentZero(model, config, mesh, device)
    from megatron.engines.zero.fsdp import FsdpZero  # slow to import, and inference has no ZeRO

    return FsdpZero(model, config, mesh, device)
