"""Replacing the token files at an output's prefix, by the rule of `megatron.storage.outputs`.

The same work is that which gives the same bytes, so the files of any release or of GPT-NeoX count.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from megatron.data.files.token_file import Integers, TokenWriter, record_path, scratch_sizes
from megatron.storage.atomic import check_writable, replace_durably
from megatron.storage.outputs import OtherWorkError, file_checksum, refuse_own_input

_KEY = "--output-prefix"


class TokenOutput:
    """One prefix, and the folder of the `TokenWriter` that makes its new files."""

    def __init__(self, prefix: str, folder: Path, dtype: np.dtype, overwrite: bool) -> None:
        self.prefix, self.folder, self.dtype = prefix, folder, dtype
        self._pair = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
        self._overwrite = overwrite
        self._must_match = not overwrite and self._pair[0].exists()
        self._is_unchanged = False

    def check(self, inputs: Iterable[Path]) -> None:
        """Check that the files may be written, before the work starts."""
        record = record_path(self.prefix)
        refuse_own_input(_KEY, [*self._pair, record], inputs)
        for path in [*self._pair, record]:
            check_writable(path, _KEY)
        if record.exists() and not self._overwrite:
            with record.open("rb") as file:
                if b'"tokenizer"' not in file.read(4096):
                    raise OtherWorkError(_KEY, record)

    def append(self, writer: TokenWriter, tokens: np.ndarray, lengths: Integers) -> None:
        """Append tokens, and raise at the first that differ from the old file's."""
        if self._must_match and len(tokens):
            new = np.ascontiguousarray(tokens, self.dtype).tobytes()
            with self._pair[0].open("rb") as file:
                file.seek(writer.counts.tokens * self.dtype.itemsize)
                if file.read(len(new)) != new:
                    raise self._other_work()
        writer.append(tokens, lengths)

    def compare(self, writer: TokenWriter) -> None:
        """Compare a finished writer's files with the old ones, before any output is published."""
        drafts = scratch_sizes(self.folder, self.dtype, writer.counts)
        pairs = [pair for pair in zip(self._pair, drafts, strict=True) if pair[0].exists()]
        is_same = all(old.stat().st_size == new.stat().st_size for old, new in pairs) and all(
            file_checksum(old) == file_checksum(new) for old, new in pairs
        )
        if not (is_same or self._overwrite):
            raise self._other_work()
        self._is_unchanged = is_same and len(pairs) == len(self._pair)

    def withdraw(self) -> None:
        """Remove an old index, so that a kill cannot leave new tokens beside old labels."""
        if not self._is_unchanged:
            self._pair[1].unlink(missing_ok=True)

    def publish(self, writer: TokenWriter, record: str | None) -> None:
        """Publish the files. An unchanged pair is left alone, since a run may be reading it."""
        path, draft = record_path(self.prefix), self.folder / "record"
        if not self._is_unchanged:
            writer.publish(self.prefix, record)
        elif record and not (path.exists() and path.read_bytes() == record.encode()):
            draft.write_text(record, encoding="utf-8")
            replace_durably(draft, path)

    def _other_work(self) -> OtherWorkError:
        return OtherWorkError(_KEY, self.prefix, "holds other tokens than this command writes")
