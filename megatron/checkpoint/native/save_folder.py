"""Atomic changes to a folder of checkpoints, on a disk or in object storage. Rank 0 makes them."""

import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from megatron.checkpoint.corruption import CorruptCheckpoints, CorruptionError
from megatron.checkpoint.native.format import (
    INDEX,
    LATEST,
    MANIFEST,
    MILESTONES,
    SHARD_NAME,
    TOKENIZER_FOLDER,
    Manifest,
    deleted_name,
    is_ours,
    step_folders,
    unfinished_name,
)
from megatron.storage.atomic import sync
from megatron.storage.paths import Location, RemotePath, content_of, names_in, replace_content

_Root = TypeVar("_Root", Path, RemotePath)


class SaveFolder(ABC, Generic[_Root]):
    """A folder of checkpoints. After a kill, a partial checkpoint never looks complete."""

    root: _Root

    def __init__(self, root: _Root) -> None:
        self.root = root

    @property
    def milestones(self) -> "SaveFolder":
        return save_folder(self.root / MILESTONES)

    @abstractmethod
    def draft(self, name: str) -> _Root:
        """The folder that the checkpoint's files are written to, between `begin` and `commit`."""

    def begin(self, name: str) -> list[str]:
        """Open a draft. Returns a warning if a checkpoint of that name was set aside."""
        self.root.mkdir(parents=True, exist_ok=True)
        self.discard_leftovers()
        warnings = []
        if name in names_in(self.root):
            warnings.append(
                f"{self.root / name} was there already, and is kept as {self.set_aside(name)}"
            )
            self.discard_leftovers()
        self._open_draft(name)
        return warnings

    def commit(self, name: str) -> None:
        self._close_draft(name)
        self.point_at(name)

    @abstractmethod
    def discard(self, name: str) -> None:
        """Remove what there is of an unfinished folder."""

    def discard_leftovers(self) -> None:
        for name in names_in(self.root):
            if match := re.fullmatch(r"\.(global_step.*)\.partial", name):
                self.discard(match[1])
            elif match := re.fullmatch(r"\.(global_step.*)\.deleted", name):
                self._finish_deleting(match[1])

    def delete(self, name: str) -> list[str]:
        """Delete a checkpoint's own files. Returns the names of the others, which stay."""
        folder = self.root / name
        own: set[str] = _own_files(folder)
        others = sorted(_files_in(folder) - own - {MANIFEST})
        if not others:
            self._remove(name)
            return []
        (self.root / deleted_name(name)).write_bytes(b"")
        for file in (MANIFEST, *own):  # without the first, the step no longer counts
            (folder / file).unlink(missing_ok=True)
        if isinstance(folder, Path) and not names_in(folder / TOKENIZER_FOLDER):
            (folder / TOKENIZER_FOLDER).rmdir()
        return others

    def point_at(self, name: str) -> None:
        replace_content(self.root / LATEST, name.encode())

    def set_aside(self, name: str, label: str = "superseded") -> str:
        """Rename a step so that no run resumes from it, counts it or deletes it."""
        new_name = f"{name}.{label}-{uuid.uuid4().hex[:8]}"
        self._rename(name, new_name)
        return new_name

    def set_aside_steps_after(
        self, step: int, run_id: str | None, faults: CorruptCheckpoints
    ) -> Iterator[str]:
        """Set aside the run's later steps, so that its old history cannot mix with the new one.

        Without a `run_id`, this applies to the steps of every deepy run.
        """
        steps = step_folders(self.root)
        later = [f for at, f in steps.items() if at > step and _may_be_of(run_id, f, faults)]
        earlier = [folder for at, folder in steps.items() if at <= step]
        if earlier and any(self._is_latest(folder.name) for folder in later):
            self.point_at(earlier[-1].name)
        for folder in reversed(later):
            label = "damaged" if folder.name in faults else "superseded"
            yield f"{folder} is kept as {self.set_aside(folder.name, label)}"

    def manifests_of(self, run_id: str) -> Iterator[Manifest]:
        """The run's manifests by rising step, without GPT-NeoX's steps and corrupt manifests."""
        for step, folder in step_folders(self.root).items():
            with suppress(CorruptionError):
                manifest = Manifest.read(folder)
                if manifest.lineage.run_id == run_id and manifest.step == step:
                    yield manifest

    def _finish_deleting(self, name: str) -> None:
        left = names_in(self.root / name)
        if not left or MANIFEST in left:  # the user has removed the folder, or restored the step
            (self.root / deleted_name(name)).unlink(missing_ok=True)
            return
        for file in left:
            if file == INDEX or SHARD_NAME.fullmatch(file):
                (self.root / name / file).unlink(missing_ok=True)

    def _is_latest(self, name: str) -> bool:
        with suppress(FileNotFoundError):
            return read_latest(self.root) == name
        return False

    @abstractmethod
    def _remove(self, name: str) -> None:
        """Remove a folder with all that is in it."""

    @abstractmethod
    def _open_draft(self, name: str) -> None: ...

    @abstractmethod
    def _close_draft(self, name: str) -> None: ...

    @abstractmethod
    def _rename(self, name: str, new_name: str) -> None: ...


