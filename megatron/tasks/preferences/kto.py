"""`task: kto`: Kahneman-Tversky optimization, on single answers that are desirable or not."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron.tasks import Record
from megatron.tasks.preferences import AnswerTask, GlobalBatch


class Kto(AnswerTask):
    """A loss on each answer's log-ratio, against an estimate of the KL divergence as baseline.

    The baseline is the global batch's mean log-ratio of mismatched answers, or 0 if that is
    negative. It costs one more forward pass in each step, and is logged as `kl`.
    """

    has_mismatched = True

    @property
    def text_keys(self) -> list[str]:
        return ["completion"]

    @property
    def description(self) -> str:
        return f"kto at beta {self.config.kto_beta}"

    def targets(self, records: Sequence[Record]) -> np.ndarray:
        return np.array([record.values["is_desirable"] for record in records], bool)

    def losses(
        self, log_probs: Tensor, reference: Tensor, batch: GlobalBatch, own: Tensor | slice
    ) -> tuple[Tensor, dict[str, Tensor]]:
        assert batch.kl is not None
        keys, is_desirable, baseline = self.config, batch.targets[own], batch.kl.clamp(min=0)
        rewards = keys.kto_beta * (log_probs - reference)[:, 0]
        gains = rewards - keys.kto_beta * baseline
        losses = torch.where(
            is_desirable,
            keys.kto_desirable_weight * (-gains).sigmoid(),
            keys.kto_undesirable_weight * gains.sigmoid(),
        )
        # Divided by its label's share, a reward averages to the mean among that label.
        share = batch.targets.double().mean()
        chosen = torch.where(is_desirable, rewards / share, 0)
        rejected = torch.where(is_desirable, 0, rewards / (1 - share))
        return losses, {
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            "margin": chosen - rejected,
            "accuracy": torch.where(is_desirable, gains > 0, gains < 0).double(),
            "kl": baseline.expand_as(losses),
        }
