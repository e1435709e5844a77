"""When a run saves, and what its manifest says."""

from collections.abc import Iterator, Sequence

from megatron.checkpoint import Amendment, CheckpointWriter, Counters, Manifest
from megatron.checkpoint.native.lock import FolderLock
from megatron.checkpoint.state import OwnedBlock, owned_blocks
from megatron.engines import TorchEngine
from megatron.training.probe import probe_loss
from megatron.training.run import Run


class Saver:
    """Every rank calls it alike. Without `save` it does nothing."""

    def __init__(self, run: Run, engine: TorchEngine) -> None:
        self._run = run
        self._engine = engine
        self._settings = run.config.resolved()
        self._saved_step = run.start.counters.step if run.is_saved else None
        self._warnings = [f"warning: {fault}" for fault in run.faults.values()]
        self._has_memory = False
        self._writer = None
        if (saving := run.config.checkpoint).save:
            device = engine.model.device
            self._writer = CheckpointWriter(saving, run.lineage.run_id, run.tokenizer, device)
            try:
                self._writer.store.start_at(run.start.counters.step, run.is_saved, run.faults)
            except BaseException:
                self.close()
                raise

    @property
    def lock(self) -> FolderLock | None:
        return self._writer.store.lock if self._writer else None

    @property
    def has_saved(self) -> bool:
        """This job has written a checkpoint."""
        return bool(self._writer and self._writer.store.has_saved)

    def save(self, counters: Counters) -> list[str]:
        """Start a save, once the one before has ended. Returns that one's news."""
        if self._writer and counters.step != self._saved_step:
            manifest = self._manifest(counters)
            blocks = self._blocks(manifest.progress.optimizer_steps > 0)
            self._engine.reader = self._writer.save(blocks, manifest)
            if self._run.config.optim.optimizer_name == "adam8bit":
                # Its moments are decoded for the copy, in memory that the next pass may need.
                self._engine.reader.result()
            self._saved_step, self._has_memory = counters.step, True
        return self.news()

    def poll(
        self, wait: bool = False, trusted_step: int | None = None, healthy_steps: Sequence[int] = ()
    ) -> list[str]:
        """News of the saves. Rotation spares what a return to any of those steps would need.

        With `wait`, the last save stands when this returns.
        """
        if self._writer:
            self._writer.trust(trusted_step, healthy_steps)
            if wait:
                self._writer.finish()
            elif not self._has_memory and self._has_optimizer_state():
                self._writer.reserve(self._blocks(not self._run.config.checkpoint.no_save_optim))
                self._has_memory = True
        return self.news()

    def news(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings + (self._writer.poll() if self._writer else [])

    def rewind(self, step: int, amend: Amendment | None = None) -> int | None:
        """Make the newest whole checkpoint up to `step` the one to resume from, with its progress
        amended. Later ones are kept aside. Returns its step, or None if there is none."""
        return self._writer.rewind(step, amend) if self._writer else None

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _blocks(self, with_optimizer: bool) -> Iterator[OwnedBlock]:
        return owned_blocks(self._engine, with_optimizer)

    def _has_optimizer_state(self) -> bool:
        """Most optimizers make theirs in the first step."""
        optimizer = self._engine.optimizer
        return any(optimizer.state_of(shard.values) for shard in self._engine.model.shards)

    def _manifest(self, counters: Counters) -> Manifest:
        run, engine, config = self._run, self._engine, self._run.config
        steps = 0 if config.checkpoint.no_save_optim else engine.optimizer.state_steps
        changes = {
            "counters": counters,
            "optimizer_steps": steps,
            "loss_scale": engine.scaler.state(),
            "data_plan": run.data_plan,
        }
        lineage, asked = run.lineage, config.checkpoint.iteration
        if asked is not None:  # also where it named the run's own newest step
            lineage = lineage.model_copy(update={"branched_at": asked})
        return Manifest(
            lineage=lineage,
            progress=run.start.model_copy(update=changes),
            vocab_size=run.vocab_size,
            settings=self._settings,
            tokenizer=config.tokenizer,
            probe_loss=probe_loss(engine, run),
        )
