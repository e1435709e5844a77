"""Choosing the next token from its logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.model.dropout import fold


@dataclass(frozen=True)
class Sampling:
    """0 turns a setting off. With all three off, the likeliest token is taken."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 0.0

    def choose(self, logits: Tensor, keys: Tensor) -> Tensor:
        """A token for each row of fp32 `logits`. A row's draw depends on its key alone."""
        if not (self.temperature or self.top_k or self.top_p):
            return logits.argmax(-1)
        # Unlike a search through summed probabilities, the Gumbel maximum all but ignores the
        # rounding in which layouts and batch sizes differ.
        return (self.filter(logits) + _gumbel_noise(keys, logits.shape[-1])).argmax(-1)

    def filter(self, logits: Tensor) -> Tensor:
        """The logits to sample from, with -inf for the tokens that are ruled out."""
        if self.temperature:
            logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            least = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        if 0 < self.top_p < 1:
            ranked, ids = logits.sort(descending=True, stable=True)
            probabilities = ranked.softmax(-1)
            is_past = probabilities.cumsum(-1) - probabilities > self.top_p
            logits = logits.masked_fill(is_past.scatter(-1, ids, is_past), -torch.inf)
        return logits


def _gumbel_noise(keys: Tensor, width: int) -> Tensor:
    bits = fold(keys.unsqueeze(1), torch.arange(width, device=keys.device))
    uniform = ((bits + 0.5) / 2**32).clamp_(max=1 - 2**-24)  # fp32 rounds the top ones to 1
    return -torch.log(-torch.log1p(-uniform))
