"""How every gpuslice program starts, runs its jobs and stops."""

import asyncio
import contextlib
import enum
import functools
import logging
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import typer
import uvloop

from gpuslice.runtime.errors import Failure

T = TypeVar("T")
Job = Coroutine[Any, Any, object]


class LogLevel(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def command(function: Callable[..., None]) -> typer.Typer:
    """Makes a service's command line. It is plain text, since its errors are read in logs."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command()(function)
    return app


def service(options: type[T], serve: Callable[[T], Job]) -> typer.Typer:
    """Returns the command line of a service whose options are the fields of that dataclass."""

    @functools.wraps(options, updated=())
    def start(**given: Any) -> None:
        start_logging(given["log_level"])
        run(serve(options(**given)))

    return command(start)


def start_logging(level: LogLevel = LogLevel.INFO) -> None:
    logging.basicConfig(level=level.upper(), format="%(asctime)s %(levelname)s %(message)s")


def run(main: Job, *, stopped_status: int = 0) -> None:
    """Runs main until it ends or a signal cancels it. A Failure exits with one line."""

    async def until_signalled() -> None:
        task = asyncio.ensure_future(main)

        def stop() -> None:
            # A second signal must not cut the clean-up short.
            if not task.cancelling():
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await task

    try:
        uvloop.run(until_signalled())
    except Failure as failure:
        sys.exit(f"error: {failure}")
    except asyncio.CancelledError:
        if stopped_status:
            sys.exit(stopped_status)


@contextlib.asynccontextmanager
async def running(*jobs: Job) -> AsyncIterator[None]:
    """Runs jobs beside the block and cancels them after it. A job's error ends the block."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def forever() -> None:
    await asyncio.Event().wait()


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    # Not wait_for, which in Python 3.11 can swallow a cancellation.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[object]], at_once: int) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await act(item)

    workers = [asyncio.ensure_future(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
