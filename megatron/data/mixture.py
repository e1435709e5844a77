"""A blend together with its sources, each of which goes on from where earlier blends left it."""

import random

import numpy as np

from megatron.data.blend import Blend
from megatron.data.cache import cache_beside
from megatron.data.plan import CorpusKey, DataPlan, Stage, corpus_keys, replay_length
from megatron.data.source import SamplePosition, Source

Places = dict[CorpusKey, SamplePosition]


class Mixture:
    def __init__(self, plan: DataPlan, stage: Stage, earlier: Places, replayed: bool) -> None:
        self._earlier = earlier
        self._places: Places = {}
        weights = []
        for key, planned in zip(corpus_keys(stage.sources), stage.sources, strict=True):
            # In GPT-NeoX's blend, a source without weight can win a tie.
            if planned.weight or (stage.blend == 0 and plan.sample_order == "neox"):
                place = earlier.get(key)
                if place is None or place.source.seq_length != stage.seq_length:
                    place = SamplePosition(Source(plan, planned, stage.seq_length, place), 0)
                self._places[key] = place
                weights.append(planned.weight)
        self._sources = [place.source for place in self._places.values()]
        self._given = np.array([place.given for place in self._places.values()])
        self._blend = Blend(weights, cache_beside(stage.sources[0].prefix, plan.data_cache_path))
        self._replay_lengths = None
        if replayed:
            self._replay_lengths = np.array([replay_length(s.epoch_samples) for s in stage.sources])

    def locate(self, positions: np.ndarray) -> list[SamplePosition]:
        if self._replay_lengths is None:
            chosen, numbers = self._blend.locate(positions)
        else:
            chosen, numbers = self._blend.locate(positions % self._replay_lengths.sum())
            numbers = numbers % self._replay_lengths[chosen]
        sources = [self._sources[index] for index in chosen.tolist()]
        return list(map(SamplePosition, sources, (self._given[chosen] + numbers).tolist()))

    def places_at(self, position: int) -> Places:
        """Where every corpus so far stands, if the blend has come to `position`."""
        if self._replay_lengths is None:
            counts = self._blend.counts_before(position)
        else:
            position %= int(self._replay_lengths.sum())
            counts = self._blend.counts_before(position) % self._replay_lengths
        places = map(SamplePosition, self._sources, (self._given + counts).tolist())
        return self._earlier | dict(zip(self._places, places, strict=True))

    def prepare(self) -> None:
        """Build or load the orders. Ranks take them in different turns, and so share the work."""
        for source in random.SystemRandom().sample(self._sources, len(self._sources)):
            source.locate(0)
