"""A padding token for an exported classifier.

`transformers` pools at the last token that is not padding. So no text may end in that token.
"""

import torch.nn.functional as F
from torch import Tensor

from megatron.checkpoint.base import Tensors
from megatron.model.head import EMBEDDING_NAME
from megatron.mpu import Box
from megatron.tokenizer import HuggingFaceTokenizer
from megatron.tokenizer.huggingface import PADDING, token_named


def padding_id(tokenizer: HuggingFaceTokenizer, rows: int) -> int | None:
    """Return a pad id that ends no text, adding a token if needed and if `rows` has room."""
    backend = tokenizer.backend
    ends_texts = {*tokenizer.end_ids, *tokenizer.tokenize("")}
    for token in (token_named(tokenizer.settings, "pad_token"), PADDING):
        found = backend.token_to_id(token) if token else None
        if found is not None and found not in ends_texts:
            return found
    if tokenizer.vocab_size >= rows:
        return tokenizer.eod
    backend.add_special_tokens([PADDING])
    return backend.token_to_id(PADDING)


class WithVocabulary:
    """Stored tensors whose embedding is padded with zeros to `rows` rows."""

    def __init__(self, stored: Tensors, rows: int) -> None:
        self._stored = stored
        self._stored_rows, width = stored.shapes[EMBEDDING_NAME]
        self.shapes = {**stored.shapes, EMBEDDING_NAME: (rows, width)}

    def read(self, name: str, box: Box) -> Tensor:
        if name != EMBEDDING_NAME or (added := box[0].stop - self._stored_rows) <= 0:
            return self._stored.read(name, box)
        stored = self._stored.read(name, (slice(box[0].start, self._stored_rows), box[1]))
        return F.pad(stored, (0, 0, 0, added))
