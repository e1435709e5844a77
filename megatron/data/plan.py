"""The data plan. With the number of samples consumed, it fixes every batch of a run."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict

from megatron.config.data import DataPhase, PackImpl, SampleOrder, SplitName
from megatron.data.packing.base import WHOLE_EPOCHS, DocumentLosses

CorpusKey = tuple[str, int | None, int]
HELD_OUT_SEED = 1234


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class SourcePlan(_Frozen):
    """One source of a blend: a range of a token file's documents, or a generated source."""

    prefix: str
    fingerprint: str
    documents: tuple[int, int] = (0, 0)
    tokens: int = 0
    epoch_samples: int = 0
    weight: float = 1.0
    ordered_samples: int = 0
    """The sample count that GPT-NeoX's order is built for, or 0 for one epoch at a time."""
    checksum: int | None = None
    """The CRC-32 of the whole `.bin`. Checkpoint formats 1 to 3 have none, and nor has an object
    in a store that comes without a record."""
    mean_epoch_samples: float | None = None
    """The mean samples in an epoch, where `epoch_samples` is only a lower bound."""
    labels: str | None = None
    """The prefix of its label file, which the fingerprint covers too."""
    losses: DocumentLosses = DocumentLosses()

    @property
    def name(self) -> str:
        return f"{self.prefix} or its label file {self.labels}" if self.labels else self.prefix

    def holds_same(self, other: "SourcePlan") -> bool:
        checksums = {self.checksum, other.checksum} - {None}
        return self.fingerprint == other.fingerprint and len(checksums) < 2


class SetPlan(_Frozen):
    """The training, validation or test set."""

    key: str
    """The config key that names its files."""
    sources: tuple[SourcePlan, ...]
    samples: int
    """The number of samples that the run expects to read. The order does not depend on it."""
    replayed: bool
    """Whether one epoch's order repeats, as under `train_epochs` in GPT-NeoX's order."""
    since: int = 0
    """The step after which these files replaced others, or 0."""


class PhasePlan(_Frozen):
    change: DataPhase
    sources: tuple[SourcePlan, ...] | None = None
    """The blend from this phase on, if the blend or the sample length changes."""


@dataclass(frozen=True)
class Stage:
    """The steps from one phase to the next."""

    steps: range
    batch_size: int
    seq_length: int
    sources: tuple[SourcePlan, ...]
    first_sample: int = 0
    """The number of samples that the run trains on before this stage."""
    blend: int = 0
    """The index of the stage's blend. Each blend counts its positions from 0."""
    position: int = 0
    """The first sample's position in the blend."""

    @property
    def stop_position(self) -> int:
        return self.position + len(self.steps) * self.batch_size

    def first_sample_of(self, step: int) -> int:
        return self.first_sample + (step - self.steps.start) * self.batch_size


