"""The actions of `deepy checkpoints`: list, verify and average."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from megatron.checkpoint.base import Tensors, is_weight
from megatron.checkpoint.compatibility import (
    check_same_model,
    config_of_checkpoint,
    describe_differences,
)
from megatron.checkpoint.corruption import CorruptionError
from megatron.checkpoint.finite import require_finite_losses
from megatron.checkpoint.lora import merged
from megatron.checkpoint.native.callback_state import PREFIX
from megatron.checkpoint.native.contents import TokenizerFiles, write_description, write_shard
from megatron.checkpoint.native.format import (
    INDEX,
    LATEST,
    MILESTONES,
    Lineage,
    folders_set_aside,
    is_foreign,
    is_ours,
    step_folders,
    step_name,
)
from megatron.checkpoint.native.reader import NativeCheckpoint
from megatron.checkpoint.native.save_folder import read_latest, save_folder
from megatron.checkpoint.native.snapshot import HostBlock
from megatron.checkpoint.state import OwnedBlock
from megatron.checkpoint.vocabulary import tokenizer_for
from megatron.config import LoraConfig, ModelConfig, Settings
from megatron.config.task import head_defaults
from megatron.errors import UserError
from megatron.mpu import Box
from megatron.mpu.sharding import whole
from megatron.storage.outputs import OtherWorkError
from megatron.storage.paths import Location, names_in
from megatron.tokenizer import build_tokenizer

BYTES_IN_A_FILE = 2**27
_VALUES_IN_CACHE = 2**16


def show(paths: list[Location], verify: bool) -> None:
    corrupt = [name for path in paths for name in _report(path, values=verify)]
    if corrupt and verify:
        raise UserError(f"corrupt: {', '.join(corrupt)}. Restore that from a copy, or delete it.")


def average_steps(
    paths: list[Location], last: int | None, output: Location, overwrite: bool, state: str | None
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
    checkpoints = [_CallbackWeights(f, state) if state else NativeCheckpoint(f) for f in folders]
    written = _average(checkpoints, output, overwrite)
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


class _CallbackWeights(NativeCheckpoint):
    """A checkpoint that reads a callback's tensor in place of each weight that has one."""

    def __init__(self, folder: Location, state: str) -> None:
        super().__init__(folder)
        self._stored, self._prefix = self.stored(), f"{PREFIX}{state.replace('.', ':')}:"
        self.shapes = self.manifest.shapes
        if not any(self._prefix + name in self.shapes for name in self.shapes):
            raise UserError(f"--state: {folder} has no sharded callback state called {state}")

    def tensors(self, model: ModelConfig) -> Tensors:
        return merged(self, self, model)

    def read(self, name: str, box: Box) -> torch.Tensor:
        replacement = self._prefix + name
        return self._stored.read(replacement if replacement in self.shapes else name, box)


def _average(
    checkpoints: Sequence[NativeCheckpoint], output: Location, overwrite: bool
) -> Location:
    """Write a run's folder with one step, which has the last one's config and no optimizer."""
    earlier = _earlier_averages(checkpoints, output, overwrite)
    for checkpoint in checkpoints:
        require_finite_losses(checkpoint)
    last = checkpoints[-1]
    config = config_of_checkpoint(Settings(), last)
    tokenizer = build_tokenizer(config.tokenizer)
    for other in checkpoints[:-1]:
        try:
            check_same_model(config, other, tokenizer.vocab_size, weights_only=False)
            if not last.manifest.files or _tokenizer_of(other) != _tokenizer_of(last):
                tokenizer_for(config, other)
        except UserError as error:
            raise UserError(f"cannot average with the config of {last.location}: {error}") from None
        heads = [head_defaults({}, each.settings) for each in (last, other)]
        sizes = [{"vocab_size": each.vocab_size} for each in (last, other)]
        if differences := describe_differences(heads[0] | sizes[0], heads[1] | sizes[1]):
            raise UserError(
                f"{last.location} holds another model than {other.location}: "
                f"{'; '.join(differences)}. Name checkpoints of one model."
            )
    changes = {
        "lineage": Lineage(
            run_id=uuid.uuid4().hex,
            inherited=last.inherited(config.model),
            generation=dict(last.generation),
        ),
        # Adapters are merged first: the mean of products is not the product of means.
        "settings": {k: v for k, v in last.settings.items() if k not in LoraConfig.model_fields},
        "probe_loss": None,
    }
    manifest = last.manifest.weights_only().model_copy(update=changes)
    folder, name = save_folder(output), step_name(manifest.step)
    try:
        if earlier and not overwrite:
            if [*earlier] != [name] or not _holds_mean(earlier[name], checkpoints, config.model):
                raise OtherWorkError("--output", output, "is not empty: it holds another average")
            folder.point_at(name)  # a kill may have come just before that
            return output / name
        # Under another name, an old step stays until the new one is complete.
        old = [folder.set_aside(each) if each == name else each for each in earlier]
        folder.begin(name)
        files = enumerate(_means_by_file(checkpoints, config.model))
        shards = [write_shard(folder.draft(name), number, blocks) for number, blocks in files]
        write_description(folder.draft(name), manifest, shards, TokenizerFiles.of(tokenizer))
        folder.commit(name)
        for each in old:
            folder.delete(each)
    except OSError as error:
        raise UserError(f"--output: cannot write {output}: {error.strerror or error}") from None
    finally:
        folder.discard(name)
    return output / name


