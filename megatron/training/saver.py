"""Asynchronous saving. The next update waits for a copy to host memory; a thread writes it."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

import numpy as np
import torch

from megatron.checkpoint import Counters, NativeCheckpoint
from megatron.checkpoint.native.callback_state import States, json_values, owned_state_blocks
from megatron.checkpoint.native.format import Manifest, step_name
from megatron.checkpoint.native.run_store import Amendment, NotFiniteError, RunStore, SaveError
from megatron.checkpoint.native.snapshot import HostBlock, Snapshot
from megatron.checkpoint.state import owned_blocks
from megatron.config import PrecisionConfig, Settings, build_section
from megatron.engines import Batch, TorchEngine
from megatron.errors import UserError
from megatron.training.run import Run

# Layouts and kernels round differently.
_PROBE_TOLERANCE = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2}


class Saver:
    """Saves and rewinds a run, if `save` is set. All ranks call each method together."""

    def __init__(self, run: Run, engine: TorchEngine) -> None:
        self._run, self._engine, self._config = run, engine, run.config.checkpoint
        self._settings = run.config.resolved()
        self._saved_step = run.start.counters.step if run.is_saved else None
        self._messages = deque(f"warning: {error}" for error in run.faults.values())
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._jobs: deque[Future[None]] = deque()
        self._has_buffers = False
        self._failures_in_a_row = 0
        self._unsaved: tuple[list[HostBlock], Manifest] | None = None
        """The last save, if it failed."""
        self.store: RunStore | None = None
        if self._config.save:
            self._snapshot = Snapshot(engine.model.device)
            self.store = RunStore(
                self._config, run.lineage.run_id, run.tokenizer, self._messages.append
            )
            try:
                self.store.start_at(run.start.counters.step, run.is_saved, run.faults)
            except BaseException:
                self.close()
                raise

    @property
    def has_saved(self) -> bool:
        """Whether this job has written a checkpoint."""
        return bool(self.store and self.store.has_saved)

    def would_save(self, step: int) -> bool:
        return bool(self.store) and step != self._saved_step

    def save(self, counters: Counters, states: States | None = None) -> list[str]:
        """Start a save, once the previous one has ended, and return that one's messages."""
        if self.would_save(counters.step):
            config, engine = self._run.config, self._engine
            manifest = self._manifest(counters, states or {})
            blocks = chain(
                owned_blocks(engine, manifest.progress.optimizer_steps > 0),
                owned_state_blocks(states or {}, engine.mesh.world.rank),
            )
            self._collect(wait=True)
            engine.reader = copy = self._snapshot.start(blocks, self._thread)
            allowed = self._config.max_failed_saves
            self._submit(lambda: self._write(copy.result(), manifest, allowed))
            # 8-bit moments are decoded for the copy, in memory that the next pass may need.
            # A plugin's callback may change its tensors, or the weights, in any hook.
            if config.optim.has_quantized_state or config.callbacks.callbacks:
                copy.result()
            self._saved_step, self._has_buffers = counters.step, True
        return self.messages()

    def poll(
        self, wait: bool = False, trusted_step: int | None = None, healthy_steps: Sequence[int] = ()
    ) -> list[str]:
        """Return new messages. Rotation keeps what a rollback to any of those steps would need.

        With `wait`, the last save is complete when this returns. A failed one is retried once.
        """
        if self.store and (trusted_step, healthy_steps) != self.store.retention.protected:
            self.store.retention.protected = trusted_step, healthy_steps
            self._submit(self.store.delete_surplus)
        if wait:
            self._collect(wait=True)
            if self._unsaved:
                self._write(*self._unsaved, failures_allowed=0)
        elif self.store and not self._has_buffers and self._has_optimizer_state():
            # Allocated early, so that the first save stalls no longer than the others.
            self._snapshot.reserve(owned_blocks(self._engine, not self._config.no_save_optim))
            self._submit(self._snapshot.touch)
            self._has_buffers = True
        return self.messages()

    def messages(self) -> list[str]:
        """Return the thread's new messages, or raise an error that should stop the run."""
        self._collect(wait=False)
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def newest_step(self, since: int, matches: Callable[[NativeCheckpoint], bool]) -> int | None:
        """The run's newest checkpoint that `matches`, of step `since` or later."""
        self._finish_saves()
        return self.store.newest_step(since, matches) if self.store else None

    def rewind(self, step: int, amend: Amendment | None = None) -> int | None:
        """Make the newest intact checkpoint up to `step` the one to resume from. Return its step.

        `amend` changes its progress. Later checkpoints are set aside. None means there is none.
        """
        self._finish_saves()
        found = self.store.rewind(step, amend) if self.store else None
        if found is not None:
            self._unsaved = None
        return found

    def close(self) -> None:
        """Let a save in progress finish, even when training has failed."""
        self._thread.shutdown()
        if self.store:
            self.store.close()

    def _finish_saves(self) -> None:
        with suppress(NotFiniteError):  # which is what the run goes back from
            self._collect(wait=True)
        self._collect(wait=True)

    def _submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(self._thread.submit(job))

    def _collect(self, wait: bool) -> None:
        while self._jobs and (wait or self._jobs[0].done()):
            self._jobs.popleft().result()

    def _write(self, blocks: list[HostBlock], manifest: Manifest, failures_allowed: int) -> None:
        assert self.store is not None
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

    def _has_optimizer_state(self) -> bool:
        """False before the first step, in which most optimizers create their state."""
        optimizer = self._engine.optimizer
        return any(optimizer.state_of(shard.values) for shard in self._engine.model.shards)

    def _manifest(self, counters: Counters, states: States) -> Manifest:
        run, engine, config = self._run, self._engine, self._run.config
        steps = 0 if config.checkpoint.no_save_optim else engine.optimizer.state_steps
        changes = {
            "counters": counters,
            "optimizer_steps": steps,
            "loss_scale": engine.scaler.state(),
            "data_plan": run.data_plan,
            "callbacks": json_values(states),
        }
        lineage, asked = run.lineage, config.checkpoint.iteration
        if asked is not None:  # also where it named the run's own newest step
            lineage = lineage.model_copy(update={"branched_at": asked})
        return Manifest(
            lineage=lineage,
            progress=run.start.model_copy(update=changes),
            vocab_size=run.vocab_size,
            settings=self._settings,
            plugins=config.needed_plugins(),
            tokenizer=config.tokenizer,
            probe_loss=_probe_loss(engine, run),
        )


