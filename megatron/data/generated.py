"""The samples of a `DataSource` that generates them, checked and stacked into rows."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from megatron.config.data import SPLITS, DataSource, Sample, SampleRequest, SplitName
from megatron.data.files.labels import IGNORED_LABEL
from megatron.data.plan import Stage, stage_of_sample
from megatron.data.samples import Rows
from megatron.errors import UserError
from megatron.tokenizer import Tokenizer

_FINGERPRINT_SAMPLES = 4


@dataclass(frozen=True)
class GeneratedSamples:
    """One split of a source, as an endless sequence."""

    source: DataSource
    split: SplitName
    seed: int
    seq_length: int
    vocab_size: int
    tokenizer: Tokenizer | None = None
    stages: Sequence[Stage] = ()
    """The run's stages, which can skip samples and change their length."""
    eod_mask_loss: bool = False
    document_masking: bool = False
    """Each end-of-document token ends a document."""

    def prepare(self, index: int) -> None:
        """There is no sample order to build."""

    def read(self, indices: np.ndarray) -> Rows:
        length = self.seq_length
        if self.stages:
            stage = stage_of_sample(self.stages, indices.min())
            indices, length = indices - stage.first_sample + stage.position, stage.seq_length
        rows = [self._row(number, length) for number in indices.tolist()]
        tokens, labels = map(np.stack, zip(*rows, strict=True))
        if not (self.eod_mask_loss or self.document_masking):
            return Rows(tokens, labels)
        assert self.tokenizer
        is_eod, columns = tokens == self.tokenizer.eod, np.arange(length)
        if self.eod_mask_loss:
            labels[is_eod] = IGNORED_LABEL
        starts = np.maximum.accumulate(np.roll(is_eod, 1, axis=1) * columns, axis=1)
        return Rows(tokens, labels, columns - starts if self.document_masking else None)

    def read_each(self, batches: Iterable[np.ndarray]) -> Iterator[Rows]:
        return map(self.read, batches)

    def fingerprint(self) -> str:
        """A hash of the first samples. They are read twice, to detect an impure source."""
        numbers = np.arange(_FINGERPRINT_SAMPLES)
        first, again = (np.stack(self.read(numbers)[:2]) for _ in range(2))
        if not np.array_equal(first, again):
            raise UserError(
                f"data_source {self.source.type} gave different samples for the same request. "
                "Keep no state between calls, and draw random numbers from request.rng only"
            )
        return xxhash.xxh3_128_hexdigest(first.tobytes())

    def _row(self, number: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self.seed, number, SPLITS.index(self.split)])
        request = SampleRequest(self.split, number, rng, length, self.vocab_size, self.tokenizer)
        try:
            return _tokens_and_labels(self.source.sample(request), request)
        except UserError as error:
            problem = str(error)
        except Exception as error:  # a plugin's own bug
            frames = traceback.extract_tb(error.__traceback__)
            frame = [each for each in frames if each.filename == frames[:2][-1].filename][-1]
            problem = f"{frame.filename}:{frame.lineno}: {type(error).__name__}: {error}"
        raise UserError(f"data_source {self.source.type}, {self.split} sample {number}: {problem}")


def _tokens_and_labels(sample: Sample, request: SampleRequest) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(sample, Sample):
        raise UserError(f"sample() must return a Sample, not {type(sample).__name__}")
    count = request.seq_length + 1
    ids = _vector("tokens", sample.tokens, count)
    if ids.dtype.kind not in "iu":
        raise UserError(f"tokens must be integers, not {ids.dtype}")
    if len(outside := ids[(ids < 0) | (ids >= request.vocab_size)]):
        raise UserError(
            f"the token id {outside[0]} is outside the vocabulary, 0 to {request.vocab_size - 1}"
        )
    ids = ids.astype(np.int64)
    if sample.loss_mask is None:
        return ids[:-1], ids[1:]
    mask = _vector("loss_mask", sample.loss_mask, count)
    if not ((mask == 0) | (mask == 1)).all():
        raise UserError("loss_mask must hold only true and false, or 1 and 0")
    return ids[:-1], np.where(mask[1:], ids[1:], IGNORED_LABEL)


def _vector(name: str, values: object, count: int) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:  # ragged lists
        array = np.asarray(values, object)
    if array.shape != (count,):
        found = f"{len(array)} values" if array.ndim == 1 else f"the shape {array.shape}"
        raise UserError(f"{name} has {found}, but needs seq_length + 1 = {count} values")
    return array
