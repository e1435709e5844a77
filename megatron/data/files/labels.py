"""GPT-NeoX's label files: a label for each token of a token file, negative where none is scored."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np

from megatron.data.cache import Arrays, cache_beside
from megatron.data.files.checksums import Checksums
from megatron.data.files.content import Content, chunks, load_all
from megatron.data.files.joined import LABEL_ENDING, open_documents, prefixes_at
from megatron.data.files.token_file import Documents, TokenFile
from megatron.data.files.token_record import TokenRecord
from megatron.errors import UserError

IGNORED_LABEL = -100
LABEL_DTYPE = np.dtype("<i4")
NO_ANSWER = np.iinfo(np.int32).max
COMPARED_DOCUMENTS, COMPARED_TOKENS = 32, 512
SEARCHED_TOKENS = 1 << 14  # of a document in a store, for its first answer


class LabelledFile(Documents):
    """A token file, and the label file that goes with it."""

    def __init__(self, text: Documents, labels: Documents, checksums: Checksums) -> None:
        self.text, self.labels, self.lengths, self.mask = text, labels, text.lengths, text.mask
        self.prefix = prefix = text.prefix
        self._checksums, self._cache = checksums, cache_beside(prefix, checksums.cache_path)
        if len(labels) != len(self):
            problem = f"it has {len(labels):,} documents, not {len(self):,}"
        elif (unequal := labels.lengths != self.lengths).any():
            at = int(unequal.argmax())
            problem = f"document {at:,} has {labels.lengths[at]:,} for {self.lengths[at]:,} tokens"
        else:
            return
        raise UserError(
            f"{labels.prefix} does not hold the labels of {prefix}: {problem}. "
            "List the label files in the order of the token files, or preprocess both again"
        )

    def piece(self, document: int) -> Content:
        return self.text.piece(document)

    @property
    def parts(self) -> Sequence[TokenFile]:
        return self.text.parts

    @property
    def sampled_hash(self) -> str:
        return self.text.sampled_hash

    def has_new_stamp(self) -> bool:
        return self.text.has_new_stamp() or self.labels.has_new_stamp()

    @property
    def fingerprint(self) -> str:
        """A fingerprint that covers every label, since two masks may differ anywhere."""
        return f"{self.sampled_hash}+{self._checksums.of(self.labels, is_needed=True):08x}"

    def check_answers(self) -> None:
        """Refuse labels that score nothing, or that mostly differ from the tokens."""
        if not (answers := self._some_answers()):
            raise UserError(f"{self.labels.prefix} scores no token. Preprocess the text again")
        runs = load_all(
            [
                file.piece(document)[start - 1 : start - 1 + COMPARED_TOKENS]
                for document, start in answers
                for file in (self, self.labels)
            ]
        )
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

    def _some_answers(self) -> list[tuple[int, int]]:
        """Documents from all over the file, each with the index of its first scored token."""
        if self.labels.parts[0].is_remote:  # `answer_starts` would download every label
            documents = _spread(np.arange(len(self)))
            heads = load_all([self.labels.piece(each)[1:SEARCHED_TOKENS] for each in documents])
            scored = zip(documents, (np.flatnonzero(head >= 0) for head in heads), strict=True)
            if found := [(each, places.item(0) + 1) for each, places in scored if len(places)]:
                return found
        answered = np.flatnonzero(self.answer_starts != NO_ANSWER)
        return [(document, self.answer_starts.item(document)) for document in _spread(answered)]

    @cached_property
    def answer_starts(self) -> np.ndarray:
        """The index of each document's first scored token, not counting index 0, or `NO_ANSWER`."""
        return self._cache.get("answers", self.fingerprint, self._find_answers)["start"]

    def _find_answers(self) -> Arrays:
        found = np.full(len(self), NO_ANSWER, np.int32)
        ends, offset = self.lengths.cumsum(dtype=np.int64), 0
        starts = ends - self.lengths
        for labels in (chunk for part in self.labels.parts for chunk in chunks(part.tokens)):
            stop = offset + len(labels)
            here = slice(ends.searchsorted(offset, side="right"), starts.searchsorted(stop))
            scored = np.append(offset + np.flatnonzero(labels >= 0), ends[-1])
            first = scored[scored.searchsorted(starts[here] + 1)]
            places = np.where(first < ends[here], first - starts[here], NO_ANSWER)
            found[here], offset = np.minimum(found[here], places), stop
        return {"start": found}


def _spread(documents: np.ndarray) -> list[int]:
    return documents[:: max(-(-len(documents) // COMPARED_DOCUMENTS), 1)].tolist()


def open_tokens(
    name: str,
    label_name: str | None,
    checksums: Checksums,
    planned: Iterable[str] = (),
    by_sequence: bool = False,
) -> Documents:
    """Open a data path and its labels.

    A file of sentences is read by document, unless `by_sequence` is set or the run's `planned`
    fingerprints show that it has read the file by sentence, as earlier releases did.
    """
    text = open_documents(name, checksums.cache_path, by_sequence)
    hashes = {fingerprint.partition("+")[0] for fingerprint in planned} if _joins(text) else ()
    if hashes and text.sampled_hash not in hashes:
        sentences = open_documents(name, checksums.cache_path, by_sequence=True)
        text = sentences if sentences.sampled_hash in hashes else text
    if not label_name:
        return text
    labels = open_documents(label_name, checksums.cache_path, not _joins(text), as_labels=True)
    return LabelledFile(text, labels, checksums)


def _joins(file: Documents) -> bool:
    """Whether the file's documents are joined from sentences."""
    return any(part.index.sequences > len(part) for part in file.parts)


def labels_beside(prefix: str) -> str:
    """The label file that the chat tool, or else the mask tool, wrote with `P_KEY_document`."""
    with_key = prefix.removesuffix("_document")
    candidates = [with_key + LABEL_ENDING, with_key.rpartition("_")[0] + LABEL_ENDING]
    for candidate in candidates:
        if prefixes_at(candidate):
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
