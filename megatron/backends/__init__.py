"""Facts about a kind of device."""

from megatron.backends.base import DTYPES, Backend
from megatron.backends.cpu import CpuBackend
from megatron.backends.cuda import CudaBackend

_BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}


def select_backend(device: str) -> Backend:
    """The backend for the `device` key. A job that was given GPUs never slides onto the CPU."""
    if device == "auto":
        device = "cuda" if CudaBackend.is_expected() else "cpu"
    backend = backend_of(device)
    backend.check_usable()
    return backend


def backend_of(device_type: str) -> Backend:
    return _BACKENDS[device_type]


__all__ = ["DTYPES", "Backend", "backend_of", "select_backend"]
