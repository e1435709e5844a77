"""A set's samples by number, as the tokens and labels that a model trains on."""

import numpy as np

from megatron.config.data import SplitName
from megatron.data.blend import Blend
from megatron.data.plan import DataPlan, replay_length
from megatron.data.source import Source, cache_for
from megatron.errors import UserError

IGNORED_LABEL = -100


class Samples:
    """An endless sequence. `read` is a pure function of the numbers; call it from one thread."""

    def __init__(self, plan: DataPlan, split: SplitName, vocab_size: int, eod: int | None) -> None:
        planned = plan.sets[split]
        self._seq_length, self._vocab_size, self._eod = plan.seq_length, vocab_size, eod
        self._sources = [Source(plan, source, planned.replayed) for source in planned.sources]
        weights = [source.weight for source in planned.sources]
        self._blend = Blend(weights, cache_for(plan, planned.sources[0]))
        self._period = None
        if planned.replayed:
            self._period = sum(replay_length(source.epoch_samples) for source in planned.sources)

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and the tokens that follow them, both int64 [len(indices), seq_length]."""
        positions = np.asarray(indices, np.int64)
        sources, numbers = self._blend.locate(
            positions % self._period if self._period else positions
        )
        tokens = np.zeros((len(positions), self._seq_length), np.int64)
        labels = np.full_like(tokens, IGNORED_LABEL)
        for row, (source, number) in enumerate(
            zip(sources.tolist(), numbers.tolist(), strict=True)
        ):
            sample = self._read_checked(self._sources[source], number)
            tokens[row, : len(sample)] = sample[: self._seq_length]
            labels[row, : len(sample) - 1] = sample[1:]
        if self._eod is not None:
            labels[tokens == self._eod] = IGNORED_LABEL
        return tokens, labels

    def _read_checked(self, source: Source, number: int) -> np.ndarray:
        sample = source.read(number)
        for token in (sample.max().item(), sample.min().item()):
            if not 0 <= token < self._vocab_size:
                raise UserError(
                    f"{source.prefix}.bin holds the token id {token}, and the vocabulary has "
                    f"{self._vocab_size} tokens. Set tokenizer_type and vocab_file to the "
                    "tokenizer that made the file"
                )
        return sample


def open_samples(
    plan: DataPlan, split: SplitName, *, vocab_size: int, eod: int | None
) -> Samples | None:
    """None if there is no such set. With `eod`, what follows that token gets no label."""
    return Samples(plan, split, vocab_size, eod) if split in plan.sets else None