class DataPlan(_Frozen):
    """All that fixes a run's sample order. Checkpoints store it."""

    revision: int = WHOLE_EPOCHS
    seed: int
    batch_size: int
    seq_length: int
    """The initial length. Evaluation keeps it and `batch_size` through all phases."""
    pack_impl: PackImpl
    allow_chopped: bool
    train_iters: int
    sets: dict[SplitName, SetPlan]
    phases: tuple[PhasePlan, ...] = ()
    rollbacks: tuple[DataPhase, ...] = ()
    """The batches that were skipped after loss spikes. The run chose these, not its config."""
    weight_by_num_documents: bool
    weight_by_size: bool = False
    """Whether files without weights are read equally often, as under `train_epochs`."""
    data_cache_path: str | None
    checksums: dict[str, int] = {}
    """Checksums by each file's size and times, so that a resume need not read unchanged files."""
    data_source: dict[str, Any] = {}
    """The type and keys of a source that generates its samples. Empty for files."""
    valid_samples: int | None = None
    """The size of the one validation set, or 0 until there is one. With None, each validation
    reads further."""

    @property
    def sample_order(self) -> SampleOrder:
        return "whole_epochs" if self.revision >= WHOLE_EPOCHS else "neox"

    def fingerprints(self) -> set[str]:
        blends = [each.sources or () for each in self.phases]
        blends += [each.sources for each in self.sets.values()]
        return {source.fingerprint for blend in blends for source in blend}

    def stages(self, split: SplitName = "train") -> list[Stage]:
        """A split's stages. Only training has several; one is empty if the next starts with it."""
        planned = self.sets[split]
        count = self.train_iters if split == "train" else planned.samples // self.batch_size
        if split != "train" and self.valid_samples:
            count = -(-self.valid_samples // self.batch_size)
        stages = [Stage(range(1, count + 1), self.batch_size, self.seq_length, planned.sources)]
        skips = [PhasePlan(change=change) for change in self.rollbacks]
        phases = sorted([*self.phases, *skips], key=lambda phase: phase.change.step)
        for phase in phases if split == "train" else ():
            if phase.change.step <= count:
                stages[-1:] = _divide(stages[-1], phase)
        return stages

    def held_out(self, split: SplitName) -> "DataPlan":
        """The plan to evaluate by. A fixed set's order depends on neither seed nor run length."""
        if not self.valid_samples:
            return self
        return self._of_one_set(split, self.sets[split].sources, HELD_OUT_SEED)

    def alone(self, split: SplitName, source: SourcePlan) -> "DataPlan":
        """The plan of one source as the split, in an order independent of the run's length."""
        return self._of_one_set(split, [source.model_copy(update={"weight": 1.0})], self.seed)

    def _of_one_set(self, split: SplitName, sources: Sequence[SourcePlan], seed: int) -> "DataPlan":
        """A plan with only this split, whose sources are read one epoch at a time."""
        by_epoch = tuple(source.model_copy(update={"ordered_samples": 0}) for source in sources)
        planned = self.sets[split].model_copy(update={"sources": by_epoch, "replayed": False})
        return self.model_copy(update={"sets": {split: planned}, "seed": seed})


def stage_at(stages: Sequence[Stage], step: int) -> Stage:
    return stages[bisect_right(stages, step, key=lambda stage: stage.steps.start) - 1]


def stage_of_sample(stages: Sequence[Stage], number: int) -> Stage:
    return stages[bisect_right(stages, number, key=lambda stage: stage.first_sample) - 1]


def last_stages(stages: Sequence[Stage]) -> list[Stage]:
    """The stage with which each blend ends."""
    return list({stage.blend: stage for stage in stages}.values())


def corpus_keys(sources: Sequence[SourcePlan]) -> list[CorpusKey]:
    """Keys that identify sources across blends. A blend may list a file more than once."""
    seen: Counter[tuple[str, int | None]] = Counter()
    keys = []
    for source in sources:
        content = source.fingerprint, source.checksum
        keys.append((*content, seen[content]))
        seen[content] += 1
    return keys


def expected_epochs(stages: Sequence[Stage], at_most: bool = False) -> list[dict[CorpusKey, float]]:
    """The epochs read of each corpus by the end of each blend."""
    totals: list[dict[CorpusKey, float]] = [{}]
    for stage in last_stages(stages):
        total = dict(totals[-1])
        for key, source in zip(corpus_keys(stage.sources), stage.sources, strict=True):
            epoch = (not at_most and source.mean_epoch_samples) or source.epoch_samples
            total[key] = total.get(key, 0) + stage.stop_position * source.weight / epoch
        totals.append(total)
    return totals[1:]


def replay_length(epoch_samples: int) -> int:
    """The samples that `train_epochs` repeats. GPT-NeoX leaves out an epoch's last window."""
    return max(epoch_samples - 1, 1)


def _divide(stage: Stage, phase: PhasePlan) -> tuple[Stage, Stage]:
    change = phase.change
    before = replace(stage, steps=range(stage.steps.start, change.step))
    batch_size = change.train_batch_size or stage.batch_size
    return before, Stage(
        steps=range(change.step, stage.steps.stop),
        batch_size=batch_size,
        seq_length=change.seq_length or stage.seq_length,
        sources=phase.sources or stage.sources,
        first_sample=stage.first_sample_of(change.step),
        blend=stage.blend + bool(phase.sources),
        position=(0 if phase.sources else before.stop_position) + change.skip_steps * batch_size,
    )
