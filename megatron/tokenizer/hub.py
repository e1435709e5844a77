"""Downloads from the Hugging Face Hub, for any number of ranks at once.

Ranks load models before they have a process group, so they coordinate through the cache: the first
to take a repository's file lock asks the Hub, and the others read the listing that it leaves.
"""

import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from megatron.errors import UserError
from megatron.runtime import heartbeat
from megatron.storage.atomic import replacing

LISTING_SECONDS = 60
"""The time for which other processes reuse one process's resolution of a branch."""
MAX_WAIT_SECONDS = 1800
"""The longest total wait for the rate limit. The Hub's window is five minutes."""
_SERVER_ERROR_RETRIES = 4
_RATE_LIMIT_RESET = re.compile(r"\br=0\s*;\s*t=(\d+)")

_Result = TypeVar("_Result")
_commits: dict[str, str] = {}


class HubRepository:
    """The cached snapshot of `owner/name[@revision]`. Files are downloaded when asked for."""

    def __init__(self, location: str) -> None:
        from huggingface_hub import constants  # slow to import, and seldom needed
        from huggingface_hub.utils import validate_repo_id

        self.location = location
        self.name, _, revision = location.partition("@")
        self.revision = revision or None
        with self._explaining_errors():
            validate_repo_id(self.name)
            cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
            folder = "--".join(["models", *self.name.split("/")])
            self._cache, self._locks = cache / folder, cache / ".locks" / folder
            is_offline = constants.HF_HUB_OFFLINE or not self._can_lock()
            listing = self._cached_listing() if is_offline else self._shared_listing()
            if listing is None:
                raise OSError(f"it is not in {cache}, which is read-only or HF_HUB_OFFLINE is set")
        self._files: list[str] = listing["files"]
        # A snapshot is named after its commit, so a branch that moves cannot mix two models.
        self.path: Path = self._cache / "snapshots" / listing["commit"]
        _commits[location] = listing["commit"]

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download the matching files that the repository has and the cache lacks."""
        from huggingface_hub import hf_hub_download
        from tqdm.contrib.concurrent import thread_map

        def missing() -> list[str]:
            wanted = (name for name in self._files if any(fnmatchcase(name, p) for p in patterns))
            return [name for name in wanted if not (self.path / name).is_file()]

        def download(name: str) -> None:
            _with_retries(partial(hf_hub_download, self.name, name, revision=self.path.name))

        if missing():
            with self._explaining_errors(), self._lock():
                thread_map(download, missing(), max_workers=8, disable=True)

    def _shared_listing(self) -> dict[str, Any]:
        path = self._locks / f"deepy-{quote(self.revision or 'main', safe='')}.json"
        arrived = time.time()
        with self._lock():
            with suppress(OSError, ValueError):
                listing = json.loads(path.read_bytes())
                if arrived - LISTING_SECONDS < listing["time"] < time.time() + LISTING_SECONDS:
                    return listing
            listing = self._ask_hub() | {"time": time.time()}
            _write(path, json.dumps(listing))
            return listing

    def _ask_hub(self) -> dict[str, Any]:
        from huggingface_hub import HfApi

        try:
            info = _with_retries(
                partial(HfApi().model_info, self.name, revision=self.revision, timeout=30)
            )
        except Exception:  # no network, or no token for a model that is here already
            if cached := self._cached_listing():
                return cached
            raise
        if not re.fullmatch("[0-9a-f]{40}", commit := str(info.sha)):
            raise ValueError(f"the server names the commit {commit!r:.80}")
        if commit != self.revision:  # so that the name resolves offline, in `transformers` too
            _write(self._reference, commit)
        return {"commit": commit, "files": [file.rfilename for file in info.siblings or ()]}

    def _cached_listing(self) -> dict[str, Any] | None:
        """The snapshot as it is, since `from_pretrained` fetches fewer files than we do."""
        reference = self._reference
        commit = reference.read_text().strip() if reference.is_file() else self.revision
        is_cached = commit and (self._cache / "snapshots" / commit).is_dir()
        return {"commit": commit, "files": []} if is_cached else None

    @property
    def _reference(self) -> Path:
        return self._cache / "refs" / (self.revision or "main")

    @contextmanager
    def _lock(self) -> Iterator[None]:
        from huggingface_hub.utils import WeakFileLock

        # Its holder may wait out the rate limit, which the watchdog must not take for a hang.
        with heartbeat.phase("storage"), WeakFileLock(self._locks / "deepy.lock"):
            yield

    def _can_lock(self) -> bool:
        try:
            self._locks.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._locks).close()
        except OSError:
            return False
        return True

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each release of the library has another HTTP client's errors
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{self.location} is not a folder here, and cannot be fetched from the Hugging "
                f"Face hub ({reason}). Check the name, the revision and the network; a private "
                "or gated model needs HF_TOKEN."
            ) from None


def commit_of(location: str | None) -> str | None:
    """The commit that this process last read for `owner/name[@revision]`, if it read any."""
    return _commits.get(location or "")


def repository_of(folder: Path) -> str | None:
    """The name on the Hub of a snapshot in the cache."""
    found = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(folder))
    return found[1].replace("--", "/") if found else None


def _with_retries(request: Callable[[], _Result]) -> _Result:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    attempt = 0
    while True:
        try:
            return request()
        except Exception as error:
            seconds = _seconds_to_wait(error, attempt)
            if seconds is None or time.monotonic() + seconds > deadline:
                raise
        print(f"the Hugging Face hub is busy: asking again in {seconds} s", file=sys.stderr)
        time.sleep(seconds)
        attempt += 1


def _seconds_to_wait(error: Exception, attempt: int) -> int | None:
    """The time to wait before a retry, or None if a retry cannot help."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if response is None:
        return None
    backoff = min(2**attempt, 60)
    if response.status_code != 429:
        return backoff if response.status_code >= 500 and attempt < _SERVER_ERROR_RETRIES else None
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        return int(after) + 1
    reset = _RATE_LIMIT_RESET.search(response.headers.get("RateLimit", ""))
    return int(reset[1]) + 1 if reset else backoff


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_text(text)
