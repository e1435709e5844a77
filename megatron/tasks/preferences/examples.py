"""A set of preference examples: their tokens, the tokens that are scored, and what was left out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from megatron.config import Config
from megatron.config.model.specs import MixerSpec
from megatron.errors import UserError
from megatron.preprocessing.labelling import Remark, add_remarks
from megatron.preprocessing.remote import Source
from megatron.tasks import ExampleTask, Record
from megatron.tasks.examples import Examples, Texts
from megatron.tasks.preferences import AnswerTask
from megatron.tasks.preferences.records import Answered, AnswerEncoder, blaming_record, is_desirable
from megatron.tasks.reading import read_whole_records

TOO_LONG = "as longer than seq_length"
SAME = "with the same two answers"
EMPTY = "with an empty answer"
CUT_AWAY = "with no answer, or no difference, within seq_length"


class Preference(NamedTuple):
    """One example, as its file has it."""

    place: str
    answers: list[Answered]
    is_desirable: bool = True
    reference: list[np.ndarray] | None = None
    """For each answer, the reference's log-probability of each token but the first."""


def read_preferences(
    path: Source, task: ExampleTask, encoder: AnswerEncoder
) -> Iterator[Preference]:
    """Read a file of records, and refuse the first that is malformed."""
    keys, label_key = task.text_keys, task.config.label_key
    for records in read_whole_records([path], (*keys, label_key, *encoder.fields)):
        for record in records:
            with blaming_record(record):
                answers = encoder.encode(record.values, keys)
                label = len(keys) > 1 or is_desirable(record.values, label_key)
            yield Preference(record.place, answers, label)


