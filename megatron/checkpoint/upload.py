"""`s3_path`: a second copy of each checkpoint, in object storage."""

from collections.abc import Iterable
from pathlib import Path

import fsspec

from megatron.errors import UserError


class Remote:
    """Credentials come from the environment, as for AWS's own tools."""

    def __init__(self, url: str) -> None:
        try:
            self._store, self._prefix = fsspec.url_to_fs(url.rstrip("/"))
        except (ImportError, ValueError) as error:
            raise UserError(f's3_path: {error}. For S3, run: pip install ".[s3]"') from None

    def upload(self, root: Path, files: Iterable[Path]) -> None:
        for path in files:
            target = f"{self._prefix}/{path.relative_to(root).as_posix()}"
            if "s3" not in self._store.protocol:  # there it would try to create the bucket
                self._store.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._store.put_file(str(path), target)
