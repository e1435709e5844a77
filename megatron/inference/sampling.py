"""Choosing the next token from its logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.model.dropout import fold


@dataclass(frozen=True)
class Sampling:
    """Sampling settings. 0 turns one off, and with all three off decoding is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 0.0

    def choose(self, logits: Tensor, keys: Tensor) -> Tensor:
        """A token for each row of fp32 `logits`. A row's draw depends on its key alone."""
        if not (self.temperature or self.top_k or self.top_p):
            return logits.argmax(-1)
        scores, width = self._log_probabilities(logits), logits.shape[-1]
        if not logits.is_cpu:  # picking the candidates out would stall the device
            return self._draw(scores, torch.arange(width, device=logits.device), keys)
        # All the tokens below this together lie past `top_p`, so they need no sorting.
        floor = math.log((1 - self.top_p) / width / 2) if 0 < self.top_p < 1 else -math.inf
        chosen = []
        for row, key in zip(scores, keys, strict=True):
            ids = (~(row <= floor)).nonzero()[:, 0]  # a diverged model's NaNs stay in
            chosen.append(self._draw(row[ids], ids, key))
        return torch.stack(chosen)

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        if self.temperature:
            logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            least = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        return logits.log_softmax(-1)

    def _draw(self, scores: Tensor, ids: Tensor, keys: Tensor) -> Tensor:
        """Draw one of `ids` for each key, given their log-probabilities in `scores`."""
        if 0 < self.top_p < 1:
            ranked, places = scores.exp().sort(descending=True, stable=True)
            is_past = ranked.cumsum(-1) - ranked > self.top_p
            scores = scores.masked_fill(is_past.scatter(-1, places, is_past), -torch.inf)
        # Unlike a search through summed probabilities, the Gumbel maximum all but ignores the
        # rounding in which layouts and batch sizes differ.
        bits = fold(keys.unsqueeze(-1), ids)
        uniform = ((bits + 0.5) / 2**32).clamp_(max=1 - 2**-24)  # fp32 rounds the top ones to 1
        return ids[(scores - torch.log(-torch.log1p(-uniform))).argmax(-1)]
