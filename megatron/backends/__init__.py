"""The kinds of device: CPU, CUDA, XLA and Trainium."""

from torch import Tensor

from megatron.backends.base import DTYPES, Backend
from megatron.backends.cpu import CpuBackend
from megatron.backends.cuda import CudaBackend
from megatron.backends.trainium import NeuronBackend, TrainiumXlaBackend
from megatron.backends.xla import XlaBackend
from megatron.runtime.trainium import host

_BACKENDS: dict[str, Backend] = {
    "cpu": CpuBackend(),
    "cuda": CudaBackend(),
    "neuron": NeuronBackend(),
    "xla": TrainiumXlaBackend() if host.xla_runs_on_trainium() else XlaBackend(),
}


def select_backend(device: str) -> Backend:
    """The backend for the `device` key. A job with an accelerator never falls back to the CPU."""
    if device == "auto" and host.has_trainium():
        device = host.installed_stack()
    elif device == "auto":
        device = "cuda" if CudaBackend.is_expected() else "cpu"
    backend = backend_of(device)
    backend.check_usable()
    return backend


def backend_of(device_type: str) -> Backend:
    return _BACKENDS[device_type]


def xla_backend() -> XlaBackend:
    backend = backend_of("xla")
    assert isinstance(backend, XlaBackend)
    return backend


def readable(tensor: Tensor) -> Tensor:
    """A tensor that may be sliced or converted, to log or save it, without compiling a graph."""
    return backend_of(tensor.device.type).readable(tensor)


__all__ = ["DTYPES", "Backend", "backend_of", "readable", "select_backend", "xla_backend"]
