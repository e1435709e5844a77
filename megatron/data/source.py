"""One corpus as an endless sequence of samples."""

import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from numpy.random import RandomState

from megatron.data.cache import Arrays, cache_beside
from megatron.data.files.checksums import Checksums
from megatron.data.files.labels import open_tokens
from megatron.data.files.token_file import Documents
from megatron.data.packing import Corpus, Order, Packing, Passage, pack
from megatron.data.packing.windows import PackedEpochs
from megatron.data.plan import DataPlan, SourcePlan
from megatron.errors import UserError

# A small source can run through thousands of further epochs, each quicker to build than to load.
CACHED_EPOCH_ENTRIES = 1 << 18
BYTES_TO_BUILD_AN_ENTRY = 8  # a document or a sample of an order


class SamplePosition(NamedTuple):
    """A source, and how many samples it has given."""

    source: "Source"
    given: int


class Located(NamedTuple):
    """A sample's order, and its number in that order."""

    order: Order
    number: int
    next_epoch: int
    """The further epoch that follows the order."""


class Source:
    """One corpus as samples: an opening order, then epochs with their own seeds. It opens lazily.

    The opening is the first epoch, or GPT-NeoX's order for the planned count, or the rest of the
    order in which `before`, the same corpus at another length, stopped.
    """

    def __init__(
        self,
        plan: DataPlan,
        planned: SourcePlan,
        seq_length: int,
        before: SamplePosition | None = None,
    ) -> None:
        self.planned, self.seq_length = planned, seq_length
        self._plan, self._before = plan, before
        self._epoch_starts = [0]
        self._further_order = lru_cache(maxsize=2)(self._order_of_further_epoch)

    def read(self, number: int, file: Documents) -> list[Passage]:
        """A sample's pieces of `file`, which is the source's own or its labels or mask."""
        packing, (order, within, _) = self._packing, self.locate(number)
        passages = packing.read(order, within, file)
        if isinstance(packing, PackedEpochs) and within == len(order) - 1:
            passages[-1] += packing.head(self.locate(number + 1).order, file)
        return passages

    def check_unchanged(self) -> None:
        """Raise if the file's content has changed. A file that was only touched is reopened."""
        if self.file.has_new_stamp():
            self.file = self._open()
            vars(self).pop("_packing", None)

    def locate(self, number: int) -> Located:
        opening, first_epoch = self._opening
        beyond = number - len(opening)
        if beyond < 0:
            return Located(opening, number, first_epoch)
        packing, skip = self._packing, 0
        if isinstance(packing, PackedEpochs):
            start = packing.overrun(opening) + beyond * self.seq_length
            epoch, start = divmod(start, packing.corpus.tokens)
            number, skip = divmod(start, self.seq_length)
        elif packing.epochs_vary:
            starts = self._epoch_starts
            while starts[-1] <= beyond:
                order = self._further_order(first_epoch + len(starts) - 1, 0)
                starts.append(starts[-1] + len(order))
            epoch = bisect_right(starts, beyond) - 1
            number = beyond - starts[epoch]
        else:
            epoch, number = divmod(beyond, self.planned.epoch_samples)
        epoch += first_epoch
        return Located(self._further_order(epoch, skip), number, epoch + 1)

    @cached_property
    def file(self) -> Documents:
        return self._open()

    def _open(self) -> Documents:
        plan, planned = self._plan, self.planned
        checksums = Checksums(plan.data_cache_path, plan.checksums)
        known, by_sequence = [planned.fingerprint], plan.sample_order == "neox"
        file = open_tokens(planned.prefix, planned.labels, checksums, known, by_sequence)
        if (file.fingerprint, checksums.of(file)) != (planned.fingerprint, planned.checksum):
            raise UserError(
                f"{planned.name} is not the data that this run was planned on. "
                "Restore it, and leave the token files unchanged during a run"
            )
        return file

    @cached_property
    def _packing(self) -> Packing:
        plan, corpus = self._plan, Corpus(self.file, range(*self.planned.documents))
        return pack(corpus, plan.pack_impl, self.seq_length, plan.allow_chopped, plan.revision)

    @cached_property
    def _opening(self) -> tuple[Order, int]:
        packing, seed = self._packing, self._plan.seed
        if self._before is None:
            samples = self.planned.ordered_samples
            return self._order(samples, seed, partial(self._build_opening, samples)), 0
        parent, given, next_epoch = self._before.source.locate(self._before.given)
        build = partial(packing.build_rest, parent, given)
        seeds = [seed, next_epoch, self.seq_length]
        return self._order([parent.inputs, given], seeds, build, parent, given), next_epoch

    def _build_opening(self, samples: int, random: RandomState) -> Arrays:
        """Build the opening order. GPT-NeoX's is built whole, so it can exceed host memory."""
        planned = self.planned
        if samples <= planned.epoch_samples:
            return self._packing.build_order(samples, random)
        epochs = samples / planned.epoch_samples
        needed = BYTES_TO_BUILD_AN_ENTRY * (samples + epochs * len(range(*planned.documents)))
        if needed < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
            with suppress(MemoryError):
                return self._packing.build_order(samples, random)
        raise UserError(
            f"GPT-NeoX's order for {samples:,} samples of {planned.prefix} ({epochs:,.0f} epochs) "
            f"needs about {needed / 2**30:,.1f} GiB of memory, more than there is. Lower "
            "train_iters, or start a new run without sample_order: neox"
        )

    def _order_of_further_epoch(self, epoch: int, skip: int) -> Order:
        packing, whole = self._packing, self.planned.epoch_samples
        samples = 0 if packing.epochs_vary else whole
        is_small = whole + len(packing.corpus.documents) < CACHED_EPOCH_ENTRIES
        what, build = [samples, skip] if skip else samples, partial(packing.build_epoch, skip)
        return self._order(what, [self._plan.seed, epoch], build, cached=not is_small)

    def _order(
        self,
        what: object,
        seed: int | list[int],
        build: Callable[[RandomState], Arrays],
        parent: Order | None = None,
        given: int = 0,
        cached: bool = True,
    ) -> Order:
        plan, planned = self._plan, self.planned
        packing = [plan.pack_impl, plan.allow_chopped, self.seq_length]
        inputs = [planned.fingerprint, planned.documents, packing, what, seed]
        if cached:
            label = "order" if plan.revision == 1 else f"order{plan.revision}"
            cache = cache_beside(planned.prefix, plan.data_cache_path)
            arrays = cache.get(label, inputs, lambda: build(RandomState(seed)))
        else:
            arrays = build(RandomState(seed))
        return Order(arrays, self.seq_length, inputs, parent, given)
