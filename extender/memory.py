"""Tunes the allocator and the garbage collector for quick answers."""

import asyncio
import ctypes
import gc
from typing import NoReturn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SWEEP_SECONDS = 60


def keep_freed_memory() -> None:
    """glibc would hand each array back to the kernel, and page faults would double a filter."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def collect_seldom() -> None:
    """Once the cluster has been read. A full collection over it would hold up a filter."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


async def keep_sweeping() -> NoReturn:
    """A closed TLS connection is a cycle of few objects with a large buffer, so counts miss it."""
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        gc.collect()
