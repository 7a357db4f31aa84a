"""Renews the packed policy's tables between requests."""

import asyncio
from typing import NoReturn

from gpuslice.scheduling.placer import Placer

_PAUSE_SECONDS = 0.1
# Between two steps: time for a whole request to be read and answered.
_BREATH_SECONDS = 0.001


async def refresh_policy(placer: Placer, breath: float = 0) -> None:
    for _ in placer.refresh_policy():
        await asyncio.sleep(breath)


async def keep_refreshing(placer: Placer) -> NoReturn:
    while True:
        await asyncio.sleep(_PAUSE_SECONDS)
        await refresh_policy(placer, _BREATH_SECONDS)