def _probe_loss(engine: TorchEngine, run: Run) -> float | None:
    """The loss on a fixed input, for `checkpoint_validation_with_forward_pass`."""
    config = run.config
    if not config.checkpoint.checkpoint_validation_with_forward_pass:
        return None
    ids = np.random.RandomState(0).randint(run.vocab_size, size=(1, 1, config.seq_length + 1))
    sample = torch.from_numpy(ids).to(engine.model.device)
    return engine.evaluate([Batch(sample[..., :-1], sample[..., 1:], [0])])


def check_probe_loss(engine: TorchEngine, run: Run) -> None:
    """Compare with the stored loss. Only a resumed run has the same model and input."""
    source = run.source
    if not isinstance(source, NativeCheckpoint) or run.start.data_plan is None:
        return
    stored = source.manifest.probe_loss
    if stored is None or (loss := _probe_loss(engine, run)) is None:
        return
    saved_in = build_section(PrecisionConfig, Settings().updated(source.settings, source.location))
    dtypes = (run.config.precision.compute, saved_in.compute)
    if not math.isclose(loss, stored, rel_tol=max(_PROBE_TOLERANCE[name] for name in dtypes)):
        raise UserError(
            f"checkpoint_validation_with_forward_pass: the model loaded from {source.location} "
            f"scores {loss} on the fixed input, and scored {stored} when it was saved. The code "
            "or the hardware now computes another function."
        )