def _tokenizer_of(checkpoint: NativeCheckpoint) -> object:
    """The stored tokenizer's keys and checksums, which compare without loading it."""
    manifest = checkpoint.manifest
    return manifest.tokenizer, {
        name: file for name, file in manifest.files.items() if name != INDEX
    }


def _earlier_averages(
    checkpoints: Sequence[NativeCheckpoint], output: Location, overwrite: bool
) -> dict[str, NativeCheckpoint]:
    """The steps in `output`, by name. Raises unless it is a folder that an average may go to."""
    read = [checkpoint.folder.resolve() for checkpoint in checkpoints]
    steps = [*step_folders(output).values()]
    if output.resolve() in read or any(step.resolve() in read for step in steps):
        raise UserError(f"--output: {output} is part of the input. Name a new folder.")
    found = {step.name: NativeCheckpoint(step) for step in steps if is_ours(step)}
    manifests = [checkpoint.manifest for checkpoint in found.values()]
    runs = {each.lineage.run_id for each in manifests if not each.progress.optimizer_steps}
    # Each average has a run id of its own, and no optimizer.
    if len(runs) < len(steps) or is_ours(output):
        raise UserError(
            f"--output: {output} is not empty: it holds the checkpoints of a run, which an average "
            "never replaces. Name a new folder."
        )
    others = {name for name in names_in(output) if not name.startswith(".")} - {"lost+found"}
    if others and not (found or overwrite):
        raise OtherWorkError("--output", output, f"is not empty: it holds {min(others)}")
    return found


def _holds_mean(
    stored: NativeCheckpoint, checkpoints: Sequence[NativeCheckpoint], model: ModelConfig
) -> bool:
    """Whether `stored` is this mean already. It stops at the first tensor that differs."""
    tensors = stored.stored()
    with suppress(CorruptionError):
        return all(
            tensors.shapes.get(name) == mean.shape
            and torch.equal(tensors.read(name, whole(mean.shape)), mean)
            for name, mean in _means(checkpoints, model)
        )
    return False


def _means(
    checkpoints: Sequence[NativeCheckpoint], model: ModelConfig
) -> Iterator[tuple[str, torch.Tensor]]:
    sources = [checkpoint.tensors(model) for checkpoint in checkpoints]
    for name, shape in sources[-1].shapes.items():
        if is_weight(name):
            total = torch.zeros(shape, dtype=torch.float64)
            for source in sources:
                # In parts, since adding fp32 to fp64 first converts all of it.
                values = source.read(name, whole(shape)).reshape(-1)
                parts = total.view(-1).split(_VALUES_IN_CACHE), values.split(_VALUES_IN_CACHE)
                for part, addend in zip(*parts, strict=True):
                    part.add_(addend)
            yield name, total.div_(len(sources)).float()


def _means_by_file(
    checkpoints: Sequence[NativeCheckpoint], model: ModelConfig
) -> Iterator[list[HostBlock]]:
    blocks: list[HostBlock] = []
    for name, mean in _means(checkpoints, model):
        if sum(block.entry.size for block in blocks) > BYTES_IN_A_FILE:
            yield blocks
            blocks.clear()
        shape = tuple(mean.shape)
        blocks.append(HostBlock.like(OwnedBlock(name, shape, [0] * len(shape), mean), [mean]))
    yield blocks
