"""Asynchronous copies of NumPy arrays to the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron.backends import backend_of

Indices = NDArray[np.int_]


@torch.inference_mode(False)
def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if backend_of(device.type).pins_memory:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
