"""The token files that a config names, opened and checked."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise, zip_longest

from megatron.config.data import SPLITS, DataConfig, SplitName
from megatron.data.files.checksums import Checksums
from megatron.data.files.joined import open_documents
from megatron.data.files.labels import LabelledFile, labels_beside, open_tokens
from megatron.data.files.suggestion import suggestion_for
from megatron.data.files.token_file import OPENED_AT_ONCE, Documents
from megatron.data.packing import Corpus, Packing, pack
from megatron.data.packing.base import REVISIONS
from megatron.errors import UserError
from megatron.runtime.threads import map_in_threads
from megatron.storage.paths import is_url

FileCheck = Callable[..., None]
"""A function of a `TokenFile` and the keyword `as_labels`, which may refuse the file."""


class Corpora:
    """The corpora of a config. Each file is opened once, however many splits and phases name it."""

    def __init__(
        self,
        data: DataConfig,
        check: FileCheck | None,
        checksums: Checksums,
        planned: Collection[str] = (),
    ) -> None:
        """`planned` has the fingerprints in a resumed run's plan."""
        if not (data.data_path or data.train_data_paths):
            raise UserError("there is no training data: set data_path or train_data_paths")
        self._data, self._check, self.checksums = data, check, checksums
        self.revision = REVISIONS[data.sample_order or "whole_epochs"]
        self._planned = planned
        self._files: dict[tuple[str, str | None], Documents] = {}

    def key(self, split: SplitName) -> str:
        return "data_path" if self._data.data_path else f"{split}_data_paths"

    def of_set(self, split: SplitName) -> list[Corpus]:
        """The corpora of a split, which are none if the config has no such split."""
        with blaming(self.key(split)):
            if not self._data.data_path:
                return self.named(self._data.paths(split), self._data.label_paths(split))
            (file,) = self._open([(self._data.data_path, None)])
        part = split_documents(self._data.split_shares, len(file))[SPLITS.index(split)]
        return [Corpus(file, part)] if part or split == "train" else []

    def named(self, prefixes: Sequence[str], labels: Sequence[str] | None) -> list[Corpus]:
        """The corpora of whole files. The file in `data_path` gives only its training part."""
        parts = self.of_set("train") if self._data.data_path else []
        trained_on = {part.file.fingerprint: part.documents for part in parts}
        files = self._open(list(zip_longest(prefixes, labels or ())))
        return [Corpus(file, trained_on.get(file.fingerprint, range(len(file)))) for file in files]

    def packed(self, corpora: list[Corpus], split: SplitName, seq_length: int) -> list[Packing]:
        pack_impl, allow_chopped = self._data.pack_impl, self._data.allow_chopped
        packings = [pack(c, pack_impl, seq_length, allow_chopped, self.revision) for c in corpora]
        for source in packings:
            if not source.epoch_samples:
                raise self._too_small(source, split)
        return packings

    def _open(self, pairs: Sequence[tuple[str, str | None]]) -> list[Documents]:
        """Open each token file, together with its label file."""
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self._files]
        threads = OPENED_AT_ONCE if any(is_url(prefix) for prefix, _ in new) else 1
        files = map_in_threads(self._opened, new, threads)
        for file in files:
            self._check_ids(file)
        # Ranks take the files in different orders, and so share the work of reading them.
        map_in_threads(self._verify, random.SystemRandom().sample(files, len(files)), threads)
        self._files |= zip(new, files, strict=True)
        if new:
            self._tell_twins_apart()
        return [self._files[pair] for pair in pairs]

    def _opened(self, pair: tuple[str, str | None]) -> Documents:
        name, labels = pair
        if suggestion := suggestion_for(name):
            raise UserError(f"there is no .bin/.idx pair or .ds file at {name}{suggestion}")
        if self._data.instruction_tuning and not labels:
            # A mistyped prefix fails first.
            labels = labels_beside(open_documents(name, self.checksums.cache_path).prefix)
        by_sequence = self._data.sample_order == "neox"  # as GPT-NeoX reads them
        return open_tokens(name, labels, self.checksums, self._planned, by_sequence)

    def _check_ids(self, file: Documents) -> None:
        if self._check:
            for part in file.parts:
                self._check(part)
            for part in file.labels.parts if isinstance(file, LabelledFile) else ():
                self._check(part, as_labels=True)

    def _verify(self, file: Documents) -> None:
        self.checksums.of(file)
        if isinstance(file, LabelledFile):
            file.check_answers()

    def _tell_twins_apart(self) -> None:
        """Read the objects that only a checksum can tell from another file of the run."""
        alike = defaultdict(list)
        for file in self._files.values():
            alike[file.fingerprint].append(file)
        for files in alike.values():
            if len({str([part.stamp for part in file.parts]) for file in files}) > 1:
                for file in files:
                    self.checksums.of(file, is_needed=True)

    def _too_small(self, source: Packing, split: SplitName) -> UserError:
        corpus, shares = source.corpus, self._data.split
        what, remedy = corpus.file.prefix, "Add data or leave it out"
        if len(corpus.documents) < len(corpus.file):
            what, remedy = f'the {split} part of {what} (split "{shares}")', "Change split"
        if source.losses.too_long and isinstance(corpus.file, LabelledFile):
            problem = "none has an answer that fits. Raise seq_length"
        elif source.losses.unanswered:
            problem = f"none has an answer. {remedy}"
        elif corpus.tokens > source.seq_length:
            problem = "every one of them too long. Set allow_chopped or raise seq_length"
        else:
            problem = f"too few for one sample. {remedy}, or lower seq_length"
        return UserError(
            f"{what} has {corpus.tokens:,} tokens in {len(corpus.documents):,} documents: "
            f"at seq_length {source.seq_length}, {problem}"
        )


def split_documents(shares: list[float], documents: int) -> list[range]:
    """Consecutive runs of documents. The training part absorbs the rounding."""
    held_out = [round(share * documents) for share in shares[1:]]
    edges = accumulate([documents - sum(held_out), *held_out], initial=0)
    return [range(max(start, 0), max(stop, 0)) for start, stop in pairwise(edges)]


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Put a config key before the message of any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
