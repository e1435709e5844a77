"""Checkpoint rotation: which of a run's steps `keep_last_n_checkpoints` keeps."""

from collections.abc import Callable, Sequence

from megatron.checkpoint.corruption import CorruptionError
from megatron.checkpoint.native.format import step_folders, step_name
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.checkpoint.native.save_folder import SaveFolder
from megatron.checkpoint.object_collectives import failing_together, from_first
from megatron.config import CheckpointConfig
from megatron.errors import UserError
from megatron.mpu.mesh import Axis


def steps_to_keep(
    steps: Sequence[int], count: int, trusted_step: int | None, healthy_steps: Sequence[int] = ()
) -> list[int]:
    """Choose the last `count` steps, and those that a rollback may need.

    Those are all from the newest one up to `trusted_step`, and the newest one up to each of
    `healthy_steps`, or failing that the oldest.
    """
    trusted = [step for step in steps if trusted_step is None or step <= trusted_step]
    kept = {*steps[-count:]}
    for healthy in healthy_steps:
        kept.update([step for step in steps if step <= healthy][-1:] or steps[:1])
    return [step for step in steps if step in kept or step >= max(trusted, default=0)]


class Retention:
    """Deletes old checkpoints, once those that stay have been verified."""

    def __init__(
        self,
        folder: SaveFolder,
        run_id: str,
        config: CheckpointConfig,
        ranks: Axis,
        report: Callable[[str], None],
    ) -> None:
        self.protected: tuple[int | None, Sequence[int]] = (None, ())
        """The last two arguments of `steps_to_keep`."""
        self._folder = folder
        self._run_id = run_id
        self._config = config
        self._ranks = ranks
        self._report = report
        self._read_back: set[int] = set()
        self._rolling: list[int] = []
        """The steps under rotation, as of the last `review`."""

    def review(self, newest: int) -> None:
        """List the steps under rotation, and verify those that are to stay. A collective."""
        if not (count := self._config.keep_last_n_checkpoints):
            return
        self._rolling = []
        steps, protected = from_first(self._ranks, lambda: (self._list(newest), self.protected))
        intact = {newest}
        while len(steps) > count and (
            unchecked := {*steps_to_keep(steps, count, *protected)} - intact
        ):
            step = max(unchecked)
            if self.is_intact(step, read_back=step not in self._read_back):
                intact.add(step)
            else:
                steps.remove(step)
        self._rolling = steps

    def surplus(self) -> list[int]:
        count = self._config.keep_last_n_checkpoints or 1
        return sorted({*self._rolling} - {*steps_to_keep(self._rolling, count, *self.protected)})

    def delete_surplus(self) -> None:
        """Delete the `surplus`. Only rank 0 calls this."""
        for step in self.surplus():
            self._rolling.remove(step)
            path = self._folder.root / step_name(step)
            try:
                others = self._folder.delete(path.name)
                rest = f", except for {', '.join(others):.200}" if others else ""
                self._report(f"deleted {path} (keep_last_n_checkpoints){rest}")
            except (OSError, UserError) as error:
                self._report(f"warning: could not delete {path}: {error}")

    def is_intact(self, step: int, read_back: bool = True) -> bool:
        """Verify a checkpoint, and set it aside if it is corrupt. All ranks share the reading."""
        name, ranks = step_name(step), self._ranks
        try:
            with failing_together(ranks, UserError):
                tensors = NativeCheckpoint(self._folder.root / name).stored()
                tensors.check_files(ranks.rank, ranks.size, values=read_back)
        except CorruptionError as error:
            new_name = from_first(ranks, lambda: self._folder.set_aside(name, "damaged"))
            self._report(f"warning: {error.fault}. The checkpoint is kept as {new_name}")
            return False
        self._read_back.add(step)
        return True

    def forget(self) -> None:
        """Forget what was verified, since a run that went back writes the same steps again."""
        self._rolling, self._read_back = [], set()

    def _list(self, newest: int) -> list[int]:
        """The steps that rotation may delete. One whose milestone is missing is not among them."""
        milestones = step_folders(self._folder.milestones.root)
        return [
            step
            for manifest in self._folder.manifests_of(self._run_id)
            if (step := manifest.step) <= newest
            and step not in (*self._config.extra_save_iters, *manifest.settings["extra_save_iters"])
            and (step in milestones or not self._config.is_milestone(step))
            and not (self._folder.root / step_name(step)).is_symlink()
        ]
