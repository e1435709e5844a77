"""The rule for excluding a host that still answers, but whose ranks fail."""

import re
from collections import Counter

from megatron.errors import USER_ERROR_STATUS
from megatron.launch.ipc.messages import OUT_OF_MEMORY, Failure

_FAILURES_ALLOWED = 2
# CUDA's and NVML's own words for errors that no program can cause.
_HARDWARE_ERROR = re.compile(
    r"uncorrectable (ECC|NVLink) error|cudaError(ECC|Nvlink)Uncorrectable|fallen off the bus"
    r"|GPU is lost|GPU requires (a )?reset",
    re.IGNORECASE,
)


def hardware_error(text: str) -> str | None:
    match = _HARDWARE_ERROR.search(text)
    return match[0] if match else None


class HostFailures:
    """Counts each host's failures over the whole job."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()

    def note(self, host: str, failure: Failure) -> str | None:
        """Count a failure, and return the reason to exclude the host, if there is one."""
        is_the_jobs = failure.status == USER_ERROR_STATUS or failure.fingerprint == OUT_OF_MEMORY
        if is_the_jobs or failure.is_final:
            return None
        if words := hardware_error(failure.text):
            return f"its GPU reports a hardware error ({words})"
        self._failures[host] += 1
        if self._failures[host] >= _FAILURES_ALLOWED:
            return f"its ranks have failed {self._failures[host]} times"
        return None
