"""The sequences that a reward model scores for a record of `deepy predict`."""

from collections.abc import Iterator, Sequence

from megatron.config import Config
from megatron.errors import UserError
from megatron.preprocessing.records import as_text
from megatron.preprocessing.remote import Source
from megatron.tasks import Record
from megatron.tasks.preferences import PAIR_KEYS
from megatron.tasks.preferences.records import AnswerEncoder, blaming_record
from megatron.tasks.reading import read_whole_records
from megatron.tokenizer import Tokenizer


class RewardEncoder:
    """Tokenizes a pair, a completion, a conversation or a text, as training does."""

    def __init__(self, tokenizer: Tokenizer, config: Config) -> None:
        self._encoder = AnswerEncoder(tokenizer, config.task)
        self._limit, self._refuses = config.seq_length, config.task.long_examples == "refuse"
        self._text_key, self._prompt_key = config.task.text_key, config.task.prompt_key
        self._single_keys = ("completion", "messages", self._text_key)
        self.cut = 0
        """The number of sequences that were longer than `seq_length`."""

    def records(self, paths: Sequence[Source]) -> Iterator[list[Record]]:
        return read_whole_records(paths, (*PAIR_KEYS, *self._single_keys, *self._encoder.fields))

    def sequences(self, records: Sequence[Record]) -> list[list[list[int]]]:
        """Return each record's sequences: two for a pair, and else one."""
        return [self._encode(record) for record in records]

    def _encode(self, record: Record) -> list[list[int]]:
        values = record.values
        given = [key for key in (*PAIR_KEYS, *self._single_keys) if values.get(key) is not None]
        with blaming_record(record):
            if not given:
                *first, last = (f'"{key}"' for key in (PAIR_KEYS[0], *self._single_keys))
                raise ValueError(f"there is no {', '.join(first)} or {last} to score")
            keys = PAIR_KEYS if given[0] in PAIR_KEYS else given[:1]
            is_whole = keys == [self._text_key] and not values.get(self._prompt_key)
            if is_whole and isinstance(text := values[self._text_key], str):
                answers = self._encoder.encode_texts("", [as_text(text, self._text_key)])
            else:
                answers = self._encoder.encode(values, keys)
            if not all(len(answer.tokens) for answer in answers):
                raise ValueError("a conversation has no answer to score")
        for answer in answers:
            if len(answer.tokens) > self._limit:
                if self._refuses:
                    raise UserError(
                        f"{record.place}: it has {len(answer.tokens):,} tokens, more than "
                        "seq_length. Shorten it, raise seq_length, or set long_examples: cut"
                    )
                self.cut += 1
        return [answer.tokens[: self._limit].tolist() for answer in answers]
