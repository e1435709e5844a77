"""A run's checkpoints, milestones and uploads. All ranks call each method together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from megatron.checkpoint.base import Progress, is_weight
from megatron.checkpoint.corruption import CorruptCheckpoints, CorruptionError
from megatron.checkpoint.native.callback_state import REFERENCE_PREFIX
from megatron.checkpoint.native.contents import TokenizerFiles, write_description, write_shard
from megatron.checkpoint.native.format import MANIFEST, Manifest, step_name
from megatron.checkpoint.native.lock import (
    FolderLock,
    FolderTakenError,
    LockLostError,
    unless_unreachable,
)
from megatron.checkpoint.native.lookup import check_upload, own_progress
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.checkpoint.native.retention import Retention
from megatron.checkpoint.native.save_folder import SaveFolder, save_folder
from megatron.checkpoint.native.snapshot import HostBlock
from megatron.checkpoint.object_collectives import failing_together, from_first, gather_at_first
from megatron.config import CheckpointConfig
from megatron.errors import UserError
from megatron.mpu.mesh import new_host_axis
from megatron.runtime import launcher_events
from megatron.storage.paths import locate, replace_content
from megatron.tokenizer import Tokenizer

Amendment = Callable[[Progress], Progress]

# Ranks with nothing to write wait for the slowest disk or upload.
_TIMEOUT = timedelta(days=1)


class SaveError(UserError):
    """The store failed, and may recover. Earlier checkpoints are intact."""


class NotFiniteError(UserError):
    """A weight is not finite, so the step was not saved."""


class RunStore:
    """Writes, rotates and rewinds the checkpoints in `save` and `s3_path`."""

    def __init__(
        self,
        config: CheckpointConfig,
        run_id: str,
        tokenizer: Tokenizer,
        report: Callable[[str], None],
    ) -> None:
        assert config.save is not None
        self._config, self._run_id, self._report = config, run_id, report
        self._folder = save_folder(locate(config.save))
        self._copy = save_folder(locate(config.s3_path)) if config.s3_path else None
        self.ranks = new_host_axis(_TIMEOUT)
        self.retention = Retention(self._folder, run_id, config, self.ranks, report)
        self.lock: FolderLock | None = None
        """The lock on `save`, which rank 0 holds."""
        self.has_saved = False
        self._upload_lock: FolderLock | None = None
        with failing_together(self.ranks, UserError):
            if self.ranks.rank == 0:
                self._tokenizer = TokenizerFiles.of(tokenizer)
                self.lock = FolderLock(self._folder.root)

    def start_at(self, step: int, is_saved: bool, faults: CorruptCheckpoints) -> None:
        """Clean the folder for a run that starts at `step`, which it holds if `is_saved`."""
        saved_step = step if is_saved else None
        self._start_step = step
        with failing_together(self.ranks, FolderTakenError), unless_unreachable():
            self._lock_upload()
        with self._together():
            if not self.lock:
                return
            own = own_progress(self._config, dict(faults))
            if own and own.manifest.step != saved_step:
                raise UserError(
                    f"another job saved {own.location} while this one was starting. Run the same "
                    "command again."
                )
            for folder in (self._folder, self._folder.milestones):
                folder.discard_leftovers()
            if own:
                self._go_back_to(own.folder.name, own.manifest, faults)
            elif saved_step is not None:  # GPT-NeoX's, which all of ours there go back to
                self._set_aside_steps_after(saved_step, None, faults)

    def save(self, blocks: list[HostBlock], manifest: Manifest) -> None:
        """Write a checkpoint. A failure in `save` raises; one in a milestone or upload warns."""
        self._refuse_not_finite(blocks, manifest.step)
        name, is_milestone = step_name(manifest.step), self._config.is_milestone(manifest.step)
        lasting = [b for b in blocks if is_weight(b.name) or b.name.startswith(REFERENCE_PREFIX)]
        weights = lasting, manifest.weights_only()
        if is_milestone:  # first, since a run that resumes from this step does not save it again
            with self._warning(f"the milestone {name} was not saved"):
                self._report(f"saved {self._write(self._folder.milestones, *weights)}")
        self._report(f"saved {self._write(self._folder, blocks, manifest)}")
        self.has_saved = True
        launcher_events.tell(launcher_events.Saved(manifest.step))
        with self._warning("older checkpoints were not deleted"):
            with self._together():
                self.retention.review(manifest.step)
            self.delete_surplus()
        if self._copy:
            with self._warning(f"{name} was not uploaded to s3_path"):
                with self._together():
                    self._confirm_upload()
                self._write(self._copy, blocks, manifest)
                if is_milestone:
                    self._write(self._copy.milestones, *weights)
                self._report(f"uploaded {name} to s3_path")

    def delete_surplus(self) -> None:
        """Delete what rotation no longer keeps. This method alone is not a collective."""
        if self.lock and self.retention.surplus():
            with self._warning("older checkpoints were not deleted"), _as_save_error(0):
                self.lock.confirm()
                self.retention.delete_surplus()

    def newest_step(self, since: int, matches: Callable[[NativeCheckpoint], bool]) -> int | None:
        """The run's newest checkpoint that `matches`, of step `since` or later."""

        def search() -> int | None:
            steps = [m.step for m in self._folder.manifests_of(self._run_id) if m.step >= since]
            for step in reversed(steps):
                with suppress(CorruptionError):
                    if matches(NativeCheckpoint(self._folder.root / step_name(step))):
                        return step
            return None

        return from_first(self.ranks, search)

    def rewind(self, step: int, amend: Amendment | None) -> int | None:
        def saved_steps() -> list[int]:
            return [m.step for m in self._folder.manifests_of(self._run_id) if m.step <= step]

        earlier = reversed(from_first(self.ranks, saved_steps))
        found = next(filter(self.retention.is_intact, earlier), None)
        with self._together():
            if self.lock and found is not None:
                name = step_name(found)
                manifest = Manifest.read(self._folder.root / name)
                self.lock.confirm()
                self._go_back_to(name, manifest, {})
                if amend:  # last: a kill before it leaves the old history, from an earlier step
                    self._amend(manifest.model_copy(update={"progress": amend(manifest.progress)}))
        return found

    def close(self) -> None:
        for lock in filter(None, [self._upload_lock, self.lock]):
            lock.release()

    def _lock_upload(self) -> None:
        """Take the lock on `s3_path` as soon as the store answers, and check it from then on."""
        if self.lock and self._copy:
            if not self._upload_lock:
                self._upload_lock = FolderLock(
                    self._copy.root, "s3_path", self.lock, waits_for_race=False
                )
            self._upload_lock.confirm()
            check_upload(self._config, self._run_id, self._start_step)

    def _confirm_upload(self) -> None:
        """Check the lock on `s3_path`. Losing it stops the uploads, but not training."""
        try:
            self._lock_upload()
        except FolderTakenError as error:
            raise SaveError(str(error)) from None

    def _go_back_to(self, name: str, manifest: Manifest, faults: CorruptCheckpoints) -> None:
        self.retention.forget()
        self._folder.point_at(name)
        self._set_aside_steps_after(manifest.step, self._run_id, faults)

    def _set_aside_steps_after(
        self, step: int, run_id: str | None, faults: CorruptCheckpoints
    ) -> None:
        self._warn_of(self._folder.set_aside_steps_after(step, run_id, faults))
        self._warn_of(self._folder.milestones.set_aside_steps_after(step, run_id, {}))
        with self._warning("s3_path may still hold later steps"), _as_save_error(0):
            self._confirm_upload()
            for folder in (self._copy, self._copy.milestones) if self._copy else ():
                self._warn_of(folder.set_aside_steps_after(step, run_id, {}))

    def _amend(self, manifest: Manifest) -> None:
        name = step_name(manifest.step)
        replace_content(self._folder.root / name / MANIFEST, manifest.encode())
        with self._warning(f"the copy of {name} in s3_path is out of date"), _as_save_error(0):
            self._confirm_upload()
            if self._copy and Manifest.read(self._copy.root / name).shards == manifest.shards:
                replace_content(self._copy.root / name / MANIFEST, manifest.encode())

    def _write(self, folder: SaveFolder, blocks: list[HostBlock], manifest: Manifest) -> str:
        name, rank = step_name(manifest.step), self.ranks.rank
        try:
            with self._together():
                if self.lock:
                    self.lock.confirm()
                    self._warn_of(folder.begin(name))
            with self._together():
                own = write_shard(folder.draft(name), rank, blocks) if blocks else None
            shards = [shard for shard in gather_at_first(self.ranks, own) if shard]
            with self._together():
                if self.lock:
                    write_description(folder.draft(name), manifest, shards, self._tokenizer)
                    self.lock.confirm()
                    folder.commit(name)
        except SaveError:
            if self.lock:
                with suppress(OSError, UserError):  # then the next start does it
                    folder.discard(name)
            raise
        return str(folder.root / name)

    def _refuse_not_finite(self, blocks: list[HostBlock], step: int) -> None:
        with failing_together(self.ranks, NotFiniteError):
            for block in blocks:
                if is_weight(block.name) and not block.is_finite():
                    raise NotFiniteError(
                        f"{block.name} is not finite after step {step}, so that step was not "
                        "saved. Earlier checkpoints are intact: resume with a lower learning rate."
                    )

    @contextmanager
    def _together(self) -> Iterator[None]:
        with failing_together(self.ranks, UserError), _as_save_error(self.ranks.rank):
            yield

    @contextmanager
    def _warning(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except SaveError as error:
            self._report(f"warning: {consequence}: {error}")

    def _warn_of(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._report(f"warning: {line}")


@contextmanager
def _as_save_error(rank: int) -> Iterator[None]:
    try:
        yield
    except (LockLostError, SaveError):
        raise
    except (OSError, UserError) as error:
        raise SaveError(f"rank {rank}: {error}" if rank else str(error)) from None
