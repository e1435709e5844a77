"""Labels as files spell them: names, numbers, true and false, and lists of those."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from megatron.errors import UserError
from megatron.tasks import Record

_T = TypeVar("_T")
_NUMERAL = re.compile(r"-?[0-9]{1,18}")
_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")
# How a score or a list looks once a spreadsheet or a CSV file has made text of it.
_VALUE_AS_TEXT = re.compile(
    r"\s*([-+]?[0-9]*[.,][0-9]+%?|[-+]?[0-9.]+[eE][-+]?[0-9]+|\[.*,.*\])\s*"
)
_LARGEST = float(np.finfo(np.float32).max)


class Labels:
    """The labels of a set's records. A missing label is refused."""

    def __init__(self, records: Sequence[Record], key: str) -> None:
        self._records, self._key = records, key
        self.values = [record.values[key] for record in records]
        for record, value in zip(records, self.values, strict=True):
            is_blank = isinstance(value, str) and not value.strip()
            if value is None or is_blank or value != value:  # pandas writes NaN for a gap
                raise UserError(
                    f'{record.place}: "{key}" is empty. Give it a label, or remove the example'
                )

    def map(self, read: Callable[[Any], _T]) -> list[_T]:
        """Apply `read` to each label. Its `ValueError` is reported with the file and the line."""
        results = []
        for record, value in zip(self._records, self.values, strict=True):
            try:
                results.append(read(value))
            except ValueError as error:
                shown = json.dumps(value, default=str, ensure_ascii=False)
                raise UserError(f'{record.place}: "{self._key}" is {shown:.60}, {error}') from None
        return results

    def refuse_typos(self) -> None:
        """Refuse accidental classes, such as "Good " beside "good", or "n/a" among numbers."""
        spellings: dict[str, str] = {}
        remedy = "Correct one of them, or list every label in label_names"
        numbers = [item for item in self.items if not isinstance(item, str)]

        def check(label: Any) -> None:
            for name in (item for item in as_list(label) if isinstance(item, str)):
                if numbers and not _NUMERAL.fullmatch(name):
                    raise ValueError(f"while another label is {name_of(numbers[0])}. {remedy}")
                plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
                if (earlier := spellings.setdefault(plain, name)) != name:
                    raise ValueError(f"and another is spelled {earlier!a:.60}. {remedy}")

        self.map(check)

    def refuse_unclear_kind(self) -> None:
        """Refuse labels that would give a class for each value, though that may not be meant."""
        has_numbers = any(type(item) in (int, float) for item in self.items)

        def check(label: Any) -> None:
            for item in as_list(label):
                if isinstance(item, str) and _VALUE_AS_TEXT.fullmatch(item):
                    raise ValueError(
                        "which is a number or a list saved as text. Save it without the quotes, or "
                        "set problem_type: regression for scores, or single_label_classification "
                        "for names"
                    )
                if isinstance(label, bool) and has_numbers:
                    raise ValueError("while other labels are numbers. Write them all in one way")

        self.map(check)

    @cached_property
    def items(self) -> list[Any]:
        """The single labels, and the members of the lists."""
        return [item for value in self.values for item in as_list(value)]

    @property
    def first_length(self) -> int:
        return len(as_list(self.values[0]))

    def are_flags(self, count: int) -> bool:
        """Whether the labels are multi-hot vectors of length `count`, not lists of indices."""
        rows = [row for row in map(as_list, self.values) if len(row) == count > 0]
        fitting = [row for row in rows if all(item in (0, 1) for item in row)]
        # A list of indices never repeats one.
        return len(fitting) == len(self.values) or any(len(set(row)) < count for row in fitting)


class Vocabulary:
    """Finds a label among the names. A number is an index into them, unless they are numerals."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._by_name = {name: index for index, name in enumerate(names)}
        self._by_number = self._by_name
        if not any(map(_NUMERAL.fullmatch, names)):
            self._by_number = {str(index): index for index in range(len(names))} | self._by_name

    def index(self, label: Any) -> int:
        known = self._by_name if isinstance(label, str) else self._by_number
        if (name := name_of(label)) not in known:
            raise ValueError(
                f"and {name:.60} is not among the labels ({', '.join(self._names):.200}). "
                "Correct it, or list every label in label_names"
            )
        return known[name]


def as_list(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]


def name_of(label: Any) -> str:
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if isinstance(label, int):
        return json.dumps(label)
    if not isinstance(label, str) or not label:
        raise ValueError("where a name or a whole number belongs. Correct it, or set problem_type")
    return label


def number_of(label: Any) -> float:
    if isinstance(label, str) and _NUMBER.fullmatch(label):
        label = float(label)
    if not isinstance(label, (int, float)) or not abs(label) <= _LARGEST:
        raise ValueError("where a finite number belongs. Correct it, or set problem_type")
    return label


def flag_of(label: Any) -> bool:
    if label not in (0, 1):
        raise ValueError("where only 0 and 1 belong. Correct it, or set problem_type")
    return bool(label)


def sorted_names(names: Iterable[str]) -> list[str]:
    """Sort the distinct names; numerals by value, so that labels 0 to n are their own indices."""
    distinct = sorted(set(names))
    return sorted(distinct, key=int) if all(map(_NUMERAL.fullmatch, distinct)) else distinct
