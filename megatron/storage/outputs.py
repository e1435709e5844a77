"""The rule for every command that writes. See docs/reference/outputs.md.

A command never replaces its own input. It replaces other work only under `--overwrite`, repeats
the same work without complaint, and deletes only what it wrote.

Each command decides what makes its work the same: it hashes those facts into a `Receipt`. Where the
receipt is missing or out of date, the command does the work and compares the results.
"""

import argparse
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from megatron.errors import UserError
from megatron.storage.atomic import check_writable, replace_durably, scratch_folder

OVERWRITE_FLAG = "--overwrite"
OVERWRITE_OPTIONS: dict[str, Any] = {
    "action": "store_true",
    "help": "replace an existing output that was made from other inputs or settings",
}
RECEIPT_VERSION = 2
_OPENING_BYTES = 4096


class OtherWorkError(UserError):
    """An output's name is taken by something that this command would not write again."""

    def __init__(self, key: str, path: object, problem: str = "holds other work") -> None:
        super().__init__(key, path, problem)  # as they came, so that it can be pickled

    def __str__(self) -> str:
        key, path, problem = self.args
        return (
            f"{key}: {path} {problem}. Name another output, or pass {OVERWRITE_FLAG} to replace it."
        )


def add_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(OVERWRITE_FLAG, **OVERWRITE_OPTIONS)


def is_same_file(first: Path, second: Path) -> bool:
    """Whether two names lead to one file or folder, through any links."""
    with suppress(OSError, ValueError):
        return first.samefile(second)
    return False


def refuse_own_input(key: str, outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    existing = [(output, output.stat()) for output in outputs if output.exists()]
    for source in inputs if existing else ():
        try:
            status = source.stat()
        except (OSError, ValueError):
            continue
        for output, own_status in existing:
            if os.path.samestat(own_status, status):
                alias = "" if output == source else f" ({source})"
                raise UserError(
                    f"{key}: {output} is part of the input{alias}, which is never replaced. "
                    "Name another output."
                )


def digest(*facts: object) -> str:
    """A hash of plain values, such as all that decides a command's result."""
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True, default=str).encode())


def file_checksum(path: Path) -> str:
    checksum = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                checksum.update(chunk)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    return checksum.hexdigest()


def file_stamp(path: Path) -> list[int]:
    """A file's size and modification time."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


@dataclass(frozen=True)
class Receipt:
    """A hidden file that says which work wrote the files beside it."""

    command: str | None = None
    work: str | None = None
    """A `digest` of the inputs and settings. None where they are not known."""
    files: dict[str, list[int]] = field(default_factory=dict)
    """The `file_stamp` of each, by its path from the receipt's folder."""

    @classmethod
    def read(cls, path: Path) -> "Receipt":
        """Read a receipt. A missing or corrupt one reads as one that lists nothing."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            content = json.loads(path.read_bytes())
            version = content.pop("version", 1)
            if version in (1, RECEIPT_VERSION):
                receipt = cls(files=content) if version == 1 else cls(**content)
                names = map(Path, receipt.files.keys())
                if not any(name.is_absolute() or ".." in name.parts for name in names):
                    return receipt
        return cls()

    @classmethod
    def beside(cls, output: Path) -> "Receipt":
        """The receipt of an `OutputFile`. It lists nothing if the file has changed since."""
        target = output.resolve()
        receipt = cls.read(_receipt_path(target))
        return receipt if receipt.lists(target.parent, target.name) else cls()

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"version": RECEIPT_VERSION} | vars(self)))

    def lists(self, folder: Path, name: str) -> bool:
        """Whether the file is still as the command left it."""
        path = folder / name
        return os.path.lexists(path) and self.files.get(name) == file_stamp(path)

    def is_of(self, work: str | None) -> bool | None:
        """Whether that work wrote the files. None if only their content can tell."""
        return self.work == work if self.work and work else None


def _receipt_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.deepy")


@dataclass(frozen=True)
class OutputFile:
    """One file that a command writes. Call `check` before the work, and `write` after it."""

    path: Path
    key: str
    """The flag or config key that names it."""
    overwrite: bool
    inputs: Sequence[Path] = ()
    """The files that the command reads. A folder stands for the files in it."""
    command: str | None = None
    """The command's name for the receipt, which lets a rerun be checked before its work."""
    work: str | None = None
    opening: bytes = b""
    """A pattern that the start of every such file matches."""
    essence: Callable[[Path], object] = file_checksum
    """Reads what two results of the same work share, for a file that has no receipt."""

    def check(self) -> None:
        with self._explained():
            self._needs_comparing()

    def write(self, lines: Iterable[str]) -> None:
        with self.replacing() as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield a path to write to. An earlier file stays until the new one is complete."""
        target = self.path.resolve()
        with self._explained(), scratch_folder(target) as scratch:
            yield (draft := scratch / "draft")
            if self._needs_comparing() and not self._matches(draft):
                raise OtherWorkError(self.key, self.path)
            replace_durably(draft, target)
            if self.command:
                Receipt(self.command, self.work, {target.name: file_stamp(target)}).write(draft)
                replace_durably(draft, _receipt_path(target))

    def _needs_comparing(self) -> bool:
        """Whether only the result can tell if the file may be replaced. Raises if it may not."""
        check_writable(self.path, self.key)
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            looks_right = re.match(self.opening, file.read(_OPENING_BYTES))
        inputs = [*self.inputs]
        if not (self.opening and looks_right):  # an earlier result may lie in a model's folder
            inputs += [path for each in self.inputs if each.is_dir() for path in each.iterdir()]
        refuse_own_input(self.key, [self.path], inputs)
        if self.overwrite or not self.path.stat().st_size:
            return False
        is_same = Receipt.beside(self.path).is_of(self.work)
        if not looks_right:
            raise OtherWorkError(self.key, self.path, "exists, and is not this command's output")
        if is_same is False:
            raise OtherWorkError(self.key, self.path)
        return not is_same

    def _matches(self, draft: Path) -> bool:
        with suppress(ValueError, LookupError, TypeError):  # the old file may be anything
            return self.essence(self.path) == self.essence(draft)
        return False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.key}: cannot write {self.path}: {error.strerror}") from None
