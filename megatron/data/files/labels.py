"""GPT-NeoX's label files: a label for each token of a token file, negative where none is scored."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from megatron.data.cache import Arrays, cache_beside
from megatron.data.files.checksums import Checksums
from megatron.data.files.token_file import TokenFile, chunks, prefetch
from megatron.data.files.token_record import TokenRecord
from megatron.errors import UserError

IGNORED_LABEL = -100
LABEL_DTYPE = np.dtype("<i4")
NO_ANSWER = np.iinfo(np.int32).max
LABEL_ENDING = "_label_document"
COMPARED_DOCUMENTS, COMPARED_TOKENS = 32, 512


class LabelledFile(TokenFile):
    """A token file, and the label file that goes with it."""

    def __init__(self, prefix: str, label_prefix: str, checksums: Checksums) -> None:
        super().__init__(prefix)
        self.labels = labels = TokenFile(label_prefix)
        self._checksums, self._cache = checksums, cache_beside(prefix, checksums.cache_path)
        if len(labels) != len(self):
            problem = f"it has {len(labels):,} documents, not {len(self):,}"
        elif (unequal := labels.lengths != self.lengths).any():
            at = int(unequal.argmax())
            problem = f"document {at:,} has {labels.lengths[at]:,} for {self.lengths[at]:,} tokens"
        else:
            return
        raise UserError(
            f"{label_prefix} does not hold the labels of {prefix}: {problem}. "
            "List the label files in the order of the token files, or preprocess both again"
        )

    def has_new_stamp(self) -> bool:
        return super().has_new_stamp() or self.labels.has_new_stamp()

    @property
    def fingerprint(self) -> str:
        """A fingerprint that covers every label, since two masks may differ anywhere."""
        return f"{self.sampled_hash}+{self._checksums.of(self.labels):08x}"

    def check_answers(self) -> None:
        """Refuse labels that score nothing, or that mostly differ from the tokens."""
        answered = np.flatnonzero(self.answer_starts != NO_ANSWER)
        if not len(answered):
            raise UserError(f"{self.labels.prefix} scores no token. Preprocess the text again")
        runs = []
        for document in answered[:: -(-len(answered) // COMPARED_DOCUMENTS)].tolist():
            start = self.answer_starts.item(document) - 1
            runs += [
                file[document][start : start + COMPARED_TOKENS] for file in (self, self.labels)
            ]
        prefetch(runs)
        tokens, labels = np.concatenate(runs[::2]), np.concatenate(runs[1::2])
        # Within a run of one token, such as padding, wrong labels would match too.
        compared = (labels >= 0) & (tokens != np.roll(tokens, 1))
        tokens, labels = tokens[compared], labels[compared]
        if 2 * np.count_nonzero(labels == tokens) >= len(labels):
            return
        problem = "a mask of 0 and 1" if labels.max() <= 1 else "shifted labels, or another text's"
        raise UserError(
            f"{self.labels.prefix} seems to hold {problem}: most of its labels differ from the "
            f"tokens of {self.prefix}. A label is the token in the same place, or -100 where that "
            "is not scored; training does the shift. Write the label file again"
        )

    @cached_property
    def answer_starts(self) -> np.ndarray:
        """The index of each document's first scored token, not counting index 0, or `NO_ANSWER`."""
        return self._cache.get("answers", self.fingerprint, self._find_answers)["start"]

    def _find_answers(self) -> Arrays:
        found = np.full(len(self), NO_ANSWER, np.int32)
        ends, offset = self.lengths.cumsum(dtype=np.int64), 0
        starts = ends - self.lengths
        for labels in chunks(self.labels.tokens):
            stop = offset + len(labels)
            here = slice(ends.searchsorted(offset, side="right"), starts.searchsorted(stop))
            scored = np.append(offset + np.flatnonzero(labels >= 0), ends[-1])
            first = scored[scored.searchsorted(starts[here] + 1)]
            places = np.where(first < ends[here], first - starts[here], NO_ANSWER)
            found[here], offset = np.minimum(found[here], places), stop
        return {"start": found}


def open_tokens(prefix: str, label_prefix: str | None, checksums: Checksums) -> TokenFile:
    return LabelledFile(prefix, label_prefix, checksums) if label_prefix else TokenFile(prefix)


def labels_beside(prefix: str) -> str:
    """The label file that the chat tool, or else the mask tool, wrote with `P_KEY_document`."""
    with_key = prefix.removesuffix("_document")
    candidates = [with_key + LABEL_ENDING, with_key.rpartition("_")[0] + LABEL_ENDING]
    for candidate in candidates:
        if Path(f"{candidate}.idx").exists():
            return candidate
    raise UserError(
        f"instruction_tuning needs the labels of {prefix}, and there is no {candidates[0]}.idx. "
        "Make both with deepy preprocess-chat or preprocess-masked, "
        "or name the labels in train_label_data_paths and its valid and test siblings"
    )


def holds_labels(file: TokenFile, record: TokenRecord | None) -> bool:
    return record.holds_labels if record else file.prefix.endswith(LABEL_ENDING)


def scored_runs(labels: Sequence[int]) -> Iterator[list[int]]:
    return (list(run) for is_scored, run in groupby(labels, lambda id_: id_ >= 0) if is_scored)
