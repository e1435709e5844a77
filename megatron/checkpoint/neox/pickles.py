"""A folder of `torch.save` files, read without running their code and without DeepSpeed."""

import pickle
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from megatron.errors import UserError

_T = TypeVar("_T")

# Pages of an open mapping count against the process, but unpickling anew for each read is slow.
MAX_MAPPED_BYTES = 256 * 2**20

_REPLACED_GLOBALS = (
    "_io.BytesIO",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    "numpy._core.multiarray._reconstruct",
    "numpy.core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
)


class _Placeholder:
    """A placeholder for an object in a pickle, which only keeps its attributes."""

    attributes: Any = None

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.attributes = state


def corrupt(path: Path, reason: str) -> UserError:
    return UserError(f"{path} {reason}. Restore it from a copy, or load another step.")


class Pickles:
    """A folder's files, each opened when first needed, with its tensors memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names = frozenset(path.name for path in folder.iterdir())
        self._contents: dict[str, Any] = {}
        self._mapped_bytes = 0

    def __getitem__(self, name: str) -> "Entry":
        if name not in self.names:
            raise corrupt(self.folder / name, "is missing")
        return Entry(self, name)

    def content(self, name: str) -> Any:
        if name not in self._contents:
            self._contents[name] = _load(self.folder / name)
        return self._contents[name]

    def note_read(self, values: Tensor) -> None:
        self._mapped_bytes += values.nbytes
        if self._mapped_bytes > MAX_MAPPED_BYTES:
            self._contents.clear()
            self._mapped_bytes = 0


@dataclass(frozen=True)
class Entry:
    """The path to a value inside a file. It keeps no mapping open, and its errors name the file."""

    pickles: Pickles
    file: str
    keys: tuple[str | int, ...] = ()

    def __getitem__(self, key: str | int) -> "Entry":
        return replace(self, keys=(*self.keys, key))

    def __contains__(self, key: str | int) -> bool:
        value = self.value
        return isinstance(value, dict) and value.get(key) is not None

    def get(self, key: str) -> "Entry | None":
        return self[key] if key in self else None  # noqa: SIM401

    @property
    def path(self) -> Path:
        return self.pickles.folder / self.file

    @property
    def value(self) -> Any:
        value = self.pickles.content(self.file)
        try:
            for key in self.keys:
                value = value[key]
        except (LookupError, TypeError):
            raise self.error("is missing") from None
        return value.attributes if isinstance(value, _Placeholder) else value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    def parsed(self, kind: type[_T]) -> _T:
        try:
            return TypeAdapter(kind).validate_python(self.value)
        except ValidationError as error:
            problem = error.errors()[0]
            inner = replace(self, keys=(*self.keys, *problem["loc"]))
            raise inner.error(f"is not valid ({problem['msg'].lower()})") from None

    def values(self, start: int, stop: int) -> Tensor:
        """A view of a run of the tensor's values, in row-major order."""
        values = self._tensor.detach().reshape(-1)[start:stop]
        if len(values) != stop - start:
            raise self.error(f"has fewer than {stop} values")
        self.pickles.note_read(values)
        return values

    def error(self, problem: str) -> UserError:
        where = "/".join(map(str, self.keys)) or "its content"
        return corrupt(self.path, f"is corrupt: {where:.200} {problem}")

    @property
    def _tensor(self) -> Tensor:
        value = self.value
        if not isinstance(value, Tensor) or value.layout != torch.strided or not value.is_cpu:
            raise self.error("is not a tensor")
        return value


def _load(path: Path) -> Any:
    placeholders: list[Any] = [(_Placeholder, name) for name in _REPLACED_GLOBALS]
    try:
        with torch.serialization.safe_globals(placeholders), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        # PyTorch's own message advises loading the file unsafely.
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} is refused: its pickle asks for {named[1] if named else 'an object'}, which "
            "is not plain data and could run code. Use a file as GPT-NeoX wrote it."
        ) from None
    except (PermissionError, FileNotFoundError) as error:
        raise corrupt(path, f"cannot be read: {error.strerror}") from None
    except Exception:  # a broken archive or pickle can end in any kind of error
        raise corrupt(path, "is cut short, or is not a file of torch.save") from None
