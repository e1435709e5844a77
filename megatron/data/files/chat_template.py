"""The chat template that made a run's token files, which its checkpoints and exports carry."""

from collections.abc import Iterable
from contextlib import suppress

from megatron.data.files.token_file import record_path
from megatron.data.files.token_record import TokenRecord
from megatron.tokenizer import HuggingFaceTokenizer, Tokenizer


def take_template_of_data(tokenizer: Tokenizer, prefixes: Iterable[str]) -> None:
    """Of several templates, the tokenizer keeps its own, or else takes the first."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return
    found = []
    for prefix in dict.fromkeys(prefixes):
        with suppress(OSError, ValueError):  # no record, or a finished phase's file that is gone
            record = TokenRecord.model_validate_json(record_path(prefix).read_bytes())
            if record.chat_settings and record.chat_settings not in found:
                found.append(record.chat_settings)
    if found and tokenizer.chat_settings not in found:
        tokenizer.take_chat_template(found[0])
