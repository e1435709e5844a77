"""Asynchronous saving. The next update waits for a copy to host memory; a thread writes it."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch

from megatron.checkpoint.native.format import Manifest, step_name
from megatron.checkpoint.native.run_store import Amendment, NotFiniteError, RunStore, SaveError
from megatron.checkpoint.native.snapshot import HostBlock, Snapshot
from megatron.checkpoint.state import OwnedBlock
from megatron.config import CheckpointConfig
from megatron.tokenizer import Tokenizer


class CheckpointWriter:
    """Writes checkpoints on a thread. Every rank creates one, and calls it at the same steps."""

    def __init__(
        self, config: CheckpointConfig, run_id: str, tokenizer: Tokenizer, device: torch.device
    ) -> None:
        self._config = config
        self._messages: deque[str] = deque()
        self.store = RunStore(config, run_id, tokenizer, self._messages.append)
        self._snapshot = Snapshot(device)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._jobs: deque[Future[None]] = deque()
        self._failures_in_a_row = 0
        self._unsaved: tuple[list[HostBlock], Manifest] | None = None
        """The last save, if it failed."""

    def reserve(self, blocks: Iterable[OwnedBlock]) -> None:
        """Allocate host buffers early, so that the first save stalls no longer than the others."""
        self._snapshot.reserve(blocks)
        self._submit(self._snapshot.touch)

    def save(self, blocks: Iterable[OwnedBlock], manifest: Manifest) -> Future[list[HostBlock]]:
        """Start a save, once the previous one has ended, and return the pending host copy.

        `blocks` must not change until that copy is done.
        """
        self._collect(wait=True)
        copy = self._snapshot.start(blocks, self._thread)
        self._submit(lambda: self._write(copy.result(), manifest, self._config.max_failed_saves))
        return copy

    def trust(self, step: int | None, healthy_steps: Sequence[int]) -> None:
        """Tell rotation that the weights up to `step` are known to be good. None means all."""
        retention = self.store.retention
        if (step, healthy_steps) != retention.protected:
            retention.protected = step, healthy_steps
            self._submit(self.store.delete_surplus)

    def poll(self) -> list[str]:
        """Return the thread's new messages, or raise an error that should stop the run."""
        self._collect(wait=False)
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def finish(self) -> None:
        """Wait for the last save, and retry it once if it failed."""
        self._collect(wait=True)
        if self._unsaved:
            self._write(*self._unsaved, failures_allowed=0)

    def rewind(self, step: int, amend: Amendment | None) -> int | None:
        with suppress(NotFiniteError):  # which is what the run goes back from
            self._collect(wait=True)
        self._collect(wait=True)
        found = self.store.rewind(step, amend)
        if found is not None:
            self._unsaved = None
        return found

    def close(self) -> None:
        """Let a save in progress finish, even when training has failed."""
        self._thread.shutdown()
        self.store.close()

    def _submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(self._thread.submit(job))

    def _collect(self, wait: bool) -> None:
        while self._jobs and (wait or self._jobs[0].done()):
            self._jobs.popleft().result()

    def _write(self, blocks: list[HostBlock], manifest: Manifest, failures_allowed: int) -> None:
        self._unsaved = None
        try:
            self.store.save(blocks, manifest)
            self._failures_in_a_row = 0
        except SaveError as error:
            self._unsaved = blocks, manifest
            self._failures_in_a_row += 1
            report = (
                f"saving {step_name(manifest.step)} to {self._config.save} failed ({error}). "
                "Earlier checkpoints are intact"
            )
            if (left := failures_allowed - self._failures_in_a_row) < 0:
                raise SaveError(f"{report}: fix the cause and run the command again.") from None
            self._messages.append(
                f"warning: {report}. Training continues, and stops if the next "
                f"{f'{left + 1} saves fail' if left else 'save fails'} too (max_failed_saves)"
            )
