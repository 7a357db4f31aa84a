"""Lets long work take turns with the calls of the scheduler and the API server."""

import asyncio
import time
from collections.abc import AsyncIterator, Generator, Iterable
from typing import TypeVar, cast

from gpuslice.scheduling.steps import SteppedSearch

T = TypeVar("T")

_SLICE_SECONDS = 0.003
# Time for a whole call to be read and answered.
_PAUSE_SECONDS = 0.001


async def in_slices(steps: Iterable[T], part: float = 1) -> AsyncIterator[T]:
    """Yields the steps, and pauses so that they take at most that part of our time."""
    started = time.monotonic()
    for step in steps:
        yield step
        if (took := time.monotonic() - started) > _SLICE_SECONDS:
            await asyncio.sleep(max(_PAUSE_SECONDS, min(took / part - took, 1)))
            started = time.monotonic()


async def result_in_slices(work: Generator[None, None, T], part: float = 1) -> T:
    """Nothing else runs between the work's last step and the return."""
    counted = SteppedSearch(work)
    async for _ in in_slices(counted, part):
        pass
    return cast(T, counted.result)
