"""`keep_last_n_checkpoints`: which of a run's checkpoints stay."""

from collections.abc import Callable, Sequence

from megatron.checkpoint.corruption import CorruptionError
from megatron.checkpoint.native.format import MILESTONES, step_folders, step_name
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.checkpoint.native.save_folder import SaveFolder
from megatron.checkpoint.object_collectives import failing_together, from_first
from megatron.config import CheckpointConfig
from megatron.errors import UserError
from megatron.mpu.mesh import Axis


def steps_to_keep(
    steps: Sequence[int], count: int, trusted_step: int | None, healthy_steps: Sequence[int] = ()
) -> list[int]:
    """The last `count`, all from the newest one whose weights later steps have vouched for, and
    the newest one up to each of `healthy_steps`, or failing that the oldest."""
    trusted = [step for step in steps if trusted_step is None or step <= trusted_step]
    kept = {*steps[-count:]}
    for healthy in healthy_steps:
        kept.update([step for step in steps if step <= healthy][-1:] or steps[:1])
    return [step for step in steps if step in kept or step >= max(trusted, default=0)]


class Retention:
    def __init__(
        self,
        folder: SaveFolder,
        run_id: str,
        config: CheckpointConfig,
        ranks: Axis,
        tell: Callable[[str], None],
    ) -> None:
        self.spared: tuple[int | None, Sequence[int]] = (None, ())
        """The last two arguments of `steps_to_keep`."""
        self._folder = folder
        self._run_id = run_id
        self._config = config
        self._ranks = ranks
        self._tell = tell
        self._read_back: set[int] = set()
        self._rolling: list[int] = []
        """As of the last `review`."""

    def review(self, newest: int) -> None:
        """On all ranks. Older checkpoints count among those that stay only once found whole."""
        if not (count := self._config.keep_last_n_checkpoints):
            return
        self._rolling = []
        steps, spared = from_first(self._ranks, lambda: (self._list(newest), self.spared))
        whole = {newest}
        while len(steps) > count and (unsure := {*steps_to_keep(steps, count, *spared)} - whole):
            step = max(unsure)
            if self.is_whole(step, read_back=step not in self._read_back):
                whole.add(step)
            else:
                steps.remove(step)
        self._rolling = steps

    def surplus(self) -> list[int]:
        count = self._config.keep_last_n_checkpoints or 1
        return sorted({*self._rolling} - {*steps_to_keep(self._rolling, count, *self.spared)})

    def delete_surplus(self) -> None:
        """On rank 0."""
        for step in self.surplus():
            self._rolling.remove(step)
            path = self._folder.root / step_name(step)
            try:
                others = self._folder.delete(path.name)
                but = f", but for {', '.join(others):.200}" if others else ""
                self._tell(f"deleted {path} (keep_last_n_checkpoints){but}")
            except (OSError, UserError) as error:
                self._tell(f"warning: could not delete {path}: {error}")

    def is_whole(self, step: int, read_back: bool = True) -> bool:
        """On all ranks, which share the reading. A damaged one is named, and set aside."""
        name, ranks = step_name(step), self._ranks
        try:
            with failing_together(ranks, UserError):
                tensors = NativeCheckpoint(self._folder.root / name).stored()
                tensors.check_files(ranks.rank, ranks.size, values=read_back)
        except CorruptionError as error:
            new_name = from_first(ranks, lambda: self._folder.set_aside(name, "damaged"))
            self._tell(f"warning: {error.fault}. The checkpoint is kept as {new_name}")
            return False
        self._read_back.add(step)
        return True

    def forget(self) -> None:
        """The run has gone back, and will write the same steps anew."""
        self._rolling, self._read_back = [], set()

    def _list(self, newest: int) -> list[int]:
        """A step whose milestone could not be saved stays in that one's place."""
        milestones = step_folders(self._folder.root / MILESTONES)
        return [
            step
            for manifest in self._folder.manifests_of(self._run_id)
            if (step := manifest.step) <= newest
            and step not in (*self._config.extra_save_iters, *manifest.settings["extra_save_iters"])
            and (step in milestones or not self._config.is_milestone(step))
            and not (self._folder.root / step_name(step)).is_symlink()
        ]
