"""Keeps glibc from handing a step's scratch memory back, only to fault it in again."""

import ctypes
import functools
import importlib.util
import mmap
import os
import platform

_OPTIONS = {
    -1: -1,  # M_TRIM_THRESHOLD: never shrink the heap.
    -4: 0,  # M_MMAP_MAX: take large blocks from the heap too.
    -8: 1,  # M_ARENA_MAX: one heap, as other threads' heaps cannot hold large blocks.
    1: 0,  # M_MXFAST: merge small free blocks, which would otherwise split the large ones.
}
_HEAP_BYTES = 2**34


@functools.cache
def keep_memory() -> None:
    """For a job on the CPU. It reaches only threads that start later, so call it early."""
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] != "glibc" or (accelerated and os.getenv("JAX_PLATFORMS") != "cpu"):
        return
    libc = ctypes.CDLL(None)
    for option, value in _OPTIONS.items():
        libc.mallopt(option, value)
    # The heap grows by addresses only, which are marked for huge pages and then left to be used.
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2, _HEAP_BYTES))
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
