"""Waiting on conditions."""

import asyncio
import inspect
import time


async def eventually(condition, seconds=60):
    """The condition's first true value. The time is only there to end a test that has failed."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"never came true: {inspect.getsource(condition)}"
        await asyncio.sleep(0.03)
