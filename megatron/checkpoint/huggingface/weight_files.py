"""The tensors in a model's folder, under their own names.

Pickles are read without running code, which PyTorch 2.16 cannot do for those from before PyTorch
1.6. Reading a pickle can take as much memory as its file.
"""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpoint.huggingface.model_folder import (
    INDEX_SUFFIX,
    PICKLE_FILE,
    SAFETENSORS_FILE,
    ModelFolder,
)
from megatron.errors import UserError
from megatron.mpu import Box

_FP8_TYPES = ("F8_E4M3", "F8_E5M2", "torch.float8_e4m3", "torch.float8_e5m2")


class WeightFiles:
    """A model's weight files: safetensors, or pickles that hold nothing but tensors."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self.location = folder.location
        self._last_pickle: tuple[str, dict[str, Tensor]] | None = None
        self._file_of: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.fp8_names: set[str] = set()
        """The tensors that are stored in FP8, and so mean nothing without their scales."""
        for file in _file_names(folder):
            with self._opened(file) as tensors:
                for name, stored in tensors.items():
                    is_read = isinstance(stored, Tensor)
                    shape = stored.shape if is_read else stored.get_shape()
                    self._file_of[name], self.shapes[name] = file, tuple(shape)
                    if str(stored.dtype if is_read else stored.get_dtype()).startswith(_FP8_TYPES):
                        self.fp8_names.add(name)

    def read(self, name: str, box: Box) -> Tensor:
        """Read one block of a stored tensor, and no more of it."""
        with self._opened(self._file_of[name], only=name) as tensors:
            return tensors[name][box]

    @contextmanager
    def _opened(self, file: str, only: str | None = None) -> Iterator[dict[str, Any]]:
        if not file.endswith(".safetensors"):
            yield self._unpickled(file)
            return
        # Opened for each tensor: pages of a mapping that stays open count against the process.
        try:
            with safe_open(self._folder.path / file, "pt") as opened:
                yield {name: opened.get_slice(name) for name in ([only] if only else opened.keys())}
        except (OSError, SafetensorError) as error:
            raise self._folder.corrupt(file, str(error)) from None

    def _unpickled(self, file: str) -> dict[str, Tensor]:
        if self._last_pickle and self._last_pickle[0] == file:
            return self._last_pickle[1]
        path = self._folder.path / file
        is_zip = zipfile.is_zipfile(path)
        try:
            tensors = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
        except pickle.UnpicklingError:
            if not is_zip:
                raise UserError(
                    f"{path} is missing or corrupt, or is in the format from before PyTorch 1.6, "
                    "which 2.16 and later do not read safely. Download it again, or convert it to "
                    "safetensors."
                ) from None
            tensors = None
        except Exception as error:  # a cut-short file fails wherever the cut falls
            raise self._folder.corrupt(file, str(error).partition(". ")[0]) from None
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise UserError(
                f"{path} holds something else than named tensors, and loading that could run "
                "code. Download it again, or convert it to safetensors."
            )
        self._last_pickle = file, tensors
        return tensors


def _file_names(folder: ModelFolder) -> list[str]:
    for single in (SAFETENSORS_FILE, PICKLE_FILE):
        index = single + INDEX_SUFFIX
        if not folder.has(index):
            folder.fetch([single])
        if folder.has(single):
            return [single]
        if folder.has(index):
            weight_map = folder.read_json(index).get("weight_map")
            if not isinstance(weight_map, dict):
                raise folder.corrupt(index, "it has no weight_map")
            names = sorted(set(map(str, weight_map.values())))
            folder.fetch(names)
            return names
    raise UserError(
        f"{folder.location} has no weights: neither {SAFETENSORS_FILE} nor {PICKLE_FILE}, nor an "
        "index of their shards. Name a folder that save_pretrained wrote; a model on the hub "
        "must have been downloaded before it can load offline."
    )
