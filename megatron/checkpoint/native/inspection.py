"""The actions of `deepy checkpoints`: list, verify and average."""

from collections.abc import Iterator

from megatron.checkpoint.corruption import CorruptionError
from megatron.checkpoint.native.average import CallbackWeights, average
from megatron.checkpoint.native.format import (
    LATEST,
    MILESTONES,
    folders_set_aside,
    is_foreign,
    is_ours,
    step_folders,
)
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.checkpoint.native.save_folder import read_latest
from megatron.errors import UserError
from megatron.storage.paths import Location, names_in
from megatron.tokenizer import build_tokenizer


def show(paths: list[Location], verify: bool) -> None:
    corrupt = [name for path in paths for name in _report(path, values=verify)]
    if corrupt and verify:
        raise UserError(f"corrupt: {', '.join(corrupt)}. Restore that from a copy, or delete it.")


def average_steps(
    paths: list[Location],
    last: int | None,
    output: Location,
    overwrite: bool = False,
    state: str | None = None,
) -> None:
    if last is not None and last < 1:
        raise UserError(f"--last is {last}. Give a number of at least 1.")
    folders = []
    for path in paths:
        steps = _steps_in(path)
        if len(steps) < (last or 0):
            raise UserError(f"--last is {last}, but {path} has {len(steps)} steps.")
        folders += steps[-(last or 0) :]
    if foreign := next(filter(is_foreign, folders), None):
        raise UserError(f"{foreign} was not written by deepy. Only its own can be averaged.")
    checkpoints = [CallbackWeights(f, state) if state else NativeCheckpoint(f) for f in folders]
    written = average(checkpoints, output, overwrite)
    print(f"wrote {written}, the mean of {', '.join(map(str, folders))}")


def _report(path: Location, values: bool) -> Iterator[str]:
    """Print a line for each checkpoint, and yield those that are corrupt."""
    steps = _steps_in(path)
    latest = read_latest(path) if LATEST in names_in(path) else None
    print(f"{path}:")
    milestones = [*step_folders(path / MILESTONES).values()]
    for folder in [*steps, *milestones, *folders_set_aside(path)]:
        name = f"{MILESTONES}/" * (folder in milestones) + folder.name
        try:
            state = _describe(folder, values)
        except CorruptionError as error:
            state = error.fault
            if folder in steps or folder in milestones:
                yield str(folder)
        print(f"  {name + f' ({LATEST})' * (name == latest):<32} {state}", flush=True)
    if steps != [path] and latest not in names_in(path):
        print(f"  {LATEST:<32} {'is missing' if latest is None else f'names {latest!r:.80}'}")
        yield str(path / LATEST)


def _describe(folder: Location, values: bool) -> str:
    if is_foreign(folder):
        return "another framework's, which has no checksums"
    checkpoint = NativeCheckpoint(folder)
    checkpoint.stored().check_files(values=values)
    manifest, progress = checkpoint.manifest, checkpoint.manifest.progress
    if values and not manifest.files:  # formats 1 and 2 have no checksum of the tokenizer
        assert checkpoint.tokenizer is not None
        build_tokenizer(checkpoint.tokenizer)
    size = sum(record.size for record in (manifest.shards | manifest.files).values())
    held = "weights and optimizer" if progress.optimizer_steps else "weights"
    verdict = ", intact" if values else ""
    return f"{size / 1e6:12,.1f} MB {progress.counters.tokens:18,} tokens  {held}{verdict}"


def _steps_in(path: Location) -> list[Location]:
    steps = [path] if is_ours(path) else [*step_folders(path).values()]
    if not steps:
        raise UserError(f"there is no checkpoint at {path}. Name a run's save folder, or one step.")
    return steps
