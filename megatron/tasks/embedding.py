"""`task: embedding`: contrastive training, with the batch's other positives as negatives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.mpu import Axis
from megatron.tasks import SequenceTask

MAX_CANDIDATES = 8192
"""A larger validation set is ranked in equal chunks, since the work grows with its square."""


class UnitLength(nn.Module):
    def forward(self, states: Tensor) -> Tensor:
        return F.normalize(states, dim=-1)


class Contrastive(SequenceTask):
    """The InfoNCE loss on the cosines between texts and positives."""

    compares_examples = True

    @property
    def text_keys(self) -> list[str]:
        return [self.config.text_key, self.config.positive_key]

    @property
    def description(self) -> str:
        return f"embedding, contrastive at temperature {self.config.embedding_temperature}"

    def output_layer(self, width: int, axis: Axis) -> nn.Module:
        return UnitLength()

    def losses(self, outputs: Tensor, targets: Tensor, own: Tensor | slice) -> Tensor:
        answers = torch.arange(len(outputs), device=outputs.device)[own]
        return F.cross_entropy(self._scores(outputs, own), answers, reduction="none")

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        losses, ranks = [], []
        for chunk in outputs.tensor_split(-(-len(outputs) // MAX_CANDIDATES)):
            losses.append(self.losses(chunk, targets, slice(None)))
            scores = self._scores(chunk, slice(None))
            # A tie counts against the answer, or equal embeddings for all texts would be perfect.
            ranks.append(len(chunk) - (scores < scores.diagonal()[:, None]).sum(1))
        rank = torch.cat(ranks).double()
        return {
            "loss": float(torch.cat(losses).double().mean()),
            "accuracy": float((rank == 1).double().mean()),
            "mrr": float(rank.reciprocal().mean()),
        }

    def predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in outputs.tolist()]

    def _scores(self, outputs: Tensor, own: Tensor | slice) -> Tensor:
        return outputs[own, 0] @ outputs[:, 1].T / self.config.embedding_temperature
