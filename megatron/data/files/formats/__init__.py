"""The formats of token files. To add one, subclass `TokenFormat` and list it here."""

from megatron.data.files.formats.base import Index, TokenFormat
from megatron.data.files.formats.datatrove import Datatrove
from megatron.data.files.formats.indexed import IndexedDataset

__all__ = ["FORMATS", "Index", "TokenFormat", "format_of"]

FORMATS: tuple[TokenFormat, ...] = (Datatrove(), IndexedDataset())


def format_of(prefix: str) -> TokenFormat:
    return next(each for each in FORMATS if prefix.endswith(each.prefix_ending))
