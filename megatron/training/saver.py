"""Collecting a run's tensors and manifest, and handing them to the checkpoint writer."""

from collections.abc import Iterator, Sequence
from itertools import chain

from megatron.checkpoint import Amendment, CheckpointWriter, Counters, Manifest
from megatron.checkpoint.native.callback_state import States, json_values, owned_state_blocks
from megatron.checkpoint.native.lock import FolderLock
from megatron.checkpoint.state import OwnedBlock, owned_blocks
from megatron.engines import TorchEngine
from megatron.training.probe import probe_loss
from megatron.training.run import Run


class Saver:
    """Saves and rewinds a run, if `save` is set. All ranks call each method together."""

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
        """Whether this job has written a checkpoint."""
        return bool(self._writer and self._writer.store.has_saved)

    def would_save(self, step: int) -> bool:
        return bool(self._writer) and step != self._saved_step

    def save(self, counters: Counters, states: States | None = None) -> list[str]:
        """Start a save, once the previous one has ended, and return that one's messages."""
        if self._writer and self.would_save(counters.step):
            config, rank = self._run.config, self._engine.mesh.world.rank
            manifest = self._manifest(counters, states or {})
            blocks = self._blocks(manifest.progress.optimizer_steps > 0)
            state_blocks = owned_state_blocks(states or {}, rank)
            self._engine.reader = self._writer.save(chain(blocks, state_blocks), manifest)
            # 8-bit moments are decoded for the copy, in memory that the next pass may need.
            # A plugin's callback may change its tensors, or the weights, in any hook.
            if config.optim.optimizer_spec.is_quantized or config.callbacks.callbacks:
                self._engine.reader.result()
            self._saved_step, self._has_memory = counters.step, True
        return self.messages()

    def poll(
        self, wait: bool = False, trusted_step: int | None = None, healthy_steps: Sequence[int] = ()
    ) -> list[str]:
        """Return new messages. Rotation keeps what a rollback to any of those steps would need.

        With `wait`, the last save is complete when this returns.
        """
        if self._writer:
            self._writer.trust(trusted_step, healthy_steps)
            if wait:
                self._writer.finish()
            elif not self._has_memory and self._has_optimizer_state():
                self._writer.reserve(self._blocks(not self._run.config.checkpoint.no_save_optim))
                self._has_memory = True
        return self.messages()

    def messages(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings + (self._writer.poll() if self._writer else [])

    def rewind(self, step: int, amend: Amendment | None = None) -> int | None:
        """Make the newest intact checkpoint up to `step` the one to resume from. Return its step.

        `amend` changes its progress. Later checkpoints are set aside. None means there is none.
        """
        return self._writer.rewind(step, amend) if self._writer else None

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _blocks(self, with_optimizer: bool) -> Iterator[OwnedBlock]:
        return owned_blocks(self._engine, with_optimizer)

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
            probe_loss=probe_loss(engine, run),
        )
