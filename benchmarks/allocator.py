"""The allocator settings that every side of a comparison gets.

By default glibc returns large blocks to the system, and the next step pays a page fault for each
4 KiB of them. That costs a peer that allocates more than we do up to a third of its speed.
"""

import os
import sys

FASTEST = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 * 2**30)}


def use_fastest_allocator() -> None:
    """Start this script again under those settings, which its children inherit."""
    if not FASTEST.keys() <= os.environ.keys():  # glibc reads them only as a process starts
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], FASTEST | os.environ)
