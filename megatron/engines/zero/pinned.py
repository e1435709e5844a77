"""Page-locked host memory of the exact size, for offloaded tensors."""

import math
import mmap
import weakref

import torch
from torch import Tensor
from torch.cuda import _pin_memory_utils as cuda_host


def empty_pinned(shape: torch.Size) -> Tensor:
    """An fp32 tensor. `pin_memory=True` would round its size up to a power of two."""
    page, count = mmap.PAGESIZE // 4, math.prod(shape)
    if not count:
        return torch.empty(shape, device="cpu")
    # CUDA locks whole pages, so no two tensors share one.
    length = math.ceil(count / page) * page
    block = torch.empty(length + page, device="cpu")
    pages = block[-block.data_ptr() % mmap.PAGESIZE // 4 :][:length]
    cuda_host.pin_memory(pages.data_ptr(), pages.nbytes)
    unpin = weakref.finalize(block.untyped_storage(), cuda_host.unpin_memory, pages.data_ptr())
    unpin.atexit = False  # CUDA may be gone by then.
    return pages[:count].view(shape).detach()