class _OnDisk(SaveFolder[Path]):
    def draft(self, name: str) -> Path:
        return self.root / unfinished_name(name)

    def discard(self, name: str) -> None:
        shutil.rmtree(self.draft(name), ignore_errors=True)

    def _remove(self, name: str) -> None:
        self.discard(name)
        shutil.rmtree((self.root / name).rename(self.draft(name)))

    def _open_draft(self, name: str) -> None:
        self.draft(name).mkdir()

    def _close_draft(self, name: str) -> None:
        sync(self.draft(name) / TOKENIZER_FOLDER)
        sync(self.draft(name))
        self._rename(unfinished_name(name), name)

    def _rename(self, name: str, new_name: str) -> None:
        (self.root / name).rename(self.root / new_name)
        sync(self.root)


class _InObjectStorage(SaveFolder[RemotePath]):
    def draft(self, name: str) -> RemotePath:
        return self.root / name

    def discard(self, name: str) -> None:
        if unfinished_name(name) in names_in(self.root):
            self._remove(name)

    def _remove(self, name: str) -> None:
        self._open_draft(name)
        (self.root / name).remove_tree()
        self._close_draft(name)

    def _open_draft(self, name: str) -> None:
        (self.root / unfinished_name(name)).write_bytes(b"")
        self.draft(name).mkdir()

    def _close_draft(self, name: str) -> None:
        (self.root / unfinished_name(name)).unlink()

    def _rename(self, name: str, new_name: str) -> None:
        self._open_draft(new_name)
        (self.root / name).copy_tree(self.root / new_name)
        self._close_draft(new_name)
        self._remove(name)


def save_folder(root: Location) -> SaveFolder:
    return _OnDisk(root) if isinstance(root, Path) else _InObjectStorage(root)


def read_latest(root: Location) -> str:
    return content_of(root / LATEST).decode("utf-8-sig", errors="replace").strip()


def _files_in(step: Location) -> set[str]:
    tokenizer = {f"{TOKENIZER_FOLDER}/{file}" for file in names_in(step / TOKENIZER_FOLDER)}
    return (names_in(step) - {TOKENIZER_FOLDER}) | tokenizer


def _own_files(step: Location) -> set[str]:
    """A step's own files, except the manifest. Formats 1 and 2 do not list the tokenizer's."""
    manifest = Manifest.read(step)
    tokenizer = (file for file in _files_in(step) if file.startswith(f"{TOKENIZER_FOLDER}/"))
    return {INDEX, *manifest.shards, *(manifest.files or tokenizer)}


def _may_be_of(run_id: str | None, folder: Location, faults: CorruptCheckpoints) -> bool:
    try:
        return run_id in (Manifest.read(folder).lineage.run_id, None)
    except CorruptionError:
        return folder.name in faults or is_ours(folder)