class Preferences(Examples):
    """Examples of two sequences each: both answers, or for KTO the answer and a mismatched one.

    `limit` is the most tokens that a sequence may have.
    """

    def __init__(
        self,
        files: Iterable[tuple[Source, Iterable[Preference]]],
        task: ExampleTask,
        config: Config,
        limit: int,
    ) -> None:
        self._limit, self._long = limit, config.task.long_examples
        if self._long == "cut" and not config.data.allow_chopped:
            self._long = "skip"
        self._is_reward = not isinstance(task, AnswerTask)
        self.cut = 0
        self.skipped: dict[str, Remark] = {}
        """The examples that were left out, by cause."""
        kept: list[Preference] = []
        counts = []
        for path, examples in files:
            own = [fitted for each in examples if (fitted := self._fitted(each))]
            if not own:
                raise UserError(f"{path} holds no usable example{self.describe_skipped()}")
            has_mismatched = isinstance(task, AnswerTask) and task.has_mismatched
            kept += _with_mismatched(own, limit) if has_mismatched else own
            counts.append((path, len(own)))
        answers = [answer for each in kept for answer in each.answers]
        lengths = np.array([len(answer.tokens) for answer in answers]).reshape(len(kept), -1)
        tokens = np.concatenate(
            [each.tokens for each in answers], dtype=np.uint32, casting="unsafe"
        )
        records = [Record(each.place, {"is_desirable": each.is_desirable}) for each in kept]
        super().__init__(Texts(tokens, lengths, records, counts, self.cut), task)
        self._is_scored = np.concatenate([answer.is_scored for answer in answers])
        self.answer_lengths = np.reshape([a.is_scored.sum() for a in answers], lengths.shape)
        """[examples, 2]: the number of scored tokens."""
        self.reference: np.ndarray | None = None
        """[examples, 2]: the reference's log-probabilities, once they are known."""
        if isinstance(task, AnswerTask) and not task.has_reference:
            self.reference = np.zeros(lengths.shape)
        elif kept[0].reference:
            self.reference = np.array(list(map(_summed_reference, kept)))
        self._given_reference = self.reference
        self.shares_prompts = _can_share_prompts(config)
        """Whether the model may compute only once what an example's sequences both start with."""

    def scored(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return, for each of `sequences(indices)`, which tokens are scored."""
        return self._of_sequences(self._is_scored, indices)

    def describe_skipped(self) -> str:
        counts = self.skipped.items()
        return "".join(f"; {n:,} left out {cause} (first: {at})" for cause, (n, at) in counts)

    def _identifying(self, examples: slice, tokens: slice) -> list[np.ndarray]:
        given = [] if self._given_reference is None else [self._given_reference[examples]]
        return [*super()._identifying(examples, tokens), self._is_scored[tokens], *given]

    def _fitted(self, example: Preference) -> Preference | None:
        """The example as it is trained on, or None if it is left out."""
        answers = [self._trimmed(answer) for answer in example.answers]
        cause = _why_unusable(answers)
        if not cause and (longest := max(len(each.tokens) for each in answers)) > self._limit:
            if self._long == "refuse":
                raise UserError(
                    f"{example.place}: it has {longest:,} tokens, more than seq_length. Shorten "
                    "it, raise seq_length, or set long_examples to skip or cut"
                )
            answers = [self._trimmed(each.first(self._limit)) for each in answers]
            cause = TOO_LONG if self._long == "skip" else _why_unusable(answers) and CUT_AWAY
            self.cut += not cause
        if cause:
            self.skipped = add_remarks(self.skipped, {cause: Remark(1, example.place)})
            return None
        return example._replace(answers=answers)

    def _trimmed(self, answer: Answered) -> Answered:
        """Drop what follows the last scored token, which only a reward model reads."""
        if self._is_reward:
            return answer
        answer.is_scored[:1] = False  # nothing predicts it
        scored = np.flatnonzero(answer.is_scored)
        return answer.first(scored[-1] + 1 if len(scored) else 0)


def _why_unusable(answers: Sequence[Answered]) -> str | None:
    if not all(answer.is_scored.any() for answer in answers):
        return EMPTY
    is_same = len(answers) > 1 and np.array_equal(answers[0].tokens, answers[1].tokens)
    return SAME if is_same else None


def _with_mismatched(examples: list[Preference], limit: int) -> Iterator[Preference]:
    """Add to each prompt the answer of the nearest earlier example with another prompt."""
    answers = [example.answers[0] for example in examples]
    starts = [int(answer.is_scored.argmax()) for answer in answers]
    prompts = [answer.first(start) for answer, start in zip(answers, starts, strict=True)]
    is_new = [
        not np.array_equal(prompt.tokens, prompts[index - 1].tokens)
        for index, prompt in enumerate(prompts)
    ]
    is_new = is_new if any(is_new) else [True] * len(is_new)
    # The last example comes before the first, so a run of equal prompts may begin at the end.
    other = max(index for index, new in enumerate(is_new) if new) - 1
    for index, example in enumerate(examples):
        if is_new[index]:
            other = index - 1
        parts = zip(prompts[index], answers[other], strict=True)
        joined = Answered(
            *(np.concatenate([own, theirs[starts[other] :]]) for own, theirs in parts)
        )
        yield example._replace(answers=[answers[index], joined.first(limit)])


def _summed_reference(example: Preference) -> list[float]:
    pairs = zip(example.answers, example.reference or (), strict=True)
    return [values[np.flatnonzero(a.is_scored) - 1].sum(dtype=np.float64) for a, values in pairs]


def _can_share_prompts(config: Config) -> bool:
    """Only attention may mix tokens, and nothing may depend on how often it sees one."""
    model = config.model
    if any(length < config.seq_length for length in model.short_contexts):
        return False  # `longrope` turns a prompt by the length of its whole text
    counts_tokens = (
        model.moe_balancing_bias and model.moe_balancing_rate and not config.lora.lora_rank
    )
    if model.moe_num_experts > 1 and (model.moe_router_type != "topk" or counts_tokens):
        return False
    return all(
        spec.is_built_in() and (not isinstance(spec, MixerSpec) or spec.has_attention)
        for index in range(model.num_layers)
        for spec in (model.block_spec(index), *model.block_spec(index).branches)
    )
