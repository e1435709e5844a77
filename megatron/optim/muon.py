"""Muon (Jordan et al., 2024): the blocks' matrices step along their orthogonalised momentum.

`torch.optim.Muon` needs whole matrices. Here the ranks of a stage take turns to collect one,
orthogonalise it and hand it back, so the result is the same on every layout.
"""

import itertools
import math

import torch
from torch import Tensor

from megatron.config import OptimConfig
from megatron.mpu import Mesh, Shard

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# The size of a typical AdamW update, so that one learning rate and decay serve both.
_UPDATE_RMS = 0.2


def is_block_matrix(shard: Shard) -> bool:
    """Embeddings, the output layer, norms and biases stay with AdamW."""
    return shard.name.startswith("block") and shard.sharding.init in ("input", "output")


def orthogonalize(matrix: Tensor, steps: int) -> Tensor:
    """Bring the singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, steps).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    x = matrix / torch.linalg.vector_norm(matrix, dim=1).norm().clamp(min=1e-12)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon:
    def __init__(
        self, config: OptimConfig, matrices: list[Shard], mesh: Mesh, dtype: torch.dtype
    ) -> None:
        """Matrices travel and are orthogonalised in `dtype`."""
        self._config = config
        self._mesh = mesh
        self._dtype = dtype
        # Those of one shape come together, so that no rank waits long for another.
        self._matrices = sorted(matrices, key=lambda shard: shard.sharding.shape)
        self.momenta = {shard.values: torch.zeros_like(shard.values) for shard in matrices}

    def step(self, rate: Tensor, divisor: Tensor, skip: Tensor) -> None:
        owners = list(itertools.product(range(self._mesh.data.size), range(self._mesh.tensor.size)))
        rate = rate * ~skip
        for start in range(0, len(self._matrices), len(owners)):
            turn = list(zip(self._matrices[start:], owners, strict=False))
            own = None
            for shard, owner in turn:
                collected = self._collect(shard, self._direction(shard, divisor, skip), *owner)
                own = own if collected is None else collected
            if own is not None:
                own = orthogonalize(own, self._config.muon_steps).contiguous()
            for shard, owner in turn:
                self._apply(shard, self._hand_back(shard, own, *owner), rate)

    def _direction(self, shard: Shard, divisor: Tensor, skip: Tensor) -> Tensor:
        """This rank's part of the Nesterov momentum."""
        assert shard.values.grad is not None
        beta, momentum = self._config.muon_momentum, self.momenta[shard.values]
        gradient = torch.where(skip, momentum, shard.values.grad / divisor)
        momentum.lerp_(gradient, 1 - beta)
        return gradient.lerp_(momentum, beta)

    def _collect(self, shard: Shard, part: Tensor, data: int, tensor: int) -> Tensor | None:
        """The whole matrix, on the rank that has those two coordinates."""
        whole = part.new_zeros(shard.sharding.shape, dtype=self._dtype)
        for region in shard.owned_regions:
            whole[region.box] = part[region.local]
        self._mesh.tensor.sum_at_(whole, tensor)
        if self._mesh.tensor.rank != tensor:
            return None
        self._mesh.data.sum_at_(whole, data)
        return whole if self._mesh.data.rank == data else None

    def _hand_back(self, shard: Shard, own: Tensor | None, data: int, tensor: int) -> Tensor:
        mesh = self._mesh
        if own is None or (mesh.data.rank, mesh.tensor.rank) != (data, tensor):
            own = shard.values.new_empty(shard.sharding.shape, dtype=self._dtype)
        if mesh.tensor.rank == tensor:
            mesh.data.broadcast_(own, data)
        return mesh.tensor.broadcast_(own, tensor)

    def _apply(self, shard: Shard, update: Tensor, rate: Tensor) -> None:
        size = _UPDATE_RMS * math.sqrt(max(shard.sharding.shape))
        shard.values.mul_(1 - rate * self._config.weight_decay)
        for region in shard.regions:
            shard.values[region.local].addcmul_(update[region.box], rate, value=-size)
