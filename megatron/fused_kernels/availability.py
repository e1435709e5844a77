"""Where Triton's kernels can run."""

import functools
import os

from megatron.backends import backend_of


@functools.cache
def runs_triton(device_type: str) -> bool:
    """Whether Triton runs here: on CUDA, or on the CPU under its interpreter, for debugging."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return device_type == "cpu"
    backend = backend_of(device_type)
    return backend.name == "cuda" and backend.can_compile()
