"""A data source that teaches addition: problems such as `47+85=132`, with loss on the answers.

    plugins: [examples/addition_source.py]
    data_source: {type: addition, digits: 3}
    tokenizer_type: CharLevelTokenizer
    document_masking: true    # optional: a problem does not attend to the ones before it

A sample depends only on the request, so there is no state to save. A resumed run, or one on
other hardware, gets the same batches. `deepy text CONFIG --step 1` prints them.
"""

import zlib

from pydantic import Field

from megatron.data import DataSource, Sample, SampleRequest, register


@register("addition")
class Addition(DataSource):
    splits = ("train", "valid")

    # The source's config keys. They are checked at start-up, and may not change on resume.
    digits: int = Field(2, ge=1, le=18)
    """The most digits in an operand."""
    valid_percent: int = Field(10, ge=5, le=95)
    """The share of all problems that only validation sees."""

    def sample(self, request: SampleRequest) -> Sample:
        tokenizer, length = request.tokenizer, request.seq_length + 1
        tokens: list[int] = []
        loss_mask: list[bool] = []
        while len(tokens) < length:
            a, b = self.draw_problem(request)
            question = tokenizer.tokenize_plain(f"{a}+{b}=")
            answer = [*tokenizer.tokenize_plain(str(a + b)), tokenizer.eod]
            tokens += question + answer
            loss_mask += [False] * len(question) + [True] * len(answer)
        return Sample(tokens[:length], loss_mask[:length])

    def draw_problem(self, request: SampleRequest) -> tuple[int, int]:
        """Two operands. Their hash picks their split, so training never sees a held-out sum."""
        while True:
            a, b = request.rng.integers(10**self.digits, size=2).tolist()
            bucket = zlib.crc32(f"{min(a, b)}+{max(a, b)}".encode()) % 100
            if (bucket < self.valid_percent) == (request.split == "valid"):
                return a, b
