"""Gives a weight's memory back as soon as it has been copied."""

import ctypes
import mmap
from typing import Any


def discard(module: Any) -> None:
    """Drops the weight's pages with madvise: a file stays mapped until its last tensor is freed."""
    start = module.weight.data_ptr()
    low = start + -start % mmap.PAGESIZE
    size = (start + module.weight.nbytes - low) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(low), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    del module.weight
