"""An export's folder, under the rule of `megatron.storage.outputs`.

A new folder appears whole. One that exists is kept, since it may be a mount point or a shell's
working folder, and the files are moved into it.
"""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from megatron.errors import UserError
from megatron.storage.atomic import replace_durably, scratch_folder, sync
from megatron.storage.outputs import (
    OtherWorkError,
    Receipt,
    file_checksum,
    file_stamp,
    is_same_file,
    refuse_own_input,
)

RECEIPT_FILE = ".deepy_export.json"
_KEY = "--output_dir"
# No model loads without one of these, so they are the first to go and the last to come.
_CONFIGS = ("config.json", "adapter_config.json")
# `transformers` reads these if they are there, so another model's must not stay beside ours.
_MODEL_FILES = (
    *(*_CONFIGS, "generation_config.json", "model.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "modules.json"),
)


@contextmanager
def replacing_export(
    output: Path, work: str, inputs: Sequence[Path], overwrite: bool
) -> Iterator[Path]:
    """Yield a scratch folder, whose files go to `output` if the block succeeds.

    `work` is a digest of the weights and the options, and `inputs` are the files that are read.
    """
    folder = _ExportFolder(output.resolve(), work, inputs, overwrite)
    folder.check()
    if exists := folder.path.exists():
        # A killed export may have worked beside the folder, whose parent need not be writable.
        with suppress(OSError), scratch_folder(folder.path):
            pass
    with scratch_folder(folder.path / "export" if exists else folder.path) as draft:
        yield draft
        folder.publish(draft)


@dataclass(frozen=True)
class _ExportFolder:
    path: Path
    work: str
    inputs: Sequence[Path]
    overwrite: bool

    def check(self) -> None:
        """Refuse what can be known without the new files."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise UserError(f"{_KEY}: {self.path} is a file. Name a new or empty folder.")
        if any(is_same_file(self.path, source) for source in self.inputs):
            raise UserError(f"{_KEY}: {self.path} is the input. Name a new or empty folder.")
        receipt = self._receipt()
        refuse_own_input(_KEY, [self.path / name for name in receipt.files], self.inputs)
        if self.overwrite:
            return
        if not any((self.path / name).exists() for name in receipt.files):
            for entry in self.path.iterdir():
                if not entry.name.startswith(".") and entry.name != "lost+found":
                    raise self._foreign(entry.name)
        elif receipt.is_of(self.work) is False:
            raise OtherWorkError(_KEY, self.path, "holds an export of other weights or options")

    def publish(self, draft: Path) -> None:
        self.check()  # again, as a large export takes a while
        paths = [path for path in draft.rglob("*") if path.is_file()]
        stamps = {str(path.relative_to(draft)): file_stamp(path) for path in paths}
        earlier = self._receipt()
        ours = [name for name in earlier.files if earlier.lists(self.path, name)]
        self._check_names(draft, stamps.keys(), ours, is_same=bool(earlier.is_of(self.work)))
        Receipt("export", self.work, stamps).write(draft / RECEIPT_FILE)
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        if not self.path.exists():
            draft.rename(self.path)
            sync(self.path.parent)
            return
        # In this order, whatever a kill leaves is listed in the receipt that is there.
        for name in sorted({*ours, *stamps}, key=lambda name: name not in _CONFIGS):
            if not (self.path / name).is_dir():
                (self.path / name).unlink(missing_ok=True)
        for name in earlier.files:
            with suppress(OSError):  # it holds other files
                if Path(name).parent.name:
                    (self.path / name).parent.rmdir()
        for name in [RECEIPT_FILE, *sorted(stamps, key=lambda name: name in _CONFIGS)]:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            replace_durably(draft / name, self.path / name)

    def _check_names(self, draft: Path, new: Set[str], ours: Sequence[str], is_same: bool) -> None:
        taken = [name for name in new if (self.path / name).exists()]
        read = [path for each in self.inputs if each.is_dir() for path in each.iterdir()]
        refuse_own_input(_KEY, [self.path / name for name in taken], [*self.inputs, *read])
        for name in {*_MODEL_FILES} - {*new, *ours}:
            if (self.path / name).exists() and not is_same:
                raise UserError(
                    f"{_KEY}: {self.path} holds {name}, which no export wrote or which has changed "
                    "since, and transformers would read it with this model. Remove it, or name "
                    "another folder."
                )
        if self.overwrite:
            return
        for name in sorted({*taken, *ours}):
            is_weights = name.endswith(".safetensors")
            # A receipt that does not name its work is of an earlier release. The weights tell.
            if (name in ours and (is_same or not is_weights)) or _are_equal(self.path, draft, name):
                continue
            if name in ours:
                raise OtherWorkError(_KEY, self.path, "holds an export of other weights")
            raise self._foreign(name)

    def _receipt(self) -> Receipt:
        return Receipt.read(self.path / RECEIPT_FILE)

    def _foreign(self, name: str) -> OtherWorkError:
        problem = f"holds {name}, which no export wrote or which has changed since"
        return OtherWorkError(_KEY, self.path, problem)


def _are_equal(first: Path, second: Path, name: str) -> bool:
    paths = first / name, second / name
    return all(map(Path.is_file, paths)) and len(set(map(file_checksum, paths))) == 1
