"""Waiting on conditions."""

import asyncio
import inspect
import os
import time

# For a slow machine, such as an emulated one.
DEADLINE_FACTOR = float(os.environ.get("GPUSLICE_DEADLINE_FACTOR", "1"))
# Polling takes the processor from what is being waited for, so it slows down as the wait goes on.
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 0.02 * DEADLINE_FACTOR**2, 1.25, 0.5


async def eventually(condition, seconds=60, least_pause=0):
    """The condition's first true value. The time is only there to end a test that has failed.

    least_pause: the seconds between tries, for a condition that is costly to check.
    """
    deadline = time.monotonic() + seconds * DEADLINE_FACTOR
    pause = _FIRST_PAUSE
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"never came true: {inspect.getsource(condition)}"
        await asyncio.sleep(max(pause, least_pause))
        pause = min(pause * _GROWTH, _LONGEST_PAUSE)


async def timed_out_drain(env, *arguments):
    """Its error. On a busy machine the time can run out before it has looked at the pods."""

    async def has_looked():
        error = await env.gpuslice("drain", *arguments, "--timeout=3", status=1)
        return "still starting" not in error and error

    return await eventually(has_looked)
